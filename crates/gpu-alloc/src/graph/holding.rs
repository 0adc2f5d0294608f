//! What a graph pool has taken from an allocator, and that allocator's count of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpu_core::{Error, Result, Stream};

use crate::buffer::Storage;
use crate::vm::{Mapping, Space};
use crate::{Allocator, Block, Rejected, Request};

/// The least that a pool takes at a time, where there is room.
const SLAB: usize = 2 << 20;

/// The bytes that graph pools have taken from one allocator.
#[derive(Default)]
pub(crate) struct PoolCount {
    bytes: AtomicUsize,
    /// The count of the allocator that this one is a share of.
    whole: Option<Arc<PoolCount>>,
}

impl PoolCount {
    pub(crate) fn share_of(whole: Arc<Self>) -> Arc<Self> {
        Arc::new(Self { bytes: AtomicUsize::new(0), whole: Some(whole) })
    }

    pub(crate) fn get(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    fn each(&self) -> impl Iterator<Item = &AtomicUsize> {
        std::iter::successors(Some(self), |count| count.whole.as_deref()).map(|count| &count.bytes)
    }
}

/// Bytes that are in a [`PoolCount`] until this is dropped.
pub(super) struct Counted(usize, Arc<PoolCount>);

impl Counted {
    pub(super) fn new(bytes: usize, count: &Arc<PoolCount>) -> Self {
        count.each().for_each(|count| _ = count.fetch_add(bytes, Relaxed));
        Self(bytes, count.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.each().for_each(|count| _ = count.fetch_sub(self.0, Relaxed));
    }
}

/// An ordinary block that is large enough for `request`.
pub(super) fn slab(
    allocator: &Arc<dyn Allocator>,
    request: &Request,
    stream: &Stream,
) -> Result<Storage> {
    let exact = request.padded();
    let of = |bytes| Storage::from_allocator(allocator.clone(), &request.resized(bytes), stream);
    match of(exact.max(SLAB)) {
        Err(Error::OutOfMemory(_)) if exact < SLAB => of(exact),
        result => result,
    }
}

/// A block that is whole new pages. It is used only through other mappings, which a checking driver
/// would take for stray uses of a buffer, so unlike a [`Storage`] it is not announced.
pub(crate) struct PageBlock {
    held: Option<(Block, Arc<dyn Allocator>)>,
    stream: Stream,
}

impl PageBlock {
    /// The block with its pages, or none if the heap behind `allocator` had no room for new ones.
    pub(crate) fn new(
        allocator: &Arc<dyn Allocator>,
        space: &Space,
        request: &Request,
        stream: &Stream,
    ) -> Result<Option<(Self, Vec<Mapping>)>> {
        let older = space.pages_created();
        let block = allocator.allocate(&request.of_whole_pages(), stream)?;
        let range = block.address()..block.address() + block.bytes() as u64;
        let this = Self { held: Some((block, allocator.clone())), stream: stream.clone() };
        let pages = space.mappings(range.clone());
        let ends =
            pages.first().zip(pages.last()).map(|(first, last)| first.start..last.range().end);
        let is_new = pages.iter().all(|mapping| mapping.page.serial() >= older);
        Ok((is_new && ends == Some(range)).then_some((this, pages)))
    }
}

impl Drop for PageBlock {
    fn drop(&mut self) {
        let Some((block, allocator)) = self.held.take() else { return };
        // SAFETY: each buffer of a pool orders its uses before the end of this stream as it is freed,
        // and the user of a paged range promises the same.
        let free = |block| unsafe { allocator.deallocate(block, &self.stream) };
        match free(block).or_else(|rejected| free(rejected.block)) {
            Err(Rejected { error, .. }) => {
                tracing::warn!(%error, "leaking the pages of a graph pool or a growable buffer");
                std::mem::forget(allocator);
            }
            // A heap's drop waits for its streams.
            Ok(()) if Arc::strong_count(&allocator) == 1 => {
                self.stream.device().after_foreign_captures(move || drop(allocator));
            }
            Ok(()) => {}
        }
    }
}
