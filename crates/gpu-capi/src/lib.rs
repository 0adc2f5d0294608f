//! The default heap as a C library: `libgpu_capi.so`, declared in `include/gpurt.h`.
//!
//! [`gpurt_alloc`] and [`gpurt_free`] have the form of PyTorch's pluggable allocator. Each device
//! gets one heap at its first use, which lasts as long as the process. Every function may be called
//! from any thread, and none unwinds. A failure gives null or a nonzero status, and leaves a message
//! for [`gpurt_last_error`].
//!
//! The `gpurt_weights_` functions load and save safetensors files, and the `gpurt_shared_` functions attach
//! to tensors that another process holds.
//! The `gpurt_region_` functions put memory to sleep.
//!
//! The Python package `gpurt`, in `python/`, puts PyTorch, CuPy and RMM on this library.
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod capture;
mod failure;
mod heaps;
mod regions;
#[cfg(target_os = "linux")]
mod shared;
mod sized;
mod tensors;
/// cbindgen:ignore
mod torch;
mod weights;

use std::ffi::{c_char, c_int, c_void};

pub use capture::*;
use failure::{Failure, guarded, status, utf8_path};
use gpu_alloc::{Address, RawStream};
pub use heaps::use_devices;
use heaps::{existing_heap, heap};
pub use regions::*;
#[cfg(target_os = "linux")]
pub use shared::*;
use sized::write_sized;
pub use tensors::*;
pub use weights::*;

/// The call succeeded.
pub const GPURT_OK: c_int = 0;
/// There was no room. The call may succeed after a free.
pub const GPURT_OUT_OF_MEMORY: c_int = 1;
/// The pointer is not a live block of this device's heap. Nothing has changed.
pub const GPURT_UNKNOWN_POINTER: c_int = 2;
/// Another argument, or an environment variable, is wrong.
pub const GPURT_INVALID_ARGUMENT: c_int = 3;
/// The driver is missing or refused a call, or something else failed.
pub const GPURT_FAILED: c_int = 4;
/// `gpurt_tensor_alloc` was called during a pause.
pub const GPURT_PAUSED: c_int = 5;
/// A file of weights, the folder for one, or a name of shared tensors does not exist.
pub const GPURT_NO_SUCH_FILE: c_int = 6;
/// The calling thread allocates from a region that is asleep.
pub const GPURT_ASLEEP: c_int = 7;

/// What a device's heap holds, in bytes unless said otherwise. Fields are only ever added at the end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpurtStatistics {
    /// Taken from the driver.
    pub held: u64,
    /// The most that `held` has been.
    pub peak_held: u64,
    /// Allocated and not yet freed, as requested.
    pub live: u64,
    /// Freed, and waiting for queued work before any stream may have it.
    pub pending: u64,
    /// The number of live blocks.
    pub blocks: u64,
    /// The number of frees that were refused.
    pub bad_frees: u64,
    /// How often a stream has been made to wait for another's memory.
    pub waits: u64,
}

/// Allocates `size` bytes on `device`, aligned to 512, for use in the order of `stream`. Returns null
/// on failure, and for a size of 0, which is no failure. A stream that is capturing a graph is
/// refused, and its capture spoiled, unless `gpurt_capture_begin` has announced that capture.
///
/// # Safety
///
/// `stream` must be a live stream of the device's primary context, or a default stream's handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    if size == 0 {
        return std::ptr::null_mut();
    }
    let stream = RawStream(stream as usize);
    // SAFETY: the caller vouches for the stream.
    let address = guarded(|| unsafe {
        let heap = heap(device)?;
        match regions::current(device)? {
            // A graph's memory is always the heap's.
            Some(part) if !heap.is_capturing(stream)? => {
                part.allocating(|| Ok(part.raw.allocate(size, stream)?))
            }
            _ => Ok(heap.raw.allocate(size, stream)?),
        }
    });
    address.unwrap_or(0) as *mut c_void
}

