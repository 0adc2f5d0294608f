//! Copies of one contiguous range.

use bytemuck::Pod;
use gpu_alloc::{Buffer, Kind, Memory};
use gpu_core::Stream;
use gpu_core::internal::OneCheck;
use gpu_core::sys::Address;

use crate::ends::{Input, Output};
use crate::queue::{Move, Queue};
use crate::route::{Crossing, Link, Route};
use crate::staging::{Chunk, CopyThreads, StoreKind, memcpy};
use crate::transfer::Progress;
use crate::{Copier, Destination, Error, OnHost, Result, Source, Transfer};

/// Up to this size the threads gain too little on an upload, and the driver's own handling of pageable memory is quicker.
const SMALL: usize = 256 << 10;

/// Up to here a second copy on the host costs an upload far less than waiting for the device would. Past it, a download
/// is quicker through the ring than through the driver's own staging.
const TINY: usize = 16 << 10;

/// Copies `from` to `to`, which must be as long, in the order of `stream`.
///
/// | Between | When the call returns |
/// |---|---|
/// | Buffers, one of device or managed memory | The copy is queued |
/// | Pageable memory, to such a buffer | The source has been read, and the rest may be queued |
/// | Such a buffer, to pageable memory | The bytes have arrived |
/// | Pageable or pinned memory at both ends | The bytes have arrived; see [`copy_host`] |
///
/// `stream` must be of the device that holds the memory; between two devices, of either.
pub fn copy<T: Pod>(
    from: &(impl Source<T> + ?Sized),
    to: &mut (impl Destination<T> + ?Sized),
    stream: &Stream,
) -> Result<Transfer> {
    Copier::new().copy(from, to, stream)
}

/// Copies on the host, with several threads if there is enough, once any queued work that conflicts
/// with it has run. It needs no GPU.
///
/// ```
/// let mut to = vec![0u16; 3];
/// gpu_copy::copy_host(&[1, 2, 3], &mut to)?;
/// assert_eq!(to, [1, 2, 3]);
/// # Ok::<(), gpu_copy::Error>(())
/// ```
pub fn copy_host<T: Pod>(
    from: &(impl OnHost<T> + ?Sized),
    to: &mut (impl OnHost<T> + Destination<T> + ?Sized),
) -> Result<Transfer> {
    Copier::new().copy_host(from, to)
}

/// Allocates a buffer from `memory` and [copies](copy) `from` into it.
#[track_caller]
pub fn upload<T: Pod, K: Kind>(
    memory: &Memory<K>,
    from: &(impl Source<T> + ?Sized),
    stream: &Stream,
) -> Result<Buffer<T, K>> {
    Copier::new().upload(memory, from, stream)
}

/// [Copies](copy) `from` into a new `Vec`, and blocks until it has arrived.
pub fn to_vec<T: Pod>(from: &(impl Source<T> + ?Sized), stream: &Stream) -> Result<Vec<T>> {
    Copier::new().to_vec(from, stream)
}

impl Copier {
    /// As [`copy`].
    pub fn copy<T: Pod>(
        &self,
        from: &(impl Source<T> + ?Sized),
        to: &mut (impl Destination<T> + ?Sized),
        stream: &Stream,
    ) -> Result<Transfer> {
        self.transfer("copy", || {
            same_length(from.elements(), to.elements())?;
            self.copy_bytes(from.input()?, to.output()?, stream)
        })
    }

    /// As [`copy_host`].
    pub fn copy_host<T: Pod>(
        &self,
        from: &(impl OnHost<T> + ?Sized),
        to: &mut (impl OnHost<T> + Destination<T> + ?Sized),
    ) -> Result<Transfer> {
        self.transfer("copy_host", || {
            same_length(from.elements(), to.elements())?;
            let (from, mut to) = (from.input()?.on_host()?, to.output()?);
            // SAFETY: both ends are borrowed, equally long, and free of queued work.
            unsafe { self.threads().copy(Move::new(to.on_host()?, from, to.bytes())) }
        })
    }

    /// As [`upload`].
    #[track_caller]
    pub fn upload<T: Pod, K: Kind>(
        &self,
        memory: &Memory<K>,
        from: &(impl Source<T> + ?Sized),
        stream: &Stream,
    ) -> Result<Buffer<T, K>> {
        // Outside the closure, so that a tracking allocator sees the user's call site.
        let buffer = memory.alloc(from.elements(), stream);
        let mut buffer = self.call("upload", || Ok(buffer?))?;
        self.copy(from, &mut buffer, stream)?;
        Ok(buffer)
    }

    /// As [`to_vec`].
    pub fn to_vec<T: Pod>(
        &self,
        from: &(impl Source<T> + ?Sized),
        stream: &Stream,
    ) -> Result<Vec<T>> {
        self.call("to_vec", || {
            let (len, from, mut vec) = (from.elements(), from.input()?, Vec::<T>::new());
            vec.try_reserve_exact(len)
                .map_err(|_| Error::HostOutOfMemory { bytes: from.bytes() })?;
            prefer_huge_pages(vec.as_mut_ptr().addr(), from.bytes());
            self.copy_bytes(from, Output::of_uninit(&mut vec.spare_capacity_mut()[..len]), stream)?;
            // SAFETY: a copy to pageable memory is complete on return, and any bytes make a `T`.
            unsafe { vec.set_len(len) };
            Ok(vec)
        })
    }

