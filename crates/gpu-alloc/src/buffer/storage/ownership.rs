//! Taking memory from its owner, and giving it back.

use std::any::Any;
use std::mem;
use std::sync::Arc;

use gpu_core::internal::{not_forked, twice};
use gpu_core::sys::{Address, fork};
use gpu_core::{Capture, Error, Result, Stream};

use super::origin::{Origin, Owner};
use super::{Storage, annotation};
use crate::heap::HeapRef;
use crate::{Allocator, Block, Guard, Rejected, Request};

impl Storage {
    /// # Safety
    ///
    /// The pair must be what a heap has just given out on `stream`.
    #[inline(always)]
    pub(crate) unsafe fn from_heap((block, heap): (Block, HeapRef), stream: &Stream) -> Self {
        annotation::allocated(&block, stream);
        // SAFETY: as the caller promises, and the origin is taken before the block goes back.
        Self::new(block, unsafe { Origin::of_heap(heap, stream) })
    }

    pub(crate) fn from_allocator(
        allocator: Arc<dyn Allocator>,
        request: &Request,
        stream: &Stream,
    ) -> Result<Self> {
        let block = allocator.allocate(request, stream)?;
        annotation::allocated(&block, stream);
        Ok(Self::new(block, Origin::counted(Owner::Allocator(allocator), stream)))
    }

    /// Part of one of this crate's blocks, which `owner` keeps alive.
    pub(crate) fn internal(
        address: Address,
        bytes: usize,
        stream: &Stream,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self::unowned(address, bytes, stream, Owner::Internal(Box::new(owner)))
    }

    /// Another library's memory, which `owner` keeps alive.
    pub(crate) fn borrowed(
        address: Address,
        bytes: usize,
        stream: &Stream,
        owner: impl Any + Send + Sync,
    ) -> Self {
        stream.watch();
        Self::unowned(address, bytes, stream, Owner::Borrowed(Box::new(owner)))
    }

    /// Memory whose earlier and later uses `guard` orders. It has no home until its first use.
    pub(crate) fn guarded(
        address: Address,
        bytes: usize,
        stream: &Stream,
        guard: Arc<dyn Guard>,
    ) -> Result<Self> {
        let storage = Self::unowned(address, bytes, stream, Owner::Guarded(guard));
        storage.uses()?.homeless = true;
        Ok(storage)
    }

    #[inline]
    pub(crate) fn guard(&self) -> Option<&dyn Guard> {
        match self.origin.owner() {
            Owner::Guarded(guard) => Some(&**guard),
            _ => None,
        }
    }

