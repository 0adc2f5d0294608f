//! The trait that every source, cache and adaptor implements.

use std::panic::Location;

use gpu_core::internal::Reclaim;
use gpu_core::sys::{Address, MemoryKind};
use gpu_core::{Device, Error, Limit, OutOfMemory, Result, Stream};

use crate::placement::UNIT;
use crate::{Block, Rejected};

/// A stream-ordered allocator of untyped blocks.
///
/// Most programs use it through [`Memory`](crate::Memory), which gives typed buffers. Implement it
/// to add a source or a cache. To watch or constrain another allocator, implement
/// [`Adaptor`](crate::Adaptor) instead.
///
/// # Safety
///
/// A block from `allocate` must be memory of this allocator's kind, as large and as aligned as
/// requested, that nothing else uses from the present end of `stream` until the end of the stream
/// given to `deallocate`. It must stay valid until then, or until the allocator is dropped. `device`
/// and `kind` must always give the same answer. Device memory must be within reach of every device
/// that [`has_peer_access`](crate::has_peer_access), which for a pool or mapping of your own is yours
/// to arrange.
///
/// Pinned and managed memory must be initialised, to any bytes at all, because safe code can read a
/// new buffer on the host. The driver's is; memory from `malloc` or `MaybeUninit` is not until it has
/// been written.
pub unsafe trait Allocator: Send + Sync + 'static {
    /// The device that the memory is on, or was obtained through.
    fn device(&self) -> &Device;

    /// Where the memory lives.
    fn kind(&self) -> MemoryKind;

    /// Gives a block for use on `stream`. Other streams must wait for `stream` first. Pinned memory
    /// takes any device's stream, and other kinds only their own device's. A capture's stream is
    /// refused: inside a capture, allocate buffers.
    fn allocate(&self, request: &Request, stream: &Stream) -> Result<Block>;

    /// Takes a block back. On failure the block is still live, and comes back in the error.
    ///
    /// # Safety
    ///
    /// All work on the block must be ordered before the present end of `stream`. Its last owner's
    /// may still be queued, so even for an unused block, `stream` must be the one that it was
    /// allocated on or have waited for that one since.
    ///
    /// ```compile_fail,E0133
    /// # use gpu_alloc::{Allocator, Memory, Request, Result, Stream};
    /// # fn f(memory: &Memory, a: &Stream, b: &Stream) -> Result<()> {
    /// let block = memory.allocate(&Request::new(64)?, a)?;
    /// memory.deallocate(block, b); // the next buffer on `b` would race with the last on `a`
    /// # Ok(()) }
    /// ```
    unsafe fn deallocate(&self, block: Block, stream: &Stream) -> Result<(), Rejected>;

    /// Returns at least `bytes` of unused memory to the driver, or all that there is. It blocks
    /// until the work that last used that memory has run.
    fn release(&self, bytes: usize) -> Result<()>;

    /// What it holds now.
    fn usage(&self) -> Result<Usage>;
}

/// What is asked of an [`Allocator`].
#[derive(Clone, Copy, Debug)]
pub struct Request {
    bytes: usize,
    align: usize,
    site: &'static Location<'static>,
    limit: Option<Limit>,
    /// A heap of pages should serve it with new ones, for a graph pool to map again.
    pub(crate) whole_pages: bool,
    /// Those should be one page, which is the quickest to map.
    pub(crate) one_page: bool,
    pub(crate) purpose: Purpose,
}

/// Who a request is for. A region must know, since only this crate's own types check that it is awake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Raw,
    Buffer,
    GraphPool,
}

impl Request {
    /// The alignment of every block, as with `cudaMalloc`.
    pub const MIN_ALIGN: usize = UNIT as usize;
    /// The most alignment that can be asked for.
    pub const MAX_ALIGN: usize = 1 << 30;
    /// Leaves room to pad and round any request without overflow.
    const MAX_BYTES: usize = isize::MAX as usize - Self::MAX_ALIGN;

    /// A request for `bytes`. One for 0 bytes still gets a block with an address of its own.
    #[inline]
    #[track_caller]
    pub fn new(bytes: usize) -> Result<Self> {
        Self::array::<u8>(bytes)
    }

    /// A request for `len` elements of `T`.
    #[inline]
    #[track_caller]
    pub fn array<T>(len: usize) -> Result<Self> {
        Self::fitting::<T>(len).ok_or(Error::SizeOverflow { len, element_size: size_of::<T>() })
    }

