//! What buffers and views have in common.

use std::ops::{Range, RangeBounds};
use std::ptr::{NonNull, slice_from_raw_parts_mut};

use bytemuck::Pod;
use gpu_core::sys::{Address, Annotation, MemoryKind};
use gpu_core::{Device, Error, Result, Stream};

use super::mode::Mode;
use super::{Access, AsView, AsViewMut, Buffer, ChunksMut, Span, View, ViewMut};
use crate::{Guard, HostVisible, Kind};

impl<'a> Span<'a> {
    #[inline]
    pub(super) fn on_stream(self, mode: Mode, stream: &Stream) -> Result<Access<'a>> {
        let permit = self.storage.use_on(stream, mode, self.part())?;
        if let Some(guard) = self.storage.guard() {
            guard.on_stream(stream, self.as_use(mode))?;
        }
        Ok(Access::new(self, permit))
    }

    /// Blocks until the host may use the `len` elements.
    fn on_host<T, K: HostVisible>(self, mode: Mode, len: usize) -> Result<*mut [T]> {
        let Self { address, bytes, storage, .. } = self;
        if bytes == 0 {
            return Ok(slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), len));
        }
        let device = storage.device();
        // Without this, any kernel on the device, related or not, makes a host access crash.
        if K::KIND == MemoryKind::Managed && !device.properties().concurrent_managed_access {
            return Err(Error::Unsupported {
                device: device.ordinal(),
                feature: "host access to managed memory beside kernels",
            });
        }
        storage.use_on_host(mode, self.part())?;
        storage.guard().map_or(Ok(()), |guard| guard.on_host())?;
        device.annotate(|| Annotation::HostAccess { address, bytes, write: mode == Mode::Write });
        Ok(slice_from_raw_parts_mut(address as *mut T, len))
    }

    fn fill(self, kind: MemoryKind, value: u8, stream: &Stream) -> Result<()> {
        crate::allocator::check_device(self.storage.device(), kind, stream)?;
        if self.bytes == 0 {
            return Ok(());
        }
        let (to, device) = (self.on_stream(Mode::Write, stream)?, stream.device());
        let fill = |range: Range<Address>| {
            let (bytes, stream) = ((range.end - range.start) as usize, stream.raw_internal());
            // SAFETY: the range is within `to`, which is ordered for a write on this stream, whose
            // device can reach it.
            Ok(unsafe {
                device.driver()?.fill(device.ordinal(), range.start, value, bytes, stream)
            }?)
        };
        let whole = to.address()..to.address() + to.bytes() as Address;
        match kind {
            MemoryKind::Pinned => crate::memset_ranges(whole)?.into_iter().try_for_each(fill),
            _ => fill(whole),
        }
    }
}

macro_rules! readable {
    ($type:ty) => {
        impl<T: Pod, K: Kind> $type {
            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.len
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }

            /// The size in bytes.
            #[inline]
            pub fn bytes(&self) -> usize {
                self.span().bytes
            }

            /// Where it starts, for display and comparison; an empty buffer is at 0. This orders
            /// nothing, so take the address for queued work from `read_on` or `write_on`.
            #[inline]
            pub fn address(&self) -> Address {
                self.span().address
            }

            /// The device that it was allocated on.
            #[inline]
            pub fn device(&self) -> &Device {
                self.span().storage.device()
            }

            /// Whether it came through `from_raw`, so that peer access may not cover it.
            #[doc(hidden)]
            pub fn is_borrowed(&self) -> bool {
                self.span().storage.is_borrowed()
            }

            /// Whether other pages may come to lie under it, as in a region or a growable buffer.
            #[doc(hidden)]
            pub fn may_be_remapped(&self) -> Result<bool> {
                let storage = self.span().storage;
                Ok(storage.gate()?.is_some() || storage.guard().is_some_and(Guard::may_be_remapped))
            }

            /// Borrows the elements in `range`.
            pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T, K>> {
                self.span().slice::<T>(self.len, range).map(View::new)
            }

            /// Orders `stream` after the last write, for work that only reads.
            #[inline]
            pub fn read_on(&self, stream: &Stream) -> Result<Access<'_>> {
                self.span().on_stream(Mode::Read, stream)
            }
        }

        impl<T: Pod, K: HostVisible> $type {
            /// Blocks until the last write has run, and gives the elements.
            pub fn as_slice(&self) -> Result<&[T]> {
                // SAFETY: the host can see this kind of memory, any bytes are a valid `T`, no write
                // is queued, and none can be while `self` is borrowed.
                Ok(unsafe { &*self.span().on_host::<T, K>(Mode::Read, self.len)? })
            }
        }

        impl<T: Pod, K: Kind> AsView<T> for $type {
            type Kind = K;

            #[inline]
            fn as_view(&self) -> View<'_, T, K> {
                View::new((self.span(), self.len))
            }
        }
    };
}

macro_rules! writable {
    ($type:ty) => {
        impl<T: Pod, K: Kind> $type {
            /// Borrows the elements in `range` exclusively.
            pub fn view_mut(
                &mut self,
                range: impl RangeBounds<usize>,
            ) -> Result<ViewMut<'_, T, K>> {
                self.as_view_mut().narrow(range)
            }

            /// Borrows the elements before `middle` and those from it on. Different streams can
            /// write the two at once.
            pub fn split_at_mut(
                &mut self,
                middle: usize,
            ) -> Result<(ViewMut<'_, T, K>, ViewMut<'_, T, K>)> {
                self.as_view_mut().into_split_at(middle)
            }

            /// Borrows the elements `len` at a time, of which the last chunk may have fewer. The chunks can be
            /// used at once, as the halves of [`split_at_mut`](Self::split_at_mut) can. A `len` of 0 is an
            /// error.
            pub fn chunks_mut(&mut self, len: usize) -> Result<ChunksMut<'_, T, K>> {
                self.as_view_mut().into_chunks(len)
            }

            /// Orders `stream` after every earlier use, for work that writes and may also read.
            #[inline]
            pub fn write_on(&mut self, stream: &Stream) -> Result<Access<'_>> {
                self.span().on_stream(Mode::Write, stream)
            }

            /// Queues the setting of every byte to `value`.
            pub fn fill_bytes(&mut self, value: u8, stream: &Stream) -> Result<()> {
                self.span().fill(K::KIND, value, stream)
            }
        }

        impl<T: Pod, K: HostVisible> $type {
            /// Blocks until every queued use has run, and gives the elements.
            pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
                // SAFETY: the host can see this kind of memory, any bytes are a valid `T`, no use
                // is queued, and none can be while `self` is borrowed exclusively.
                Ok(unsafe { &mut *self.span().on_host::<T, K>(Mode::Write, self.len)? })
            }
        }

        impl<T: Pod, K: Kind> AsViewMut<T> for $type {
            #[inline]
            fn as_view_mut(&mut self) -> ViewMut<'_, T, K> {
                ViewMut::new((self.span(), self.len))
            }
        }
    };
}

readable!(Buffer<T, K>);
readable!(View<'_, T, K>);
readable!(ViewMut<'_, T, K>);
writable!(Buffer<T, K>);
writable!(ViewMut<'_, T, K>);
