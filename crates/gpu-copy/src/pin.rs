//! Letting devices use the program's own memory where it lies.

use std::mem::ManuallyDrop;

use bytemuck::Pod;
use gpu_alloc::{AsViewMut, Buffer, Kind, Memory, Pinned, ViewMut};
use gpu_core::sys::{Address, Status};
use gpu_core::{Capture, Device, Stream};

use crate::queue::settle;
use crate::{Copier, Error, Result};

/// Turns a `Vec` into a pinned buffer without copying it, at home on `stream`. Dropping the buffer
/// blocks until its work has run, and frees the `Vec`.
///
/// Pinning takes longer than one staged copy, so it pays for memory that is copied many times.
pub fn pin<T: Pod + Send + Sync>(vec: Vec<T>, stream: &Stream) -> Result<Buffer<T, Pinned>> {
    // SAFETY: registered memory is pinned memory.
    unsafe { adopt(vec, stream) }.map_err(|(_, error)| error)
}

/// Pins `slice` while `work` runs, and gives `work` a view of it. Before returning, even from a
/// panic, it blocks until all that was queued on the view has run. A graph cannot capture it.
///
/// ```
/// # let device = gpu_copy::Device::with_driver(gpu_sim::Sim::new(), 0)?;
/// # let (memory, stream) = (gpu_copy::Heap::new(&device)?, device.stream()?);
/// let (on_device, mut mine) = (gpu_copy::upload(&memory, &[7u8; 100], &stream)?, [0; 100]);
/// gpu_copy::with_pinned(&mut mine, &stream, |mut pinned| {
///     gpu_copy::copy(&on_device, &mut pinned, &stream)
/// })??;
/// assert_eq!(mine, [7; 100]);
/// # Ok::<(), gpu_copy::Error>(())
/// ```
///
/// ```compile_fail
/// # fn f(mine: &mut [u8], stream: &gpu_copy::Stream) {
/// let view = gpu_copy::with_pinned(mine, stream, |view| view); // the view cannot leave
/// # }
/// ```
pub fn with_pinned<T: Pod, R>(
    slice: &mut [T],
    stream: &Stream,
    work: impl FnOnce(ViewMut<'_, T, Pinned>) -> R,
) -> Result<R> {
    // SAFETY: the slice outlives the registration, which is a local.
    let registration = unsafe { Registration::new(slice, stream.device()) }?;
    // SAFETY: the slice is pinned and borrowed, and `Lent` ends every use before this returns.
    let mut lent =
        Lent(unsafe { Buffer::from_raw(slice.as_mut_ptr() as Address, slice.len(), stream, ()) }?);
    lent.0.keep_out_of_graphs()?;
    let result = work(lent.0.as_view_mut());
    lent.0.as_mut_slice()?;
    drop(lent);
    registration.end()?;
    Ok(result)
}

/// Gives the device a `Vec`. An integrated GPU, whose memory is the host's, uses it where it lies,
/// with no copy and only the alignment of `T`. Any other gets an [`upload`](crate::upload).
#[track_caller]
pub fn to_device<T: Pod + Send + Sync>(
    memory: &Memory,
    vec: Vec<T>,
    stream: &Stream,
) -> Result<Buffer<T>> {
    Copier::new().to_device(memory, vec, stream)
}

impl Copier {
    /// As [`to_device`].
    #[track_caller]
    pub fn to_device<T: Pod + Send + Sync>(
        &self,
        memory: &Memory,
        mut vec: Vec<T>,
        stream: &Stream,
    ) -> Result<Buffer<T>> {
        if stream.device().properties().zero_copy() && memory.device() == stream.device() {
            // SAFETY: on such a device, mapped host memory is all that device memory is.
            match unsafe { adopt(vec, stream) } {
                Ok(buffer) => return Ok(buffer),
                Err((Some(back), error)) if is_refusal(&error) => vec = back,
                Err((_, error)) => return self.call("to_device", || Err(error)),
            }
        }
        self.upload(memory, &vec, stream)
    }
}

/// Whether the driver will not pin this memory, though it is in good health.
fn is_refusal(error: &Error) -> bool {
    let refusals = [Status::NOT_SUPPORTED, Status::HOST_MEMORY_ALREADY_REGISTERED];
    matches!(error, Error::Core(gpu_core::Error::Driver(error)) if refusals.contains(&error.status))
}

/// An error, with the `Vec` if that could not be pinned.
type Refused<T> = (Option<Vec<T>>, Error);

/// Pins `vec` and makes it a buffer.
///
/// # Safety
///
/// Registered host memory must be usable as memory of kind `K` on the stream's device.
unsafe fn adopt<T: Pod + Send + Sync, K: Kind>(
    mut vec: Vec<T>,
    stream: &Stream,
) -> Result<Buffer<T, K>, Refused<T>> {
    // SAFETY: `Adopted` frees the `Vec` only once the registration has ended.
    let registration = match unsafe { Registration::new(&mut vec, stream.device()) } {
        Ok(registration) => Some(registration),
        Err(error) => return Err((Some(vec), error)),
    };
    let (address, len) = (vec.as_mut_ptr() as Address, vec.len());
    let stream = stream.as_capture().map_or(stream, Capture::target);
    let owner = Adopted { registration, vec: ManuallyDrop::new(vec), stream: stream.clone() };
    // SAFETY: the owner keeps the memory valid, and waits for `stream` before it frees it.
    unsafe { Buffer::from_raw(address, len, stream, owner) }.map_err(|error| (None, error.into()))
}

/// A range that the driver has pinned, until this is dropped.
struct Registration {
    device: Device,
    address: Option<Address>,
}

impl Registration {
    /// # Safety
    ///
    /// The memory must outlive the registration, and no queued work may use it at the end.
    unsafe fn new<T>(slice: &mut [T], device: &Device) -> Result<Self> {
        let bytes = size_of_val(slice);
        let address = (bytes > 0).then_some(slice.as_mut_ptr() as Address);
        if let Some(address) = address {
            // SAFETY: as the caller promises.
            unsafe { device.driver()?.host_register(device.ordinal(), address, bytes) }?;
        }
        Ok(Self { device: device.clone(), address })
    }

    fn end(mut self) -> Result<()> {
        self.unregister()
    }

    fn unregister(&mut self) -> Result<()> {
        let Some(address) = self.address.take() else { return Ok(()) };
        // SAFETY: the range was registered by `new`, whose caller has seen its work end.
        Ok(unsafe { self.device.driver()?.host_unregister(self.device.ordinal(), address) }?)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Err(error) = self.unregister() {
            tracing::warn!(%error, "leaving memory pinned");
        }
    }
}

/// A buffer over borrowed memory, whose drop outlasts all work on it.
struct Lent<T: Pod>(Buffer<T, Pinned>);

impl<T: Pod> Drop for Lent<T> {
    fn drop(&mut self) {
        if self.0.as_mut_slice().is_err()
            && self.0.as_mut_slice().is_err()
            && let Ok(driver) = self.0.device().driver()
        {
            // Any device may have been using it. One that fails this too is broken, and at rest.
            (0..driver.device_count()).for_each(|device| _ = driver.synchronize(device));
        }
    }
}

/// The owner of a pinned `Vec`. Its buffer has made `stream` wait for every use before the drop.
struct Adopted<T> {
    registration: Option<Registration>,
    vec: ManuallyDrop<Vec<T>>,
    stream: Stream,
}

impl<T> Drop for Adopted<T> {
    fn drop(&mut self) {
        let _ = settle(&self.stream);
        match self.registration.take().map_or(Ok(()), Registration::end) {
            // SAFETY: this is the only drop, and neither queued work nor the driver has the memory.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.vec) },
            Err(error) => tracing::warn!(%error, "leaking a pinned Vec"),
        }
    }
}
