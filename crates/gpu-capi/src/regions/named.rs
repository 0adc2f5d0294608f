//! The process's regions by name, and the one that each thread allocates from.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use gpu_alloc::{Error, Heap, Limit, RawHeap, RawHoldings, Region};

use crate::failure::Failure;
use crate::heaps::{ALIGNMENT, heap};

/// Like the heaps, regions are never dropped.
static NAMED: Mutex<Vec<&'static Named>> = Mutex::new(Vec::new());
static PARTS: Mutex<Vec<&'static Part>> = Mutex::new(Vec::new());
/// Spares a process that has no region a look at its thread's.
static ANY: AtomicBool = AtomicBool::new(false);

thread_local! {
    static CURRENT: Cell<Option<&'static Named>> = const { Cell::new(None) };
}

/// A region as callers know it, on all devices.
pub(crate) struct Named {
    name: String,
    /// It was last told to sleep, so it gets no part on another device either.
    pub(super) asleep: AtomicBool,
}

/// The memory of a [`Named`] on one device.
pub(crate) struct Part {
    of: &'static Named,
    pub(crate) device: c_int,
    pub(crate) region: Region,
    pub(crate) raw: RawHeap,
    /// The environment's.
    pub(super) limit: Option<Limit>,
}

fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>, Failure> {
    if gpu_sys::fork::is_child() {
        return Err(Error::Forked.into());
    }
    Ok(mutex.lock().unwrap_or_else(PoisonError::into_inner))
}

pub(super) fn find(name: &str) -> Result<&'static Named, Failure> {
    let found = lock(&NAMED)?.iter().copied().find(|named| named.name == name);
    found.ok_or_else(|| Failure::Argument(format!("there is no region {name:?}")))
}

/// Makes the calling thread allocate from the region `name`, which is made if it is new, or from none.
pub(super) fn set_current(name: Option<&str>) -> Result<(), Failure> {
    let mut all = lock(&NAMED)?;
    CURRENT.set(name.map(|name| {
        all.iter().copied().find(|named| named.name == name).unwrap_or_else(|| {
            let new = &*Box::leak(Box::new(Named { name: name.into(), asleep: false.into() }));
            all.push(new);
            ANY.store(true, Relaxed);
            new
        })
    }));
    Ok(())
}

/// The part on `device` of the region that the calling thread allocates from, if it has one.
#[inline(always)]
pub(crate) fn current(device: c_int) -> Result<Option<&'static Part>, Failure> {
    if !ANY.load(Relaxed) {
        return Ok(None);
    }
    CURRENT.get().map(|named| named.part_on(device)).transpose()
}

/// The parts of all regions on `device`.
pub(crate) fn parts_on(device: c_int) -> Result<Vec<&'static Part>, Failure> {
    Ok(lock(&PARTS)?.iter().copied().filter(|part| part.device == device).collect())
}

impl Named {
    pub(super) fn parts(&self) -> Result<Vec<&'static Part>, Failure> {
        Ok(lock(&PARTS)?.iter().copied().filter(|part| std::ptr::eq(part.of, self)).collect())
    }

    /// Counts it as asleep if it is on any device, as its statistics do.
    pub(super) fn follow_parts(&self) {
        if let Some(parts) = self.parts().ok().filter(|parts| !parts.is_empty()) {
            self.asleep.store(parts.iter().any(|part| part.region.is_asleep()), Relaxed);
        }
    }

    #[inline(never)]
    fn part_on(&'static self, device: c_int) -> Result<&'static Part, Failure> {
        let mut parts = lock(&PARTS)?;
        let is_it = |part: &&Part| std::ptr::eq(part.of, self) && part.device == device;
        if let Some(part) = parts.iter().copied().find(is_it) {
            return Ok(part);
        } else if self.asleep.load(Relaxed) {
            return Err(Error::Asleep { region: self.name.as_str().into() }.into());
        }
        // The device's own heap comes first, since making it opens the device to its peers.
        let builder = Heap::builder(heap(device)?.heap.device()).alignment(ALIGNMENT);
        let (region, limit) = (Region::on(builder, &self.name)?, Limit::from_environment()?);
        // SAFETY: allocations hold a permit, trims go through the region, and the caller of
        // `gpurt_region_sleep` vouches for the work.
        let raw = unsafe { region.raw_heap() };
        let part = &*Box::leak(Box::new(Part { of: self, device, region, raw, limit }));
        parts.push(part);
        Ok(part)
    }
}

impl Part {
    /// What it has of the device now.
    pub(crate) fn holdings(&self) -> Result<RawHoldings, Failure> {
        if !self.region.is_asleep() {
            return Ok(self.raw.holdings()?);
        }
        let mut left = RawHoldings::default();
        left.large = self.region.usage()?.held;
        Ok(left)
    }
}

impl PartialEq for Part {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}
