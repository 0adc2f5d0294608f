//! What a region asks of its heap.

use std::ops::Range;
use std::sync::Arc;

use gpu_core::Result;
use gpu_core::sys::Address;

use super::state::HeapState;
use super::trim::Wait;
use crate::placement::Arena;
use crate::region::Gate;

impl HeapState {
    /// Makes it a region's heap: it grows by large pages, and a reclaim leaves it alone while `gate` is
    /// closed.
    pub(crate) fn put_behind(&self, gate: Arc<Gate>) {
        self.gate.get_or_init(|| gate);
    }

    /// Returns every wholly free page to the driver, whichever streams that must wait for.
    pub(crate) fn release_all(&self) -> Result<()> {
        self.trim(u64::MAX, Wait::ForAll)
    }

    /// Blocks until every device in use is idle, since any may be copying this heap's memory.
    pub(crate) fn synchronize_devices(&self) -> Result<()> {
        self.synchronize_unmarkable(&mut self.lock()?)
    }

    /// The addresses that are in no live block, in order. Those of windows are not among them.
    pub(crate) fn free_ranges(&self) -> Result<Vec<Range<Address>>> {
        let depot = &self.lock()?.depot;
        let free_in = |arena: &Arena| {
            Vec::from_iter(arena.spans().flatten().filter_map(|(at, free)| free.then_some(at)))
        };
        let mut free = free_in(&depot.finished);
        free.extend(depot.pending_extents());
        for index in depot.lanes() {
            free.extend(self.lanes.with(index, |lane| free_in(&lane.arena)));
        }
        free.sort_unstable_by_key(|extent| extent.start);
        Ok(free.into_iter().map(|extent| extent.range()).collect())
    }
}