    /// As [`array`](Self::array), for warm paths.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn fitting<T>(len: usize) -> Option<Self> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= Self::MAX_BYTES)?;
        let align = align_of::<T>().max(Self::MIN_ALIGN);
        Some(Self {
            bytes,
            align,
            site: Location::caller(),
            limit: None,
            whole_pages: false,
            one_page: false,
            purpose: Purpose::Raw,
        })
    }

    /// Raises the alignment. Beyond [`MIN_ALIGN`](Self::MIN_ALIGN), that much memory goes to padding.
    pub fn aligned(self, align: usize) -> Result<Self> {
        if !align.is_power_of_two() || align > Self::MAX_ALIGN {
            return Err(Error::BadAlignment { align, max: Self::MAX_ALIGN });
        }
        Ok(Self { align: self.align.max(align), ..self })
    }

    /// The size asked for.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The alignment asked for.
    #[inline]
    pub fn align(&self) -> usize {
        self.align
    }

    /// Where in the program the request was made.
    pub fn site(&self) -> &'static Location<'static> {
        self.site
    }

    /// The most that the allocator may hold after serving this, if an adaptor has set that.
    pub fn limit(&self) -> Option<Limit> {
        self.limit
    }

    /// The same request under `limit` as well, if there is one. The lower limit counts.
    #[must_use]
    pub fn within(self, limit: impl Into<Option<Limit>>) -> Self {
        let limits = self.limit.into_iter().chain(limit.into());
        Self { limit: limits.min_by_key(|limit| limit.bytes), ..self }
    }

    /// The error for this request finding no room in `allocator`, with that allocator's figures.
    /// Give `limit` if that was the cause.
    pub fn out_of_memory(&self, allocator: &dyn Allocator, limit: Option<Limit>) -> Error {
        let error = |usage| out_of_memory(allocator.device(), allocator.kind(), self, usage, limit);
        allocator.usage().map_or_else(|unreadable| unreadable, error)
    }

    /// A request from the same place for `bytes`, with no alignment of its own.
    pub(crate) fn resized(self, bytes: usize) -> Self {
        Self { bytes, align: Self::MIN_ALIGN, ..self }
    }

    pub(crate) fn of_one_page(self) -> Self {
        Self { one_page: true, ..self }
    }

    pub(crate) fn for_purpose(self, purpose: Purpose) -> Self {
        Self { purpose, ..self }
    }

    pub(crate) fn of_whole_pages(self) -> Self {
        Self { whole_pages: true, ..self }
    }

    /// The size of a range, aligned only to `MIN_ALIGN`, that is sure to hold the block.
    #[inline]
    pub(crate) fn padded(&self) -> usize {
        (self.bytes.saturating_sub(1) | (Self::MIN_ALIGN - 1)) + 1 + (self.align - Self::MIN_ALIGN)
    }

    /// Where the block starts in such a range.
    #[inline]
    pub(crate) fn place(&self, start: Address) -> Address {
        let mask = self.align as Address - 1;
        (start + mask) & !mask
    }
}

/// What an allocator holds. The three sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Taken from the driver.
    pub held: usize,
    /// Given out and not yet freed, counted as requested.
    pub live: usize,
    /// Freed, and waiting for work to finish before any stream may have it.
    pub pending: usize,
    /// How many blocks are live.
    pub blocks: usize,
}

impl Usage {
    /// Held and neither live nor pending: kept for reuse, or lost to rounding.
    pub fn cached(&self) -> usize {
        self.held.saturating_sub(self.live + self.pending)
    }
}

/// Fails unless memory of `kind` on `device` can be allocated and freed in `stream`'s order.
pub(crate) fn check_stream(device: &Device, kind: MemoryKind, stream: &Stream) -> Result<()> {
    // Nothing on such a stream ever runs, so memory filed under it could never leave.
    stream.expect_not_capture("allocating or freeing a raw block")?;
    stream.expect_no_foreign_capture("allocating or freeing memory")?;
    check_device(device, kind, stream)
}

/// Fails unless `stream` is of a device that memory of `kind` on `device` belongs with.
pub(crate) fn check_device(device: &Device, kind: MemoryKind, stream: &Stream) -> Result<()> {
    match kind {
        MemoryKind::Pinned => device.expect_same_driver(stream.device(), "allocator"),
        _ => device.expect_same(stream.device(), "allocator"),
    }
}

/// The error for a request that found no room; `limit` is given when that was the cause.
#[cold]
pub(crate) fn out_of_memory(
    device: &Device,
    kind: MemoryKind,
    request: &Request,
    usage: Usage,
    limit: Option<Limit>,
) -> Error {
    let mut error = OutOfMemory::new(device.ordinal(), kind, request.bytes);
    (error.live, error.cached, error.pending) = (usage.live, usage.cached(), usage.pending);
    if kind != MemoryKind::Pinned {
        error.free = device.memory_info().ok().map(|memory| memory.free);
    }
    error.limit = limit;
    tracing::debug!(%error);
    error.into()
}

/// Calls `allocate`, and again after each trim of the device's caches while the device is what is full.
#[inline]
pub(crate) fn reclaiming<T>(
    reclaim: Reclaim<'_>,
    kind: MemoryKind,
    request: &Request,
    allocate: impl FnMut() -> Result<T>,
) -> Result<T> {
    reclaim.of(request.padded()).run(|error| is_device_full(kind, error), allocate)
}

/// Whether a request for memory of `kind` has failed because of the device, and not of a limit.
pub(crate) fn is_device_full(kind: MemoryKind, error: &Error) -> bool {
    match error {
        _ if kind != MemoryKind::Device => false,
        Error::OutOfMemory(error) => error.limit.is_none(),
        error => is_exhausted(error),
    }
}

/// Whether the driver, asked for memory, had none.
pub(crate) fn is_exhausted(error: &Error) -> bool {
    matches!(error, Error::Driver(error) if error.status == gpu_core::sys::Status::OUT_OF_MEMORY)
}
