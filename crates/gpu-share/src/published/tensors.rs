//! A buffer for each entry of a layout.

use std::fmt;
use std::sync::Arc;

use gpu_alloc::{AsView, Buffer};
use gpu_core::ByteSize;
use gpu_core::internal::AfterCaptures;

use crate::segment::Segment;
use crate::{Device, Element, Layout, Result, View};

/// Shared tensors, which can only be read.
///
/// The drop blocks until the work that reads them has run, and then lets go of the memory. A graph that
/// uses one of them puts that off until it is dropped too.
///
/// ```compile_fail,E0599
/// # fn f(tensors: &gpu_share::Tensors, stream: &gpu_share::Stream) -> gpu_share::Result<()> {
/// tensors.view::<f32>("weight")?.fill_bytes(0, stream);
/// # Ok(()) }
/// ```
pub struct Tensors {
    pub(super) layout: Layout,
    /// None is ever lent as a `Buffer`, which could be swapped out and written after publication.
    pub(super) buffers: Vec<Buffer<u8>>,
    pub(super) segment: Arc<Segment>,
    _last: AfterCaptures<Arc<Segment>>,
}

impl Tensors {
    /// # Safety
    ///
    /// The layout must fit in the segment, and no work on that may be queued or come in another way.
    pub(super) unsafe fn new(segment: Segment, layout: Layout) -> Result<Self> {
        let segment = Arc::new(segment);
        let home = segment.used_on(segment.home());
        // SAFETY: as the caller promises, and entries do not overlap.
        let buffer =
            |entry: &crate::Entry| unsafe { segment.buffer(entry.offset, entry.bytes(), &home) };
        let buffers = layout.entries().iter().map(buffer).collect::<Result<_>>()?;
        let _last = AfterCaptures::new(segment.device(), segment.clone());
        Ok(Self { layout, buffers, segment, _last })
    }

    /// Their names, types and shapes.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The device that holds them.
    pub fn device(&self) -> &Device {
        self.segment.device()
    }

    /// The tensor called `name`, whose type must be `T`.
    pub fn view<T: Element>(&self, name: &str) -> Result<View<'_, T>> {
        self.layout.entry(name)?.expect::<T>()?;
        Ok(self.bytes(name)?.cast()?)
    }

    /// The tensor called `name`, whatever its type.
    pub fn bytes(&self, name: &str) -> Result<View<'_, u8>> {
        Ok(self.buffers[self.layout.position(name)?].as_view())
    }
}

impl fmt::Debug for Tensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, bytes) = (self.buffers.len(), ByteSize(self.layout.bytes()));
        write!(f, "Tensors({count} in {bytes} on device {})", self.device().ordinal())
    }
}
