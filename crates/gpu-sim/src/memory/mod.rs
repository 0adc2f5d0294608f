//! The address space, and how much of each device is taken.
//!
//! A *region* is an allocation or a mapping: a run of addresses with a run of *physical* positions
//! behind it. For host memory both are the host's own pointers. For a device both are numbers from
//! [`DEVICE_SPACE`] up that are never used twice, so a stale address is always known for one.

mod allocation;
mod contents;
mod exit;
#[cfg(unix)]
mod export;
mod host;
mod host_pages;
mod paging;
mod pool;
mod reservation;
mod sharing;
mod translate;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Index, IndexMut};

use gpu_sys::{Address, MemoryKind, Properties, RawPage, RawPool, Status};

use crate::range_map::Span;
use crate::site::Site;
use crate::state::{Outcome, require};
use contents::Contents;
pub(crate) use contents::UNWRITTEN;
use host::HostMemory;
pub(crate) use host_pages::SUPPORTED as HOST_PAGES_SUPPORTED;
use paging::{Grants, Page};
pub(crate) use translate::{Extent, Reach};

pub(crate) const GRANULARITY: u64 = 2 << 20;

/// Above every host pointer, so that the host faults on a device address, as it really does.
const DEVICE_SPACE: u64 = 1 << 56;

/// The most pinned and managed memory, which is committed only where it is touched.
pub(crate) const HOST_BYTES: u64 = 1 << 40;

enum Source {
    Device,
    Host(MemoryKind, HostMemory),
    /// The program's own memory, pinned.
    Registered,
    Pool(RawPool),
    Mapping(RawPage, Grants),
}

struct Region {
    bytes: u64,
    physical: u64,
    device: u32,
    source: Source,
    /// Set from the call that frees it. It stays a while: for work queued before that call, and
    /// so that a late use of host memory is not taken for a use of pageable memory.
    freed: Option<Site>,
}

impl Region {
    fn span(&self) -> Span {
        self.physical..self.physical + self.bytes
    }

    fn kind(&self) -> MemoryKind {
        match self.source {
            Source::Host(kind, _) => kind,
            _ if on_host(self.physical) => MemoryKind::Pinned,
            _ => MemoryKind::Device,
        }
    }
}

struct Budget {
    total: u64,
    used: u64,
}

impl Budget {
    fn free(&self, limit: u64) -> u64 {
        self.total.min(limit).saturating_sub(self.used)
    }

    fn take(&mut self, bytes: u64, limit: u64) -> Outcome<()> {
        require(bytes <= self.free(limit), Status::OUT_OF_MEMORY)?;
        self.used += bytes;
        Ok(())
    }
}

/// One for each GPU, found by the ordinal that any process has for it.
struct Budgets(Vec<Budget>);

impl Index<usize> for Budgets {
    type Output = Budget;

    fn index(&self, ordinal: usize) -> &Budget {
        &self.0[ordinal % self.0.len()]
    }
}

impl IndexMut<usize> for Budgets {
    fn index_mut(&mut self, ordinal: usize) -> &mut Budget {
        let gpus = self.0.len();
        &mut self.0[ordinal % gpus]
    }
}

pub(crate) struct Memory {
    regions: BTreeMap<Address, Region>,
    /// Freed host regions that are still kept, oldest first, with their sizes.
    quarantine: VecDeque<(Address, u64)>,
    next: u64,
    devices: Budgets,
    host: Budget,
    pub(crate) limit: u64,
    /// The free memory below which a device's pages cannot be granted.
    pub(crate) needed_to_grant: usize,
    pub(crate) contents: Contents,
    pub(crate) pools: pool::Pools,
    pages: BTreeMap<RawPage, Page>,
    /// How many handles and descriptors hold each exportable page, by its physical position.
    holders: BTreeMap<u64, usize>,
    #[cfg(unix)]
    exports: Vec<export::Export>,
    /// Each mapping, with a device that may only read it.
    read_only: BTreeSet<(Address, u32)>,
    reservations: reservation::Reservations,
    /// Each device, with another whose plain allocations it can reach.
    peers: BTreeSet<(u32, u32)>,
    /// Each device, with another's pool that it can reach.
    pool_peers: BTreeSet<(u32, RawPool)>,
}

impl Memory {
    pub(crate) fn new(devices: &[Properties]) -> Self {
        let budget = |total| Budget { total, used: 0 };
        Self {
            regions: BTreeMap::new(),
            quarantine: VecDeque::new(),
            next: DEVICE_SPACE,
            devices: Budgets(devices.iter().map(|gpu| budget(gpu.total_memory as u64)).collect()),
            host: budget(HOST_BYTES),
            limit: u64::MAX,
            needed_to_grant: 0,
            contents: Contents::default(),
            pools: pool::Pools::default(),
            pages: BTreeMap::new(),
            holders: BTreeMap::new(),
            #[cfg(unix)]
            exports: Vec::new(),
            read_only: BTreeSet::new(),
            reservations: reservation::Reservations::default(),
            peers: BTreeSet::new(),
            pool_peers: BTreeSet::new(),
        }
    }

    /// Free and total bytes.
    pub(crate) fn info(&self, device: u32) -> (usize, usize) {
        let budget = &self.devices[device as usize];
        (budget.free(self.limit) as usize, budget.total as usize)
    }

    /// The kind of the one live region that holds the whole range.
    pub(crate) fn kind_of(&self, address: Address, bytes: u64) -> Option<MemoryKind> {
        let (start, region) = self.region_at(address)?;
        (region.freed.is_none() && bytes <= start + region.bytes - address).then(|| region.kind())
    }

    fn region_at(&self, address: Address) -> Option<(Address, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.bytes).then_some((start, region))
    }

    /// Unused device addresses, with a gap after them. They are aligned to `alignment` and, where
    /// that is below the granularity, to no more: code must not count on luck.
    fn fresh(&mut self, bytes: u64, alignment: u64) -> Outcome<u64> {
        let start = self.next + alignment % GRANULARITY;
        let end = start.checked_add(bytes).filter(|&end| end < 1 << 63);
        self.next = (end.ok_or(Status::OUT_OF_MEMORY)? + 1).next_multiple_of(GRANULARITY);
        Ok(start)
    }

    /// Takes device memory and gives its physical position.
    fn take(&mut self, device: u32, bytes: u64, alignment: u64) -> Outcome<u64> {
        require(bytes <= self.devices[device as usize].free(self.limit), Status::OUT_OF_MEMORY)?;
        let physical = self.fresh(bytes, alignment)?;
        self.devices[device as usize].take(bytes, self.limit)?;
        Ok(physical)
    }
}

/// Whether a physical position is a host pointer.
pub(crate) fn on_host(physical: u64) -> bool {
    physical < DEVICE_SPACE
}
