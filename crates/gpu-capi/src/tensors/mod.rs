//! The C functions behind a framework's whole allocator.
//!
//! A framework frees by address alone, reports statistics of its own blocks, and may keep an allocator
//! of its own beside the heap, for graphs. These functions keep the books for that.

pub(crate) mod blocks;
mod books;
mod figures;
mod segments;
mod spans;

use std::ffi::{c_int, c_void};

use gpu_alloc::{Address, RawStream};

pub(crate) use self::blocks::blame_fraction;
use self::books::books;
pub(crate) use self::books::{fraction_limit, note_regions, recount};
pub use self::figures::{GpurtCounter, GpurtTensorStatistics};
pub use self::segments::GpurtSegmentChange;
pub use self::spans::GpurtSpan;
use crate::failure::{Failure, guarded, status};
use crate::heaps::check_number;
use crate::sized::{read_sized, write_sized};
use crate::{GPURT_OK, GPURT_UNKNOWN_POINTER};

/// A live block of `gpurt_tensor_alloc`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpurtTensor {
    /// Its length, or 0 if there is no such block.
    pub size: usize,
    /// The size that was asked for.
    pub requested: usize,
    /// The stream that it was allocated on.
    pub stream: *mut c_void,
    /// The device that it is on.
    pub device: c_int,
}

/// As `gpurt_alloc`, for a block that `gpurt_tensor_free` frees. A `pooled` stream is never waited for
/// unless memory would otherwise run out, and its memory passes to others once its own work has run.
///
/// # Safety
///
/// As for `gpurt_alloc`, and a `pooled` stream must never be destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_tensor_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
    pooled: bool,
) -> *mut c_void {
    if size == 0 {
        return std::ptr::null_mut();
    }
    // SAFETY: as the caller promises.
    guarded(|| unsafe { blocks::allocate(size, device, RawStream(stream as usize), pooled) })
        .unwrap_or(0) as *mut c_void
}

/// Frees a block of `gpurt_tensor_alloc`. Any other pointer gives `GPURT_UNKNOWN_POINTER`, and leaves
/// the last error alone. `current_stream`, unless null, names a pooled stream of the block's device that
/// may still be reading it: no stream but the block's own gets the memory before that work has run.
///
/// # Safety
///
/// Only those two streams and the recorded ones may use the block. `current_stream` must not call this
/// library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_tensor_free(
    pointer: *mut c_void,
    current_stream: Option<extern "C" fn(device: c_int) -> *mut c_void>,
) -> c_int {
    let current = |device| current_stream.map(|ask| RawStream(ask(device) as usize));
    // SAFETY: as the caller promises.
    guarded(|| unsafe { blocks::free(pointer as Address, current) }).map_or_else(|it| it, known)
}

/// As `gpurt_record_live_stream`, for a block of `gpurt_tensor_alloc`, where `device` is the stream's.
/// Any other pointer gives `GPURT_UNKNOWN_POINTER`, and leaves the last error alone.
///
/// # Safety
///
/// `stream` must live until the block is freed, and until any pause at that time has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_tensor_record_stream(
    pointer: *mut c_void,
    device: c_int,
    stream: *mut c_void,
) -> c_int {
    known(blocks::record_stream(pointer as Address, Some(device), RawStream(stream as usize)))
}

fn known(is_known: bool) -> c_int {
    if is_known { GPURT_OK } else { GPURT_UNKNOWN_POINTER }
}

/// Describes the block that starts at `pointer`.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_tensor_find(pointer: *mut c_void) -> GpurtTensor {
    let found = |block: &books::Block| (block.requested, block.stream.0, block.device);
    let (requested, stream, device) =
        books().blocks.get(&(pointer as Address)).map(found).unwrap_or_default();
    GpurtTensor { size: figures::rounded(requested), requested, stream: stream as _, device }
}

/// Call this before a graph capture. Until as many calls of `gpurt_tensor_resume`, allocations on every
/// device give `GPURT_PAUSED`, and frees and statistics call no driver function.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_tensor_pause() {
    blocks::pause();
}

/// Ends one pause. After the last, the frees that need an event are carried out.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_tensor_resume() -> c_int {
    status(blocks::resume)
}

/// As `gpurt_trim`, but it makes no heap for a device that has none, and no pause begins meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_tensor_empty_cache(device: c_int) -> c_int {
    status(|| blocks::release_cache(device))
}

/// Keeps the heap from growing for a tensor once it and the allocator beside it hold `bytes` together.
/// `SIZE_MAX` is no limit.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_tensor_set_limit(device: c_int, bytes: usize) -> c_int {
    status(|| set_limit(device, (bytes < usize::MAX).then_some(bytes)))
}

pub(crate) fn set_limit(device: c_int, limit: Option<usize>) -> Result<(), Failure> {
    check_number(device).map(|()| books().of(device).limit = limit)
}

/// Fills in `statistics` as `gpurt_statistics` does, with the sums of the heap's tensors and the last
/// report of `gpurt_tensor_report_beside`. A peak is the peak of the sum.
///
/// # Safety
///
/// `statistics` must be null or point to `size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_tensor_statistics(
    device: c_int,
    statistics: *mut GpurtTensorStatistics,
    size: usize,
) -> c_int {
    status(|| {
        blocks::refresh(device)?;
        // SAFETY: as the caller promises.
        unsafe { write_sized(&books().of(device).figures.total(), statistics, size) }
    })
}

/// Reports the figures of the framework's own allocator. Call it whenever they change.
///
/// # Safety
///
/// `statistics` must be null or point to `size` readable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_tensor_report_beside(
    device: c_int,
    statistics: *const GpurtTensorStatistics,
    size: usize,
) -> c_int {
    status(|| {
        // SAFETY: as the caller promises, and the struct is all integers.
        let beside = unsafe { read_sized(statistics, size) }?;
        check_number(device).map(|()| books().of(device).figures.note_beside(beside))
    })
}

/// Starts every peak again from its present value.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_tensor_reset_peaks(device: c_int) -> c_int {
    status(|| blocks::refresh(device).map(|()| books().of(device).figures.reset_peaks()))
}

/// Sets the heap's sums of rises and falls, and its counts of events, to 0.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_tensor_reset_totals(device: c_int) -> c_int {
    status(|| blocks::refresh(device).map(|()| books().of(device).figures.reset_totals()))
}

/// Calls `visit` with `context` and each span of the heap, in address order. No lock is held meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_tensor_spans(
    device: c_int,
    visit: Option<extern "C" fn(context: *mut c_void, span: *const GpurtSpan)>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let visit = visit.ok_or(Failure::Null("visit"))?;
        spans::list(device)?.iter().for_each(|span| visit(context, span));
        Ok(())
    })
}

/// Calls `visit` with `context` and each change to the segments of `gpurt_tensor_spans` since the last call,
/// the losses first. That takes a walk over the heap. So pass a new block as `block`, or else null: nothing is
/// reported while that block lies in a segment that has been reported for its stream. Make one call at a time.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_tensor_segment_changes(
    device: c_int,
    block: *mut c_void,
    visit: Option<extern "C" fn(context: *mut c_void, change: *const GpurtSegmentChange)>,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let visit = visit.ok_or(Failure::Null("visit"))?;
        segments::changes(device, block as Address)?.iter().for_each(|each| visit(context, each));
        Ok(())
    })
}
