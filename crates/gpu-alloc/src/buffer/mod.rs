//! Typed memory that knows which streams use it.

mod argument;
mod chunks;
mod completion;
mod footprint;
mod graphs;
mod guarded;
mod managed;
mod methods;
mod mode;
mod record;
mod scoped;
mod storage;
mod uses;
mod view;

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
pub use chunks::ChunksMut;
pub(crate) use footprint::{Footprint, Siblings};
use gpu_core::sys::Address;
use gpu_core::{Error, Result, Stream};
pub use guarded::{Guard, Use};
pub(crate) use storage::Storage;
pub use view::{Access, AsView, AsViewMut, View, ViewMut};
use view::{Span, cast_len};

use crate::{Kind, OnDevice, Request};

/// `len` elements of `T` in memory of kind `K`, freed on drop. Safe code cannot race on it.
///
/// A buffer has a *home* stream, at first the one that it was allocated on, and knows which other
/// streams have read it since its last write. Each use adds the fences that it needs:
///
/// | Use | What happens |
/// |---|---|
/// | At home, with no other readers | Nothing |
/// | First read on another stream | That stream waits for home |
/// | Write elsewhere, or with readers | The writer waits for home and readers, and becomes home |
/// | Host read | The host blocks for home, or only for the last write if `gpu-copy` made it |
/// | Host write | The host blocks for home and readers, or only for the uses if all were such copies |
/// | Drop | Home waits for readers, and the memory is freed in its order |
///
/// While another library is capturing a stream, a use that needs that stream gives
/// [`GraphError::ForeignCapture`](gpu_core::GraphError::ForeignCapture), and a drop that needs it is
/// finished by a later call.
///
/// Reading takes `&self` and writing `&mut self`, so the compiler sees to the rest:
///
/// ```compile_fail,E0502
/// # fn f(mut x: gpu_alloc::Buffer<f32>, a: &gpu_alloc::Stream, b: &gpu_alloc::Stream) -> gpu_alloc::Result<()> {
/// let read = x.read_on(a)?;
/// let write = x.write_on(b)?; // the read may not be queued yet
/// read.address();
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0505
/// # fn f(x: gpu_alloc::Buffer<f32>) -> gpu_alloc::Result<()> {
/// let half = x.view(..8)?;
/// drop(x); // a view cannot outlive its buffer
/// half.len();
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0502
/// # fn f(mut x: gpu_alloc::Buffer<u8, gpu_alloc::Pinned>, s: &gpu_alloc::Stream) -> gpu_alloc::Result<()> {
/// let bytes = x.as_slice()?;
/// x.fill_bytes(1, s)?; // the device cannot write what the host is reading
/// bytes.len();
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0599
/// # fn f(x: gpu_alloc::Buffer<u8>) {
/// x.as_slice(); // the host cannot see device memory
/// # }
/// ```
///
/// ```compile_fail,E0277
/// # fn f(memory: &gpu_alloc::Memory, s: &gpu_alloc::Stream) {
/// memory.alloc::<bool>(1, s); // any bytes must be a valid element
/// # }
/// ```
pub struct Buffer<T, K = OnDevice> {
    storage: Storage,
    len: usize,
    marker: PhantomData<(T, K)>,
}

impl<T: Pod, K: Kind> Buffer<T, K> {
    #[inline]
    pub(crate) fn new(storage: Storage, len: usize) -> Self {
        Self { storage, len, marker: PhantomData }
    }

    /// Borrows another library's memory, at home on `stream`. It is never freed here. When the
    /// buffer is dropped, `stream` is made to wait for every use of it, and then `owner` is dropped.
    /// A graph that uses the buffer puts that off until it is dropped too. For memory that nothing can
    /// keep alive, use [`ViewMut::with_raw`].
    ///
    /// # Safety
    ///
    /// `address` must be `len` aligned elements of kind `K` on `stream`'s device, which stay valid
    /// while `owner` lives. Earlier uses must be ordered before the present end of `stream`, and
    /// until the drop every use must go through this buffer. Whatever frees or uses the memory
    /// afterwards, `owner` included, must do so in `stream`'s order.
    pub unsafe fn from_raw(
        address: Address,
        len: usize,
        stream: &Stream,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        let bytes = Request::array::<T>(len)?.bytes();
        Ok(Self::new(Storage::borrowed(address, bytes, stream, owner), len))
    }

    /// The stream that wrote it last, or else allocated it.
    pub fn home(&self) -> Result<Stream> {
        self.storage.home()
    }

    /// Marks the present end of its home stream as the point where its contents are ready.
    ///
    /// Without this, the next stream to use it waits for all that home holds by then, related or
    /// not. Call it after queueing an upload and before queueing the next, to keep the two streams
    /// overlapping. The next write cancels it.
    ///
    /// It also gives a buffer back to the graphs that use it, after a use on the host or on a stream
    /// other than theirs.
    pub fn hand_off(&mut self) -> Result<()> {
        self.storage.hand_off()
    }

    /// Frees it as a drop does, but reports a failure, after which the memory has leaked.
    #[inline]
    pub fn free(mut self) -> Result<()> {
        // SAFETY: the buffer is dropped next.
        unsafe { self.storage.free() }
    }

    /// Frees it in the order of `stream`, which waits for its uses and can reuse the memory at once.
    #[inline]
    pub fn free_on(mut self, stream: &Stream) -> Result<()> {
        // A capture's stream has no order to free in, and a use would make the graph keep the buffer.
        if stream.as_capture().is_none() {
            match self.write_on(stream) {
                // The sleep has waited for all of its uses, or will before it releases anything.
                Ok(_) | Err(Error::Asleep { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.free()
    }

    /// Whether a graph, or a capture under way, may still use it.
    #[doc(hidden)]
    pub fn is_held_by_a_graph(&self) -> Result<bool> {
        self.storage.is_held_by_a_graph()
    }

    /// Drops a buffer from [`from_raw`](Self::from_raw) with no wait by the stream that it was given.
    ///
    /// # Safety
    ///
    /// No graph may hold it, and the caller must order whatever comes next after all of its uses.
    #[doc(hidden)]
    pub unsafe fn drop_unordered(mut self) {
        self.storage.forget_uses();
    }

    /// The same bytes as elements of another type. Fails, and frees the buffer, unless they make
    /// whole and aligned elements.
    pub fn into_cast<U: Pod>(self) -> Result<Buffer<U, K>> {
        let len = cast_len::<U>(self.span())?;
        Ok(Buffer::new(self.storage, len))
    }

    #[inline]
    fn span(&self) -> Span<'_> {
        // An allocator may have given more than was asked for.
        Span::whole(&self.storage, self.len * size_of::<T>())
    }
}

impl<T: Pod, K: Kind> fmt::Debug for Buffer<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.span().describe::<T, K>("Buffer", self.len, f)
    }
}