    pub(super) fn unowned(address: Address, bytes: usize, stream: &Stream, owner: Owner) -> Self {
        // A home must outlast the capture.
        let stream = stream.as_capture().map_or(stream, Capture::target);
        Self::new(Block::unowned(address, bytes), Origin::counted(owner, stream))
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.origin.owner(), Owner::Borrowed(_) | Owner::Caller)
            || self.guard().is_some_and(Guard::is_borrowed)
    }

    /// Frees the block.
    ///
    /// # Safety
    ///
    /// Whatever it returns, only the drop may follow.
    #[inline(always)]
    pub(crate) unsafe fn free(&mut self) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { if self.free_warm() { Ok(()) } else { self.free_slowly() } }
    }

    /// Frees a heap's block that has met only one stream. Says whether that is what this is.
    ///
    /// # Safety
    ///
    /// If it is, as [`free`](Self::free).
    #[inline(always)]
    unsafe fn free_warm(&mut self) -> bool {
        let Owner::Heap(heap) = *self.origin.owner() else { return false };
        if self.uses.get().is_some() || fork::is_child() {
            return false;
        }
        annotation::freed(&self.block, self.origin.stream());
        // SAFETY: the block is out of this heap on the origin's stream, and none is used again.
        unsafe {
            self.origin.take();
            heap.take_back_at_origin(&self.block);
        }
        true
    }

    /// # Safety
    ///
    /// As [`free`](Self::free).
    #[inline(never)]
    unsafe fn free_slowly(&mut self) -> Result<()> {
        // SAFETY: as the caller promises.
        if matches!(self.origin.owner(), Owner::Gone) || unsafe { self.give_to_graphs() } {
            return Ok(());
        }
        if self.guard().is_some() {
            // SAFETY: as the caller promises.
            unsafe { self.origin.take() }.release();
            return Ok(());
        }
        if let Some(stream) = self.capturing_stream() {
            // SAFETY: as the caller promises.
            let storage = unsafe { self.take() };
            stream.defer(move || drop(storage));
            return Ok(());
        }
        // Whatever fails below, the owner is leaked with the block, which keeps the memory valid.
        // SAFETY: as the caller promises.
        let origin = unsafe { self.origin.take() };
        let moved = twice(|| self.order_for_free(&origin))?;
        let stream = moved.as_ref().unwrap_or(origin.stream());
        match origin.owner() {
            Owner::Heap(heap) => {
                annotation::freed(&self.block, stream);
                // SAFETY: the block is out of this heap, and is not used again.
                unsafe { heap.take_back(&self.block, stream) }?;
            }
            Owner::Allocator(_) => {
                annotation::freed(&self.block, stream);
                let block = self.take_block();
                // SAFETY: every use has been ordered before the end of that stream.
                return unsafe { deallocate(origin, block, moved) };
            }
            Owner::Internal(_) | Owner::Borrowed(_) | Owner::Guarded(_) => {}
            Owner::Caller | Owner::Gone => {}
        }
        origin.release();
        Ok(())
    }

    /// A stream that the fences before a free need, and that another library is capturing.
    fn capturing_stream(&self) -> Option<Stream> {
        // With no record there is nothing to fence, and an allocator says for itself whether it needs
        // the stream. So a free into a cache asks the driver nothing.
        let uses = self.uses.get()?.lock().ok()?;
        let at_origin =
            (!self.origin.takes_back_on(&uses.home)).then(|| self.origin.stream().clone());
        let streams: Vec<_> = uses.streams().chain(at_origin).filter(Stream::is_shared).collect();
        drop(uses);
        streams.into_iter().find(Stream::in_foreign_capture)
    }

    /// Orders every use before the end of one stream that the owner takes a free on. `None` stands
    /// for the origin's.
    fn order_for_free(&self, origin: &Origin) -> Result<Option<Stream>> {
        not_forked()?;
        let Some(uses) = self.uses.get() else { return Ok(None) };
        let mut uses = uses.lock()?;
        let at_home = origin.takes_back_on(&uses.home);
        if at_home { uses.join_at_home() } else { uses.write(origin.stream()) }?;
        uses.graphs = None;
        Ok(Some(uses.home.clone()))
    }

    /// Moves all of it out, for someone else to free later.
    ///
    /// # Safety
    ///
    /// Only the drop of `self` may follow.
    pub(super) unsafe fn take(&mut self) -> Self {
        // SAFETY: as the caller promises.
        let mut taken = Self::new(self.take_block(), unsafe { self.origin.take() });
        taken.uses = self.uses.clone();
        taken
    }

    fn take_block(&mut self) -> Block {
        mem::replace(&mut self.block, Block::unowned(0, 0))
    }
}

/// Gives `block` back to the allocator of `origin`, on `moved` or else the origin's stream. If that is
/// refused because another library is capturing the stream, it is done once that capture has ended.
///
/// # Safety
///
/// As [`Allocator::deallocate`].
unsafe fn deallocate(origin: Origin, block: Block, moved: Option<Stream>) -> Result<()> {
    let Owner::Allocator(allocator) = origin.owner() else { return Ok(()) };
    let stream = moved.as_ref().unwrap_or(origin.stream());
    // SAFETY: as the caller promises.
    let free = |block| unsafe { allocator.deallocate(block, stream) };
    match free(block) {
        Ok(()) => {}
        Err(Rejected { block, .. }) if stream.in_foreign_capture() => {
            // SAFETY: what was ordered before the end of the stream stays so.
            let later = |origin, block, moved| unsafe { deallocate(origin, block, moved) };
            stream.clone().defer(move || later(origin, block, moved).unwrap_or_else(leak));
            return Ok(());
        }
        Err(Rejected { block, .. }) => free(block).map_err(|rejected| rejected.error)?,
    }
    origin.release();
    Ok(())
}

fn leak(error: Error) {
    tracing::warn!(%error, "leaking a buffer");
}

impl Drop for Storage {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn slowly(storage: &mut Storage) {
            // SAFETY: this is the drop.
            unsafe { storage.free_slowly() }.unwrap_or_else(leak);
        }
        // SAFETY: this is the drop.
        if !unsafe { self.free_warm() } {
            slowly(self);
        }
    }
}
