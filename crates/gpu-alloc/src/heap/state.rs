//! The parts of a heap, behind their locks.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak};

use crossbeam_utils::CachePadded;
use gpu_core::sys::MemoryKind;
use gpu_core::{Device, Result};

use super::backing::{Backing, UpstreamLock};
use super::depot::Depot;
use super::lane::Lanes;
use super::ledger::Ledger;
use super::settings::Settings;
use super::slack::Slack;
use super::statistics::HeapStatistics;
use crate::region::Gate;
use crate::snapshot::{Segment, Snapshot};
use crate::sync::{Mutex, MutexGuard};
use crate::{Issuer, Usage};

/// To spare a stream a wait, the heap does not grow into this share of the device's memory.
const LEFT_TO_OTHERS: u64 = 16;

/// What a heap's handles and blocks refer to.
pub(crate) struct HeapState {
    pub(super) lanes: Lanes,
    pub(super) issuer: Issuer,
    pub(super) device: Device,
    pub(super) kind: MemoryKind,
    pub(super) settings: Settings,
    pub(super) this: Weak<Self>,
    /// Apart from the fields above, which every warm call reads.
    central: CachePadded<Mutex<Central>>,
    /// With slabs: held through a miss, and taken before the central lock.
    pub(super) upstream_lock: Option<UpstreamLock>,
    /// The bytes that other allocators hold under the same limits.
    pub(super) held_beside: AtomicUsize,
    /// Set if it is a region's heap.
    pub(super) gate: OnceLock<Arc<Gate>>,
}

/// What the lanes share.
pub(super) struct Central {
    pub(super) depot: Depot,
    pub(super) backing: Backing,
    pub(super) ledger: Ledger,
    pub(super) slack: Slack,
    pub(super) peak_held: u64,
}

/// The central lock, which its holder can let go of for a slow call.
pub(super) struct Locked<'a> {
    mutex: &'a Mutex<Central>,
    /// None only inside [`unlocked`](Self::unlocked), and after that has failed in a forked child.
    guard: Option<MutexGuard<'a, Central>>,
}

impl Locked<'_> {
    /// Runs `slow` with the heap unlocked. After an error, `self` may only be dropped.
    pub(super) fn unlocked<T>(&mut self, slow: impl FnOnce() -> T) -> Result<T> {
        self.unlock();
        let result = slow();
        self.guard = Some(self.mutex.lock()?);
        Ok(result)
    }

    /// Dropping a stream's last handle calls the driver, which other threads should not wait for. So the
    /// streams that the depot has let go of are dropped after the unlock.
    fn unlock(&mut self) {
        let unbound = self.guard.take().map(|mut guard| guard.depot.take_unbound());
        drop(unbound);
    }
}

impl Deref for Locked<'_> {
    type Target = Central;

    fn deref(&self) -> &Central {
        self.guard.as_deref().unwrap_or_else(|| unreachable!("the heap is locked"))
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Central {
        self.guard.as_deref_mut().unwrap_or_else(|| unreachable!("the heap is locked"))
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.unlock();
    }
}

impl HeapState {
    pub(super) fn new(
        device: &Device,
        kind: MemoryKind,
        mut backing: Backing,
        settings: Settings,
    ) -> Arc<Self> {
        let upstream_lock = backing.slabs().map(|_| UpstreamLock::default());
        let (depot, slack) = (Depot::new(device), Slack::new(settings.slack_percent));
        let central = Central { depot, backing, ledger: Ledger::default(), slack, peak_held: 0 };
        Arc::new_cyclic(|this| Self {
            lanes: Lanes::new(settings.sizing),
            issuer: Issuer::default(),
            device: device.clone(),
            kind,
            settings,
            this: this.clone(),
            central: Mutex::new(central).into(),
            upstream_lock,
            held_beside: AtomicUsize::new(0),
            gate: OnceLock::new(),
        })
    }

    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        Ok(Locked { mutex: &self.central, guard: Some(self.central.lock()?) })
    }

    /// The free bytes of the device, if that is where the memory is and the figure can be trusted. An
    /// integrated GPU counts the host's page cache as taken.
    pub(crate) fn free_on_device(&self) -> Result<Option<u64>> {
        let applies = self.kind == MemoryKind::Device && !self.device.properties().integrated;
        applies.then(|| Ok(self.device.memory_info()?.free as u64)).transpose()
    }

    /// Whether growing by `bytes` from `held` would leave the memory's other users too little. Where
    /// that is the host's memory, nothing says how much is free, and half of it is left.
    pub(super) fn would_crowd(&self, held: u64, bytes: u64) -> Result<bool> {
        let properties = self.device.properties();
        let total = match self.kind {
            MemoryKind::Pinned if properties.host_memory > 0 => properties.host_memory,
            _ => properties.total_memory,
        } as u64;
        Ok(match self.free_on_device()? {
            Some(free) => free < bytes.saturating_add(total / LEFT_TO_OTHERS),
            None => held.saturating_add(bytes) > total / 2,
        })
    }

    pub(super) fn usage_of(&self, central: &Central) -> Usage {
        let mut usage = Usage {
            held: central.backing.held() as usize,
            pending: central.depot.pending_bytes() as usize,
            ..Usage::default()
        };
        for index in central.depot.lanes() {
            let (live, blocks) = self.lanes.with(index, |lane| (lane.live, lane.blocks));
            usage.live += live;
            usage.blocks += blocks;
        }
        usage
    }

    pub(crate) fn statistics(&self) -> Result<HeapStatistics> {
        let central = self.lock()?;
        let Central { depot, backing, .. } = &*central;
        let mut statistics = backing.statistics();
        let lanes = depot.lanes().map(|index| self.lanes.with(index, |lane| lane.metadata_bytes()));
        statistics.metadata += depot.finished.metadata_bytes() + lanes.sum::<usize>();
        Ok(HeapStatistics {
            misses: depot.misses,
            waits: depot.waits,
            streams: depot.lane_count(),
            peak_held: central.peak_held as usize,
            ..statistics
        })
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        let depot = &self.lock()?.depot;
        let mut segments: Vec<_> = Segment::of_arena(&depot.finished, 0).collect();
        segments.extend(depot.pending_extents().map(Segment::pending));
        for stream in depot.streams() {
            let handle = stream.raw_internal().0;
            self.lanes.with(stream.index(), |lane| {
                segments.extend(Segment::of_arena(&lane.arena, handle))
            });
        }
        Ok(Snapshot::new(self.device.ordinal(), segments))
    }
}
