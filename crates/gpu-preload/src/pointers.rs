//! Answering for a pointer into the heap as the driver does for one into its pool.
//!
//! The driver knows only the heap's pages. It answers first, and what it says of the allocation is then
//! replaced by what is true of the block.

use std::ffi::{c_uint, c_void};

use gpu_core::sys::{Address, Status};

use crate::devices::block_around;
use crate::real::Call;

pub(crate) const RANGE_START_ADDR: c_uint = 11;
pub(crate) const RANGE_SIZE: c_uint = 12;
const BUFFER_ID: c_uint = 7;
const MEMPOOL_HANDLE: c_uint = 17;

/// `cuMemGetAddressRange`
///
/// # Safety
///
/// `start` and `bytes` must each be null or writable.
pub(crate) unsafe fn range(
    call: Call<'_>,
    start: *mut Address,
    bytes: *mut usize,
    address: Address,
) -> Status {
    let (attributes, values) = ([RANGE_START_ADDR, RANGE_SIZE], [start.cast(), bytes.cast()]);
    // SAFETY: as the caller promises, and both values have 64 bits.
    unsafe { describe(call, 2, attributes.as_ptr(), values.as_ptr(), address) }
}

/// `cuPointerGetAttributes`, or `cuPointerGetAttribute` as a list of one.
///
/// # Safety
///
/// If the call succeeds, both lists must have `count` entries, and each value must be null or have
/// room for its attribute.
pub(crate) unsafe fn describe(
    call: Call<'_>,
    count: c_uint,
    attributes: *const c_uint,
    values: *const *mut c_void,
    address: Address,
) -> Status {
    call.forward_then(|| {
        let Some((served, block)) = block_around(address) else { return };
        for index in 0..count as usize {
            // SAFETY: as the caller promises.
            let (attribute, place) = unsafe { (*attributes.add(index), *values.add(index)) };
            let value = match attribute {
                RANGE_START_ADDR => block.address,
                RANGE_SIZE => block.bytes as u64,
                BUFFER_ID => block.id,
                MEMPOOL_HANDLE => served.pool as u64,
                _ => continue,
            };
            if !place.is_null() {
                // SAFETY: as the caller promises, and each of these attributes has 64 bits.
                unsafe { place.cast::<u64>().write_unaligned(value) };
            }
        }
    })
}
