//! Letting devices use the program's own memory where it lies.

use std::mem::ManuallyDrop;

use bytemuck::Pod;
use gpu_alloc::{Buffer, Kind, Memory, Pinned, ViewMut};
use gpu_core::internal::{synchronize_every_device, twice};
use gpu_core::sys::{Address, Status};
use gpu_core::{Capture, Stream};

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
    let mut registration = unsafe { Registration::new(slice, stream) }?;
    // SAFETY: the slice is pinned and borrowed, and the registration's end waits for `stream`.
    let result =
        unsafe { ViewMut::with_raw(slice.as_mut_ptr() as Address, slice.len(), stream, work) }?;
    registration.end()?.map(|()| result)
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
    let registration = match unsafe { Registration::new(&mut vec, stream) } {
        Ok(registration) => registration,
        Err(error) => return Err((Some(vec), error)),
    };
    let (address, len) = (vec.as_mut_ptr() as Address, vec.len());
    let owner = Adopted { registration, vec: ManuallyDrop::new(vec) };
    // SAFETY: the owner keeps the memory valid, and waits for `stream` before it frees it.
    unsafe { Buffer::from_raw(address, len, stream, owner) }.map_err(|error| (None, error.into()))
}

/// A range that the driver has pinned. Ending or dropping it blocks until its stream is idle.
struct Registration {
    stream: Stream,
    address: Option<Address>,
}

impl Registration {
    /// # Safety
    ///
    /// The memory must outlive the registration, and by its end `stream` must follow every use.
    unsafe fn new<T>(slice: &mut [T], stream: &Stream) -> Result<Self> {
        let (bytes, device) = (size_of_val(slice), stream.device());
        let address = (bytes > 0).then_some(slice.as_mut_ptr() as Address);
        if let Some(address) = address {
            // SAFETY: as the caller promises.
            unsafe { device.driver()?.host_register(device.ordinal(), address, bytes) }?;
        }
        Ok(Self { stream: stream.as_capture().map_or(stream, Capture::target).clone(), address })
    }

    /// The outcome of the work on the memory, inside that of unpinning it.
    fn end(&mut self) -> Result<Result<()>> {
        let Some(address) = self.address.take() else { return Ok(Ok(())) };
        let (ran, device) = (settle(&self.stream), self.stream.device());
        // A broken stream has stopped waiting for the other devices that use the memory.
        if ran.is_err() && self.stream.synchronize().is_err() {
            synchronize_every_device(device);
        }
        // SAFETY: the range was registered by `new`, and the work on it has ended.
        twice(|| Ok(unsafe { device.driver()?.host_unregister(device.ordinal(), address) }?))
            .map(|()| ran)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::warn!(%error, "leaving memory pinned");
        }
    }
}

/// The owner of a pinned `Vec`. Its buffer has made the stream wait for every use before the drop.
struct Adopted<T> {
    registration: Registration,
    vec: ManuallyDrop<Vec<T>>,
}

impl<T> Drop for Adopted<T> {
    fn drop(&mut self) {
        match self.registration.end() {
            // SAFETY: this is the only drop, and neither queued work nor the driver has the memory.
            Ok(_) => unsafe { ManuallyDrop::drop(&mut self.vec) },
            Err(error) => tracing::warn!(%error, "leaking a pinned Vec"),
        }
    }
}
