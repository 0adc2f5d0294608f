//! One device's heap and its regions as a whole: one limit, one sum, and a block in any of them.

use std::ffi::c_int;

use gpu_alloc::{Error, MemoryKind, OutOfMemory, RawHeap, RawHoldings};

use super::named::{Part, parts_on};
use crate::failure::Failure;
use crate::heaps::{LIMIT_STEP, heap};
use crate::tensors::{blame_fraction, fraction_limit, note_regions};

fn total(holdings: RawHoldings) -> usize {
    holdings.small + holdings.large
}

/// Tells the device's heap and the tensors' statistics what its regions hold now.
pub(crate) fn report_holdings(device: c_int) -> Result<(), Failure> {
    // One at a time, so that an older sum never replaces a newer one.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let (parts, mut sum) = (parts_on(device)?, RawHoldings::default());
    let _turn = TURN.lock();
    for part in parts {
        let held = part.holdings()?;
        (sum.small, sum.large) = (sum.small + held.small, sum.large + held.large);
    }
    heap(device)?.raw.set_held_beside(total(sum));
    note_regions(device, sum);
    Ok(())
}

/// Makes `call` on the device's heap, and if that does not know the block, on each of its regions.
#[inline(always)]
pub(crate) fn on_owner(
    device: c_int,
    call: impl Fn(&RawHeap) -> Result<(), Error>,
) -> Result<(), Failure> {
    match call(&heap(device)?.raw) {
        Err(unknown @ Error::WrongAllocator { .. }) => in_regions(device, &call, unknown),
        result => Ok(result?),
    }
}

#[inline(never)]
fn in_regions(
    device: c_int,
    call: &dyn Fn(&RawHeap) -> Result<(), Error>,
    unknown: Error,
) -> Result<(), Failure> {
    for part in parts_on(device)? {
        match call(&part.raw) {
            Err(Error::WrongAllocator { .. }) => {}
            result => return Ok(result.map(|()| part.region.tidy_after_free())?),
        }
    }
    Err(unknown.into())
}

/// Returns the wholly free pages of the device's heap and regions to the driver.
pub(crate) fn trim(device: c_int) -> Result<(), Failure> {
    let (own, parts) = (heap(device)?.raw.release_all(), parts_on(device)?);
    let trimmed = parts.iter().map(|part| part.region.release_all()).fold(own, Result::and);
    report_holdings(device)?;
    Ok(trimmed?)
}

impl Part {
    /// Runs `allocate`, which takes a block from this part's heap and notes it, while the part is awake.
    #[inline(never)]
    pub(crate) fn allocating<T>(
        &self,
        allocate: impl FnOnce() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (_permit, before) = (self.region.admit_raw()?, self.raw.holdings()?);
        self.raw.set_held_beside(self.held_by_others()?);
        let allocated = allocate();
        if self.raw.holdings()? != before {
            report_holdings(self.device)?;
        }
        allocated
    }

    /// Fails if waking would take the device's heap and regions past a limit.
    pub(super) fn check_limit(&self) -> Result<(), Failure> {
        let limits = self.limit.into_iter().chain(fraction_limit(self.device));
        let Some(limit) = limits.min_by_key(|limit| limit.bytes) else { return Ok(()) };
        let need = total(self.raw.holdings()?);
        if (self.held_by_others()? + need).saturating_sub(limit.bytes) < LIMIT_STEP {
            return Ok(());
        }
        let device = self.region.device().ordinal();
        let (mut error, usage) =
            (OutOfMemory::new(device, MemoryKind::Device, need), heap(self.device)?.heap.usage()?);
        (error.live, error.limit) =
            (self.held_by_others()?.saturating_sub(usage.cached()), Some(limit));
        error.cached = usage.cached();
        Err(blame_fraction(error.into()))
    }

    fn held_by_others(&self) -> Result<usize, Failure> {
        let others = parts_on(self.device)?.into_iter().filter(|&other| other != self);
        let held = others.map(|other| other.holdings().map(total)).sum::<Result<usize, _>>()?;
        Ok(held + total(heap(self.device)?.raw.holdings()?))
    }
}
