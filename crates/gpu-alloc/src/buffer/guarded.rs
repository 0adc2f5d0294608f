//! Buffers over memory that another crate divides up and changes under them, as `gpu-blocks` does.
//!
//! Such a buffer orders its own uses like any other. What came before it and what comes after it is left to
//! its *guard*, which sees each use. So a drop places no fence.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use gpu_core::{Result, Stream};

use super::mode::Mode;
use super::{Access, Buffer, Span, Storage};
use crate::Kind;

/// Sees each use of a guarded buffer, after the buffer has placed its own fences. It is called with no lock
/// held, and an error refuses the use.
pub trait Guard: Send + Sync + 'static {
    /// Work is about to be queued on `stream`, which may be a capture's.
    fn on_stream(&self, stream: &Stream, what: Use) -> Result<()>;

    /// The host is about to touch the memory.
    fn on_host(&self) -> Result<()>;

    /// Whether the memory is another library's.
    fn is_borrowed(&self) -> bool;

    /// Whether its pages may be replaced by others while a graph uses its addresses.
    fn may_be_remapped(&self) -> bool;
}

/// One use of a guarded buffer.
#[derive(Clone, Debug)]
pub struct Use {
    /// The bytes, from the start of the buffer.
    pub range: Range<usize>,
    /// It has been ordered behind every earlier use of the buffer, whose borrows are all over.
    pub follows_all: bool,
}

impl Span<'_> {
    pub(super) fn as_use(self, mode: Mode) -> Use {
        let start = (self.address - self.storage.address()) as usize;
        Use { range: start..start + self.bytes, follows_all: mode == Mode::Write && !self.split }
    }
}

#[doc(hidden)]
impl<T: Pod, K: Kind> Buffer<T, K> {
    /// A buffer over the same addresses, in the same region if there is one, whose uses `guard` sees.
    /// Nothing is queued on `idle`, a stream of its device.
    ///
    /// # Safety
    ///
    /// `guard` must keep the memory alive. For each element that is used through the new buffer, it must
    /// order that use after those through other buffers, and theirs after it.
    pub unsafe fn guarded_alias(&self, idle: &Stream, guard: Arc<dyn Guard>) -> Result<Self> {
        let storage = Storage::guarded(self.address(), self.bytes(), idle, guard)?;
        self.storage.gate()?.map_or(Ok(()), |gate| storage.set_gate(&gate))?;
        Ok(Self::new(storage, self.len))
    }

    /// As `read_on`, for work that is given the first address and no range.
    pub fn read_base_on(&self, stream: &Stream) -> Result<Access<'_>> {
        Span { bytes: 0, ..self.span() }.on_stream(Mode::Read, stream)
    }

    /// As `write_on`, for work that is given the first address and no range.
    pub fn write_base_on(&mut self, stream: &Stream) -> Result<Access<'_>> {
        Span { bytes: 0, ..self.span() }.on_stream(Mode::Write, stream)
    }

    /// Whether a capture has used or allocated it, so that a replay may touch it with no borrow.
    pub fn is_in_graph(&self) -> Result<bool> {
        self.storage.is_in_graph()
    }
}
