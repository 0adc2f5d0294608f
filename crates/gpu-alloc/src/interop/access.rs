//! Buffers as arguments of cudarc's calls.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};
use gpu_core::internal::{Permit, twice};
use gpu_core::sys::Address;
use gpu_core::{Device, Error, Result};

use super::CudarcStream;
use crate::allocator::check_device;
use crate::{AsView, AsViewMut, Kind, View};

impl CudarcStream {
    /// Orders this stream after the last write of a buffer or view, and gives it to cudarc to read.
    pub fn read<'a, T: Pod, V: AsView<T>>(&'a self, from: &'a V) -> Result<CudarcRead<'a, T>> {
        let view = from.as_view();
        self.admit::<V::Kind>(view.device())?;
        let access = view.read_on(self)?.detached();
        Ordered::new(self, access, view).map(CudarcRead)
    }

    /// Orders this stream after every use of a buffer or view, and gives it to cudarc to write.
    pub fn write<'a, T: Pod, V: AsViewMut<T>>(
        &'a self,
        to: &'a mut V,
    ) -> Result<CudarcWrite<'a, T>> {
        let mut view = to.as_view_mut();
        self.admit::<V::Kind>(view.device())?;
        let access = view.write_on(self)?.detached();
        Ordered::new(self, access, view.as_view()).map(CudarcWrite)
    }

    fn admit<K: Kind>(&self, device: &Device) -> Result<()> {
        if !self.is(&self.theirs) {
            let what = "one thread's per-thread stream on another: make a CudarcStream on each";
            return Err(Error::CannotBorrow { what });
        }
        check_device(device, K::KIND, self)?;
        self.expect_no_capture()
    }
}

/// Memory that cudarc may read, from [`CudarcStream::read`]. It goes where a `&CudaSlice` does.
///
/// A call on its stream fails if that is capturing, or if this thread is inside a capture for it.
/// A call on any other stream blocks the host until it has run, and fails if that stream is capturing
/// or a graph uses the buffer. A kernel's arguments cannot see its stream, so the `unsafe` launch
/// must be on the right one, and outside any capture.
///
/// ```compile_fail,E0277
/// # fn f(stream: &gpu_alloc::CudarcStream, x: gpu_alloc::Buffer<u8>) -> gpu_alloc::Result<()> {
/// stream.cudarc().memset_zeros(&mut stream.read(&x)?); // it cannot be written
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0505
/// # fn f(stream: &gpu_alloc::CudarcStream, x: gpu_alloc::Buffer<u8>) -> gpu_alloc::Result<()> {
/// let read = stream.read(&x)?;
/// drop(x); // it cannot outlive its buffer
/// stream.cudarc().clone_dtoh(&read);
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct CudarcRead<'a, T>(Ordered<'a, T>);

/// Memory that cudarc may write, from [`CudarcStream::write`]. It goes where a `&mut CudaSlice`
/// does, under the rules of [`CudarcRead`].
///
/// ```compile_fail,E0502
/// # fn f(stream: &gpu_alloc::CudarcStream, mut x: gpu_alloc::Buffer<u8>) -> gpu_alloc::Result<()> {
/// stream.cudarc().memcpy_dtod(&stream.read(&x)?, &mut stream.write(&mut x)?); // it is exclusive
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct CudarcWrite<'a, T>(Ordered<'a, T>);

/// `len` elements that are ordered for a use on `stream`, while their buffer is borrowed for `'a`.
#[derive(Debug)]
struct Ordered<'a, T> {
    stream: &'a CudarcStream,
    address: Address,
    len: usize,
    /// Replays are ordered against `stream` alone.
    in_graph: bool,
    /// Keeps a region awake.
    _permit: Option<Permit>,
    /// Neither `Send` nor `Sync`: on another thread, the per-thread stream is another stream.
    marker: PhantomData<*const T>,
}

impl<'a, T: Pod> Ordered<'a, T> {
    fn new<K: Kind>(
        stream: &'a CudarcStream,
        (address, permit): (Address, Option<Permit>),
        of: View<'_, T, K>,
    ) -> Result<Self> {
        let (len, in_graph) = (of.len(), of.is_in_graph()?);
        Ok(Self { stream, address, len, in_graph, _permit: permit, marker: PhantomData })
    }
}

impl<T> Ordered<'_, T> {
    /// The address for work on `stream`, with a guard that cudarc drops once that is queued.
    fn on<'b>(&self, stream: &'b CudaStream) -> (Address, SyncOnDrop<'b>) {
        let own = self.stream.is(stream);
        // A capture, ours or cudarc's, may have begun since the buffer was ordered.
        let admitted = self
            .stream
            .expect_not_target()
            .and_then(|()| if own { self.stream.expect_no_capture() } else { self.stray(stream) });
        if let Err(error) = admitted {
            tracing::warn!(%error, "refusing a call of cudarc's");
            // There is no way to return an error. The call fails on a null address, and cudarc reports
            // the recorded one at its next call.
            let status = CUresult::CUDA_ERROR_NOT_PERMITTED;
            stream.context().record_err::<()>(Err(DriverError(status)));
            return (0, SyncOnDrop::Sync(None));
        }
        (self.address, SyncOnDrop::Sync((!own).then_some(stream)))
    }

    /// The buffer will not hear of `stream`, so the host must see the work there end. As it blocks
    /// anyway, it may as well block first too, which serves for a stream of any context.
    fn stray(&self, stream: &CudaStream) -> Result<()> {
        let (driver, ordinal) = (self.stream.device().driver()?, stream.context().ordinal() as u32);
        // SAFETY: the stream is borrowed.
        let capturing = unsafe { driver.stream_is_capturing(ordinal, stream.cu_stream().into()) }?;
        if capturing || self.in_graph {
            return Err(Error::CannotBorrow { what: "memory for a graph on another stream" });
        }
        twice(|| self.stream.synchronize())
    }
}

macro_rules! readable {
    ($($name:ident),*) => {$(
        impl<T> DeviceSlice<T> for $name<'_, T> {
            fn len(&self) -> usize {
                self.0.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.0.stream.theirs
            }
        }

        impl<T> DevicePtr<T> for $name<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (Address, SyncOnDrop<'a>) {
                self.0.on(stream)
            }
        }

        // SAFETY: it pushes a device address, which is borrowed for as long as the arguments.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $name<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, argument: &'b $name<'_, T>) -> &mut Self {
                self.arg(&argument.0.address)
            }
        }
    )*};
}

readable!(CudarcRead, CudarcWrite);

impl<T> DevicePtrMut<T> for CudarcWrite<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (Address, SyncOnDrop<'a>) {
        self.0.on(stream)
    }
}

// SAFETY: it pushes a device address, which is borrowed for as long as the arguments.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudarcWrite<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, argument: &'b mut CudarcWrite<'_, T>) -> &mut Self {
        self.arg(&argument.0.address)
    }
}
