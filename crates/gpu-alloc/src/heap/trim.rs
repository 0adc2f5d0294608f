//! Giving memory back.

use gpu_core::Result;

use super::backing::Backing;
use super::batch::Behind;
use super::shared::Shared;
use super::slabs::Slabs;
use super::sweep::Sweep;
use crate::placement::Arena;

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
        let upstream = match &mut depot.backing {
            Backing::Pages(pages) => return pages.release(&mut depot.spare, bytes),
            Backing::Slabs(slabs) => slabs.upstream(),
        };
        drop(guard);
        // The upstream may drop a borrowed stream, and with its owner a buffer of this heap.
        let mut gone = 0;
        while gone < bytes
            && let Some(free) = self.with_slabs(Slabs::release)?.flatten()
        {
            let outcome = free();
            gone += self.with_slabs(|slabs, spare| slabs.released(spare, outcome))?.unwrap_or(0);
        }
        // A heap that is going leaves its upstream's caches to their other users.
        if wait == Wait::ForAll { Ok(()) } else { upstream.release(bytes as usize) }
    }

    fn with_slabs<T>(
        &self,
        work: impl FnOnce(&mut Slabs, &mut Arena) -> Result<T>,
    ) -> Result<Option<T>> {
        let depot = &mut *self.lock_depot()?;
        let Backing::Slabs(slabs) = &mut depot.backing else { return Ok(None) };
        work(slabs, &mut depot.spare).map(Some)
    }
}
