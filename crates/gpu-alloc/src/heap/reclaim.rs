//! Giving up free memory that something else on the device needs.

use std::time::{Duration, Instant};

use gpu_core::Result;
use gpu_core::internal::{Cache, Effort, Permit};

use super::depot::Behind;
use super::state::{HeapState, Locked};
use crate::placement::Tier;

/// How long new marks are watched. One on an idle stream takes some microseconds to complete.
const GRACE: Duration = Duration::from_micros(500);

impl Cache for HeapState {
    fn unused(&self) -> Result<usize> {
        let Ok(_permit) = self.stay_awake() else { return Ok(0) };
        self.usage().map(|usage| usage.held.saturating_sub(usage.live))
    }

    fn give_back(&self, bytes: usize, effort: Effort) -> Result<usize> {
        let Ok(_permit) = self.stay_awake() else { return Ok(0) };
        let (on_slabs, bytes) = (self.upstream_lock.is_some(), bytes as u64);
        let blocked = effort != Effort::Finished && self.device.may_be_blocked();
        if on_slabs && (effort == Effort::Finished || blocked) {
            return Ok(0);
        }
        let mut central = self.lock()?;
        let mut released = self.release_without_waiting(&mut central, bytes)?;
        if effort == Effort::Waiting {
            let harmless =
                |behind| behind == Behind::Stream || behind == Behind::Device && !blocked;
            let marks = central.depot.marks().filter(|mark| harmless(mark.behind));
            for mark in Vec::from_iter(marks.cloned()) {
                if released >= bytes {
                    break;
                }
                central.unlocked(|| mark.event.synchronize())??;
                released += self.release_finished(&mut central, bytes - released)?;
            }
            if released < bytes && !blocked && central.depot.unmarkable().bytes > 0 {
                // A capture refuses this, and what has been released still counts.
                if self.synchronize_unmarkable(&mut central).is_err() {
                    return Ok(released as usize);
                }
                released += self.release_finished(&mut central, bytes - released)?;
            }
        }
        if released > 0 {
            central.slack.forget_peak();
        }
        Ok(released as usize)
    }
}

impl HeapState {
    /// Releases at least `bytes` of the free memory whose work has run, or all of it, and says how many.
    pub(super) fn release_without_waiting(
        &self,
        central: &mut Locked<'_>,
        bytes: u64,
    ) -> Result<u64> {
        let released = self.release_finished(central, bytes)?;
        if released >= bytes {
            return Ok(released);
        }
        central.depot.sweep_all(&self.lanes, None);
        let (mut marked, began) = (central.depot.mark(None)?, Instant::now());
        while !marked.is_empty() && began.elapsed() < GRACE {
            central.depot.poll(&mut marked)?;
        }
        Ok(released + self.release_finished(central, bytes - released)?)
    }

    /// Fails if it is a sleeping region's heap, which has nothing to give and may be frozen.
    fn stay_awake(&self) -> Result<Option<Permit>> {
        self.gate.get().map(|gate| gate.admit(false)).transpose()
    }

    fn release_finished(&self, central: &mut Locked<'_>, bytes: u64) -> Result<u64> {
        central.depot.poll_all()?;
        let pages = self.release_pages(central, &Tier::BOTH, bytes)?;
        let before = central.backing.held();
        self.release_slabs(central, bytes)?;
        Ok(pages + before.saturating_sub(central.backing.held()))
    }
}
