//! The state behind a heap's handles and blocks.

use std::sync::Weak;

use gpu_core::sys::MemoryKind;
use gpu_core::{Device, Limit, Result, internal};

use super::HeapStatistics;
use super::depot::{Depot, Locked};
use super::lane::Lanes;
use super::slabs::Turn;
use super::trim::Wait;
use crate::sync::Mutex;
use crate::{Issuer, Usage};

pub(crate) struct Shared {
    pub(super) lanes: Lanes,
    pub(super) issuer: Issuer,
    pub(super) device: Device,
    pub(super) kind: MemoryKind,
    /// The environment's limit, which holds for every request.
    pub(super) limit: Option<Limit>,
    pub(super) this: Weak<Self>,
    /// Apart from the fields above, which every warm call reads.
    pub(super) depot: crossbeam_utils::CachePadded<Mutex<Depot>>,
    /// With slabs: held through a miss, before the depot's lock. Misses then still grow one at a
    /// time, though the depot is unlocked for the upstream's call.
    pub(super) slab_turn: Option<Turn>,
}

impl Shared {
    pub(super) fn lock_depot(&self) -> Result<Locked<'_>> {
        Locked::new(&self.depot)
    }

    pub(super) fn usage(&self) -> Result<Usage> {
        let depot = self.lock_depot()?;
        let mut usage = Usage {
            held: depot.backing.held() as usize,
            pending: depot.pending_bytes() as usize,
            ..Usage::default()
        };
        for binding in &depot.bindings {
            let (live, blocks) = self.lanes.with(binding.lane(), |lane| (lane.live, lane.blocks));
            usage.live += live;
            usage.blocks += blocks;
        }
        Ok(usage)
    }

    pub(super) fn statistics(&self) -> Result<HeapStatistics> {
        let depot = self.lock_depot()?;
        let mut statistics = depot.backing.statistics();
        let lanes = depot
            .bindings
            .iter()
            .map(|binding| self.lanes.with(binding.lane(), |lane| lane.metadata_bytes()));
        statistics.metadata += depot.spare.metadata_bytes() + lanes.sum::<usize>();
        Ok(HeapStatistics {
            misses: depot.misses,
            streams: depot.bindings.len(),
            peak_held: depot.peak_held as usize,
            ..statistics
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        internal::or_leak("a heap's memory", || self.trim(u64::MAX, Wait::ForAll));
    }
}