/// Frees a block after the work now queued on its own stream, on `stream`, and on those given to
/// `gpurt_record_stream`. Null is ignored, and so is `size`. A pointer that is not a live block
/// harms nothing: it sets the last error and is counted, and the first is printed to standard error.
///
/// # Safety
///
/// No other work may use the block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_free(
    pointer: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    let _ = size;
    if pointer.is_null() {
        return;
    }
    let _ = guarded(|| {
        let (address, stream) = (pointer as Address, RawStream(stream as usize));
        // SAFETY: the caller vouches that nothing else uses the block.
        regions::on_owner(device, |raw| unsafe { raw.free(address, stream) }).inspect_err(
            |failure| {
                if let (Failure::Runtime(error), Some(heap)) = (failure, existing_heap(device)) {
                    heap.note_bad_free(error);
                }
            },
        )
    });
}

/// Says that `stream`, of any device, uses the block at `pointer` too, so that after its free it is not
/// reused until the work queued by then has run. Null is ignored. Unless the stream is attached or a
/// default stream, it may have been destroyed by then, so the block waits for whole devices.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_record_stream(
    pointer: *mut c_void,
    device: c_int,
    stream: *mut c_void,
) -> c_int {
    if pointer.is_null() {
        return GPURT_OK;
    }
    let (address, stream) = (pointer as Address, RawStream(stream as usize));
    status(|| regions::on_owner(device, |raw| raw.record_stream(address, stream)))
}

/// As `gpurt_record_stream`, and the block waits for `stream` alone.
///
/// # Safety
///
/// `stream` must be a stream of some device's primary context, and live until the block is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_record_live_stream(
    pointer: *mut c_void,
    device: c_int,
    stream: *mut c_void,
) -> c_int {
    if pointer.is_null() {
        return GPURT_OK;
    }
    let (address, stream) = (pointer as Address, RawStream(stream as usize));
    // SAFETY: as the caller promises.
    status(|| regions::on_owner(device, |raw| unsafe { raw.record_live_stream(address, stream) }))
}

/// Promises that `stream` stays alive until `gpurt_detach_stream`. Other streams can then have its
/// freed memory once its own work has run, and need not wait until the whole device has caught up.
///
/// # Safety
///
/// `stream` must be a stream of the device's primary context, and live until it is detached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_attach_stream(device: c_int, stream: *mut c_void) -> c_int {
    // SAFETY: as the caller promises.
    status(|| Ok(unsafe { heap(device)?.raw.attach(RawStream(stream as usize)) }?))
}

/// Takes back the promise of `gpurt_attach_stream`, so that the stream can be destroyed.
///
/// # Safety
///
/// `stream` must be a live stream of the device's primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_detach_stream(device: c_int, stream: *mut c_void) -> c_int {
    // SAFETY: as the caller promises.
    status(|| Ok(unsafe { heap(device)?.raw.detach(RawStream(stream as usize)) }?))
}

/// Returns every wholly free page of the device's heap and regions to the driver. It blocks until the
/// work on them has run.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_trim(device: c_int) -> c_int {
    status(|| regions::trim(device))
}

/// Fills in `statistics`, whose `size` is `sizeof(GpurtStatistics)` as the caller was compiled.
/// Fields that this library does not know are set to 0.
///
/// # Safety
///
/// `statistics` must be null or point to `size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_statistics(
    device: c_int,
    statistics: *mut GpurtStatistics,
    size: usize,
) -> c_int {
    // SAFETY: as the caller promises.
    status(|| unsafe { write_sized(&heap(device)?.statistics()?, statistics, size) })
}

/// Writes the heap's blocks to the file `path`, as a pickle that PyTorch's memory viewer opens.
///
/// # Safety
///
/// `path` must be null or a terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_save_snapshot(device: c_int, path: *const c_char) -> c_int {
    status(|| {
        // SAFETY: the caller vouches for the string.
        let path = unsafe { utf8_path(path) }?;
        Ok(heap(device)?.heap.snapshot()?.save(path)?)
    })
}

/// The message of this thread's last failure, or null if it has had none since
/// `gpurt_take_last_status`. It stays valid until this thread's next failure or call of that.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_last_error() -> *const c_char {
    failure::last().map_or(std::ptr::null(), |(_, message)| message)
}

/// The status of this thread's last failure, or `GPURT_OK`. The failure is then forgotten.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_take_last_status() -> c_int {
    failure::take_last_status()
}
