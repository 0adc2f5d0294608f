//! Large copies between pageable memory and the device, by way of `gpu-copy`'s staging.
//!
//! They return when CUDA's would. An asynchronous upload has read its source by then, and every other
//! copy has arrived. Whatever is not plainly such a copy, or fails here, is the driver's.

use std::ffi::c_uint;
use std::time::Instant;
use std::{ptr, slice};

use gpu_copy::{OnDevice, Stream, ViewMut};
use gpu_core::sys::{Address, Status};

use crate::devices;
use crate::pointers::{RANGE_SIZE, RANGE_START_ADDR};
use crate::real::{self, Call, Capturing, Passed, Relaxed};
use crate::report::{self, Direction};
use crate::served::Served;
use crate::settings::SETTINGS;

/// Below this, waking the threads costs what they save.
const LEAST_BYTES: usize = 1 << 20;

const MEMORY_TYPE: c_uint = 2;
const IS_MANAGED: c_uint = 8;
const DEVICE_ORDINAL: c_uint = 9;
const DEVICE_MEMORY: u64 = 2;

/// Which form of the function was called.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Synchronous,
    Asynchronous,
}

/// A copy that the program has asked for.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub(crate) to: Address,
    pub(crate) from: Address,
    pub(crate) bytes: usize,
    /// With none, the addresses tell.
    pub(crate) direction: Option<Direction>,
    pub(crate) form: Form,
}

/// # Safety
///
/// The request must be the program's own, so that both ranges are valid and free for this use.
#[inline]
pub(crate) unsafe fn copy(call: Call<'_>, request: Request, stream: Passed) -> Status {
    // SAFETY: as the caller promises.
    let is_done = request.bytes >= LEAST_BYTES && unsafe { serve(request, stream) }.is_some();
    // A copy that has failed part of the way can be made again.
    if is_done { Status::SUCCESS } else { call.forward() }
}

/// # Safety
///
/// As for [`copy`].
unsafe fn serve(request: Request, passed: Passed) -> Option<()> {
    let Request { to, from, bytes, form, .. } = request;
    if passed.capturing() != Ok(Capturing::No) || !SETTINGS.copies {
        return None;
    }
    let (direction, host, device) = match (is_pageable(from, bytes)?, is_pageable(to, bytes)?) {
        (true, false) => (Direction::ToDevice, from, to),
        (false, true) => (Direction::ToHost, to, from),
        _ => return None,
    };
    let served = devices::of_context(passed.context().ok()?)?;
    let properties = served.device.properties();
    // There the GPU reads pageable memory itself.
    let needs_no_staging = properties.integrated || properties.host_page_tables;
    if needs_no_staging
        || request.direction.is_some_and(|named| named != direction)
        || !is_on(&served, device, bytes)?
    {
        return None;
    }

    let _relaxed = Relaxed::begin();
    if form == Form::Synchronous || direction == Direction::ToHost {
        passed.synchronize().ok()?;
    }
    let (start, host) = (Instant::now(), ptr::with_exposed_provenance_mut::<u8>(host as usize));
    // SAFETY: the stream is live and of this context, and the borrowing ends with this call. The ranges
    // are as the caller promises, and the program orders other uses of them by this stream.
    let copied = unsafe {
        let stream = Stream::from_raw(&served.device, passed.raw(), ());
        ViewMut::<u8, OnDevice>::with_raw(device, bytes, &stream, |mut view| match direction {
            Direction::ToDevice => {
                gpu_copy::copy(slice::from_raw_parts(host, bytes), &mut view, &stream)
            }
            Direction::ToHost => {
                gpu_copy::copy(&view, slice::from_raw_parts_mut(host, bytes), &stream)
            }
        })
    };
    copied.ok()?.ok()?;
    // The driver leaves at most a small rest in flight, and programs get away with ignoring that.
    if form == Form::Synchronous {
        passed.synchronize().ok()?;
    }
    report::note_copy(direction, bytes, start.elapsed());
    Some(())
}

/// Asks the driver about an address. One that it does not know has zeros for answers.
fn ask<const N: usize>(attributes: [c_uint; N], address: Address) -> Option<[u64; N]> {
    let mut values = [0u64; N];
    let places = values.each_mut().map(|value| ptr::from_mut(value).cast());
    // SAFETY: each value has room for any attribute. A shorter one lands in its low bytes.
    unsafe {
        real::cuPointerGetAttributes(N as c_uint, attributes.as_ptr(), places.as_ptr(), address)
    }
    .ok()?;
    Some(values)
}

/// Whether the driver knows neither end of a range. One that cannot be memory gives nothing.
fn is_pageable(address: Address, bytes: usize) -> Option<bool> {
    let last =
        address.checked_add(bytes as u64 - 1).filter(|&last| address != 0 && last < 1 << 63)?;
    let is_unknown = |address| Some(ask([MEMORY_TYPE, RANGE_START_ADDR], address)? == [0, 0]);
    Some(is_unknown(address)? && is_unknown(last)?)
}

/// Whether a range lies within one allocation of plain memory on the device of `served`.
fn is_on(served: &Served, address: Address, bytes: usize) -> Option<bool> {
    let (ordinal, end) = (served.device.ordinal(), address + bytes as u64);
    if let Some((owner, block)) = devices::block_around(address) {
        return Some(
            owner.device.ordinal() == ordinal && end <= block.address + block.bytes as u64,
        );
    }
    let [kind, is_managed, owner, start, len] =
        ask([MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL, RANGE_START_ADDR, RANGE_SIZE], address)?;
    Some([kind, is_managed, owner] == [DEVICE_MEMORY, 0, ordinal.into()] && end <= start + len)
}
