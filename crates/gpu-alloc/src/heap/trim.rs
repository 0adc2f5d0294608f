//! Giving memory back.

use gpu_core::Result;

use super::backing::Backing;
use super::batch::Behind;
use super::shared::Shared;
use super::sweep::Sweep;

/// Which streams a trim blocks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    ForAll,
    /// All but those that may be waiting for another process; their memory stays.
    UnlessBlocked,
}

impl Shared {
    pub(super) fn trim(&self, bytes: u64, wait: Wait) -> Result<()> {
        let _span = tracing::debug_span!("trim", bytes).entered();
        let mut depot = self.lock_depot()?;
        depot.sweep(&self.lanes, Sweep::All);
        depot.mark(&self.lanes, true)?;
        let marks = depot.pending.iter().flat_map(|batch| &batch.mark);
        let marks: Vec<_> = marks
            .filter(|mark| wait == Wait::ForAll || mark.behind != Behind::BlockingStream)
            .cloned()
            .collect();

        // The work being waited for may depend on another thread getting memory first.
        drop(depot);
        marks.iter().try_for_each(|mark| mark.event.synchronize())?;

        let mut guard = self.lock_depot()?;
        let depot = &mut *guard;
        depot.collect()?;
        depot.mark(&self.lanes, false)?;
        depot.peak_need = 0;
        depot.backing.release(&mut depot.spare, bytes)?;
        let Backing::Slabs(slabs) = &depot.backing else { return Ok(()) };
        let upstream = slabs.upstream();
        drop(guard);
        // A heap that is going leaves its upstream's caches to their other users.
        if wait == Wait::ForAll { Ok(()) } else { upstream.release(bytes as usize) }
    }
}
