//! Giving memory back.

use gpu_core::Result;
use gpu_core::internal::{RelaxedMode, or_leak};

use super::depot::Behind;
use super::state::{Central, HeapState, Locked};
use crate::placement::Tier;

/// Which streams a trim blocks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    ForAll,
    /// All but those that may be waiting for another process; their memory stays.
    UnlessBlocked,
}

impl HeapState {
    pub(super) fn trim(&self, bytes: u64, wait: Wait) -> Result<()> {
        let _span = tracing::debug_span!("trim", bytes).entered();
        let mut central = self.lock()?;
        central.depot.sweep_all(&self.lanes, None);
        central.depot.mark(None)?;
        let wanted = |behind| wait == Wait::ForAll || behind != Behind::BlockingStream;
        let marks: Vec<_> =
            central.depot.marks().filter(|mark| wanted(mark.behind)).cloned().collect();
        if central.depot.unmarkable().bytes > 0 {
            self.synchronize_unmarkable(&mut central)?;
        }
        // The work being waited for may depend on another thread getting memory first.
        central.unlocked(|| marks.iter().try_for_each(|mark| mark.event.synchronize()))??;

        central.depot.poll_all()?;
        central.depot.unbind_unused(&self.lanes);
        central.depot.forget_peaks();
        central.slack.forget_peak();
        let released = self.release_pages(&mut central, &Tier::BOTH, bytes)?;
        let allocations = central.depot.allocations();
        if let Some(pages) = central.backing.pages() {
            pages.regrowth.note_trim(released, allocations);
        }
        self.release_slabs(&mut central, bytes)?;
        let upstream = central.backing.slabs().map(|slabs| slabs.upstream());
        drop(central);
        // A heap that is going leaves its upstream's caches to their other users.
        upstream
            .filter(|_| wait != Wait::ForAll)
            .map_or(Ok(()), |upstream| upstream.release(bytes as usize))
    }

    /// Finishes the memory of raw streams by blocking, unlocked, until every device in use is idle.
    pub(super) fn synchronize_unmarkable(&self, central: &mut Locked<'_>) -> Result<()> {
        let (round, others) = (central.depot.begin_round(), central.depot.other_devices()?);
        central.unlocked(|| {
            others.iter().chain([&self.device]).try_for_each(|device| device.synchronize())
        })??;
        central.depot.finish_round(round);
        Ok(())
    }

    /// Releases at least `bytes` of the finished pages of `tiers`, or all of them, and says how many.
    pub(super) fn release_pages(
        &self,
        central: &mut Locked<'_>,
        tiers: &[Tier],
        bytes: u64,
    ) -> Result<u64> {
        let Central { depot, backing, .. } = &mut **central;
        let order = backing
            .pages()
            .and_then(|pages| pages.order_release(&mut depot.finished, tiers, bytes));
        let Some(order) = order else { return Ok(0) };
        let released = central.unlocked(|| order.carry_out())?;
        let Central { depot, backing, .. } = &mut **central;
        backing.pages().map_or(Ok(0), |pages| pages.report_release(&mut depot.finished, released))
    }

    /// Returns at least `bytes` of wholly finished slabs to the upstream, or all of them.
    pub(super) fn release_slabs(&self, central: &mut Locked<'_>, bytes: u64) -> Result<()> {
        let Central { depot, backing, .. } = &mut **central;
        let Some(slabs) = backing.slabs() else { return Ok(()) };
        let Some(order) = slabs.order_release(&mut depot.finished, bytes)? else { return Ok(()) };
        // The upstream may drop a borrowed stream, and with its owner a buffer of this heap.
        let released = central.unlocked(|| order.carry_out())?;
        let Central { depot, backing, .. } = &mut **central;
        backing.slabs().map_or(Ok(()), |slabs| slabs.report_release(&mut depot.finished, released))
    }
}

impl Drop for HeapState {
    fn drop(&mut self) {
        let _relaxed = RelaxedMode::new(&self.device);
        or_leak("a heap's memory", || self.trim(u64::MAX, Wait::ForAll));
    }
}
