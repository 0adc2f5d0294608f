//! Buffers as arguments of cudarc's calls.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};
use gpu_core::internal::twice;
use gpu_core::sys::Address;
use gpu_core::{Device, Error, Result};

use super::CudarcStream;
use crate::allocator::check_stream;
use crate::{AsView, AsViewMut, Kind};

impl CudarcStream {
    /// Orders this stream after the last write of a buffer or view, and lends it to cudarc to read.
    pub fn read<'a, T: Pod, V: AsView<T>>(&'a self, from: &'a V) -> Result<CudarcRead<'a, T>> {
        let view = from.as_view();
        self.admit::<V::Kind>(view.device())?;
        Ok(CudarcRead(Leave::new(self, view.read_on(self)?.address(), view.len())))
    }

    /// Orders this stream after every use of a buffer or view, and lends it to cudarc to write.
    pub fn write<'a, T: Pod, V: AsViewMut<T>>(
        &'a self,
        to: &'a mut V,
    ) -> Result<CudarcWrite<'a, T>> {
        let mut view = to.as_view_mut();
        self.admit::<V::Kind>(view.device())?;
        Ok(CudarcWrite(Leave::new(self, view.write_on(self)?.address(), view.len())))
    }

    fn admit<K: Kind>(&self, device: &Device) -> Result<()> {
        if !self.is(&self.theirs) {
            let what = "one thread's per-thread stream on another: make a CudarcStream on each";
            return Err(Error::CannotBorrow { what });
        }
        check_stream(device, K::KIND, self)?;
        self.expect_no_capture()
    }
}

/// Memory that cudarc may read, from [`CudarcStream::read`]. It goes where a `&CudaSlice` does.
///
/// A call on any other stream is still correct, but blocks the host until it has run. A kernel's
/// arguments cannot see its stream, so the `unsafe` launch must be on the right one.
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
pub struct CudarcRead<'a, T>(Leave<'a, T>);

/// Memory that cudarc may write, from [`CudarcStream::write`]. It goes where a `&mut CudaSlice`
/// does, under the rules of [`CudarcRead`].
///
/// ```compile_fail,E0502
/// # fn f(stream: &gpu_alloc::CudarcStream, mut x: gpu_alloc::Buffer<u8>) -> gpu_alloc::Result<()> {
/// stream.cudarc().memcpy_dtod(&stream.read(&x)?, &mut stream.write(&mut x)?); // it is exclusive
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct CudarcWrite<'a, T>(Leave<'a, T>);

/// Leave to use `len` elements on `stream`, while their buffer is borrowed for `'a`.
#[derive(Debug)]
struct Leave<'a, T> {
    stream: &'a CudarcStream,
    address: Address,
    len: usize,
    /// Neither `Send` nor `Sync`: on another thread, the per-thread stream is another stream.
    marker: PhantomData<*const T>,
}

impl<'a, T> Leave<'a, T> {
    fn new(stream: &'a CudarcStream, address: Address, len: usize) -> Self {
        Self { stream, address, len, marker: PhantomData }
    }

    /// The address for work on `stream`, with a guard that cudarc drops once that is queued.
    fn on<'b>(&self, stream: &'b CudaStream) -> (Address, SyncOnDrop<'b>) {
        if self.stream.is(stream) {
            return (self.address, SyncOnDrop::Sync(None));
        }
        // The buffer will not hear of this stream, so the host must see the work end. As it blocks
        // anyway, it may as well block first too, which serves for a stream of any context.
        if let Err(error) = twice(|| self.stream.synchronize()) {
            tracing::warn!(%error, "cannot order a call of cudarc's");
            // There is no way to return an error. The call fails on a null address, and cudarc reports
            // the recorded one at its next call.
            stream.context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN)));
            return (0, SyncOnDrop::Sync(None));
        }
        (self.address, SyncOnDrop::Sync(Some(stream)))
    }
}

macro_rules! readable {
    ($($name:ident),*) => {$(
        impl<T> DeviceSlice<T> for $name<'_, T> {
            fn len(&self) -> usize {
                self.0.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.0.stream.cudarc()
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