    /// The ends are equally long.
    fn copy_bytes(
        &self,
        mut from: Input<'_>,
        mut to: Output<'_>,
        stream: &Stream,
    ) -> Result<Progress> {
        if to.bytes() == 0 {
            return Ok(Progress::Done);
        }
        let one_check = OneCheck::of(stream);
        let queue = self.queue(stream)?;
        let Link { route, to: target, from: source } = queue.link(&mut from, &mut to)?;
        drop(one_check);
        // SAFETY: the link is for these ends, which stay borrowed, and this is all of its work.
        unsafe {
            let progress = queue.linear(&route, Move::new(target, source, to.bytes()))?;
            from.ends_with(&progress)?;
            to.ends_with(&progress)?;
            Ok(progress)
        }
    }
}

impl Queue<'_> {
    /// # Safety
    ///
    /// `one` must lie within the ends of a link with this route.
    pub(crate) unsafe fn linear(&self, route: &Route, one: Move) -> Result<Progress> {
        let (total, store) = (one.len(), StoreKind::for_total(one.len()));
        if *route == Route::Up
            && total <= TINY
            && let Some(mut lease) = self.ring.try_lease_ordinary(total, self.stream)?
        {
            let from = lease.address();
            lease.on_host(true);
            // SAFETY: as the caller promises. The lease is as long as the move, and outlasts its work.
            unsafe {
                memcpy(from, one.from, total, StoreKind::Cached);
                return lease.queue(|| self.copy(Move { from, ..one }));
            }
        }
        let offset = |chunk: Chunk| chunk.offset as Address;
        // SAFETY: as the caller promises. Chunks and pieces lie within `total` and within their
        // lease, and the pipeline ends all use of pageable memory before it returns.
        unsafe {
            match route {
                Route::Host => self.threads().copy(one),
                Route::Up | Route::Down if self.goes_direct(route, total)? => {
                    self.blocking(|| self.copy(one))
                }
                Route::Up => self.stage_up(
                    total,
                    &|piece| {
                        memcpy(
                            piece.address,
                            one.from + offset(piece),
                            piece.bytes,
                            StoreKind::Streaming,
                        );
                        Ok(())
                    },
                    &mut |chunk, _| {
                        self.copy(Move::new(one.to + offset(chunk), chunk.address, chunk.bytes))
                    },
                ),
                Route::Down => self.stage_down(
                    total,
                    &mut |chunk, _| {
                        self.copy(Move::new(chunk.address, one.from + offset(chunk), chunk.bytes))
                    },
                    &|piece| {
                        memcpy(one.to + offset(piece), piece.address, piece.bytes, store);
                        Ok(())
                    },
                ),
                // The driver would make the host wait for the stream, and then copy by itself.
                Route::Pinned if self.gather(&[one], Crossing::ToHost)? => self.mark(),
                Route::Pinned | Route::Near(_) => self.copy(one).and_then(|()| self.mark()),
                Route::Relay { from, to } => self.relay(from, to, &mut [one].into_iter()),
            }
        }
    }

    /// Whether to give the driver the pageable memory itself. The call must then wait for the
    /// stream, since the driver does not promise to have finished with the memory any sooner.
    fn goes_direct(&self, route: &Route, bytes: usize) -> Result<bool> {
        let properties = self.device().properties();
        Ok(match route {
            // A download waits for the stream either way.
            Route::Down if bytes <= TINY => true,
            Route::Up if bytes <= SMALL => self.stream.is_idle()?,
            _ => properties.integrated || properties.host_page_tables,
        })
    }
}

impl CopyThreads {
    /// # Safety
    ///
    /// As [`memcpy`].
    unsafe fn copy(&self, one: Move) -> Result<Progress> {
        let store = StoreKind::for_total(one.len());
        self.run(Chunk { offset: 0, address: one.to, bytes: one.len() }, &|piece| {
            // SAFETY: as the caller promises, and the piece lies within the move.
            unsafe {
                memcpy(piece.address, one.from + piece.offset as Address, piece.bytes, store)
            };
            Ok(())
        })?;
        Ok(Progress::Done)
    }
}

pub(crate) fn same_length(from: usize, to: usize) -> Result<()> {
    if from == to { Ok(()) } else { Err(Error::LengthMismatch { from, to }) }
}

/// Faulting in a large new `Vec` by 4 KiB pages takes longer than the copy into it.
fn prefer_huge_pages(start: usize, bytes: usize) {
    const HUGE: usize = 2 << 20;
    if bytes >= 2 * HUGE {
        let (start, end) = (start.next_multiple_of(HUGE), (start + bytes) / HUGE * HUGE);
        #[cfg(target_os = "linux")]
        // SAFETY: the advice changes no byte. Where it is refused, nothing is lost but time.
        unsafe {
            libc::madvise(std::ptr::without_provenance_mut(start), end - start, libc::MADV_HUGEPAGE)
        };
        let _ = (start, end);
    }
}
