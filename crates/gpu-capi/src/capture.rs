//! Memory for a graph that the caller captures.

use std::ffi::{c_int, c_void};

use gpu_alloc::{Address, RawCapture, RawStream};

use crate::failure::{Failure, guarded, status};
use crate::heaps::heap;

/// The memory of one graph on one device.
#[derive(Debug)]
pub struct GpurtCapture(RawCapture);

/// Makes the heap serve a graph capture on `stream`, until `gpurt_capture_end`. Call it just before
/// `cuStreamBeginCapture`. Returns null on failure.
///
/// On a stream of the capture, `gpurt_alloc` gives memory that belongs to the graph, and no block
/// given to `gpurt_free` is reused outside the capture before `gpurt_capture_release`.
///
/// # Safety
///
/// `stream` must be a live stream of the device's primary context, or a default stream's handle. Any
/// other capture under way on the device must have been announced in the same way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_capture_begin(
    device: c_int,
    stream: *mut c_void,
) -> *mut GpurtCapture {
    let streams = [RawStream(stream as usize)];
    // SAFETY: as the caller promises.
    let capture = guarded(|| Ok(unsafe { heap(device)?.raw.begin_capture(&streams) }?));
    capture.map_or(std::ptr::null_mut(), |capture| Box::into_raw(Box::new(GpurtCapture(capture))))
}

/// Adds a stream that joins the capture, before anything is allocated or freed on it there.
///
/// # Safety
///
/// `capture` must be null, or from `gpurt_capture_begin` and not yet released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_capture_add_stream(
    capture: *const GpurtCapture,
    stream: *mut c_void,
) -> c_int {
    // SAFETY: as the caller promises.
    status(|| Ok(unsafe { borrow(capture) }?.add_stream(RawStream(stream as usize))?))
}

/// Keeps a live block that the graph uses from being reused before `gpurt_capture_release`, even if
/// it is freed after the capture.
///
/// # Safety
///
/// As for `gpurt_capture_add_stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_capture_keep(
    capture: *const GpurtCapture,
    pointer: *mut c_void,
) -> c_int {
    // SAFETY: as the caller promises.
    status(|| Ok(unsafe { borrow(capture) }?.keep(pointer as Address)?))
}

/// Says that the capture has ended, whether it gave a graph or not. The memory stays the graph's.
///
/// # Safety
///
/// As for `gpurt_capture_add_stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_capture_end(capture: *const GpurtCapture) -> c_int {
    // SAFETY: as the caller promises.
    status(|| Ok(unsafe { borrow(capture) }?.end()?))
}

/// Gives up the graph's memory, which is reused once all work queued so far has run. Blocks that were
/// allocated in the capture stay valid until they are freed. Null is ignored.
///
/// # Safety
///
/// As for `gpurt_capture_add_stream`. Neither `capture` nor its graph may be used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_capture_release(capture: *mut GpurtCapture) {
    if !capture.is_null() {
        // SAFETY: it came from `Box::into_raw`, and this is its last use.
        let capture = unsafe { Box::from_raw(capture) };
        status(|| {
            drop(capture);
            Ok(())
        });
    }
}

/// # Safety
///
/// `capture` must be null, or live as long as the result.
unsafe fn borrow<'a>(capture: *const GpurtCapture) -> Result<&'a RawCapture, Failure> {
    // SAFETY: as the caller promises.
    unsafe { capture.as_ref() }.map(|capture| &capture.0).ok_or(Failure::Null("capture"))
}
