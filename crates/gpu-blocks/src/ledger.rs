//! Who holds each block of a pool, and what its next holder must wait for.
//!
//! Each time that blocks come back to the pool, its *version* goes up, and the ends of the work on them are
//! filed under that version. Nothing waits then. There are two kinds of next use:
//!
//! - A launch or a replay may touch any block in the pool. Its stream waits for the versions since its last.
//! - A lease waits for the versions of its own blocks, and for the streams that have launched since.
//!
//! So work on a lease holds up no launch while the lease is out, and never a lease of other blocks unless a
//! launch comes between.
//!
//! The blocks and the versions have a lock each, and the two are never held together. A replay takes only the
//! second, so it is not held up while another thread goes through a long list of blocks. Blocks leave before
//! the launches are marked, and come back after their work is filed, so no launch falls between the two.
#![forbid(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpu_core::Stream;
use gpu_core::internal::ignore_poison;

use crate::Result;
use crate::holder::{Admitted, Holder, Identity, Needs, locked};
use crate::marks::{Marks, Users};
use crate::places::{FIRST, Places, Run};
use crate::ranges::{parts_within, scaled};

/// Up to this many versions, none is looked at to see whether its work has run.
const FEW_VERSIONS: usize = 16;

/// The memory under a pool, which is freed in the order of the pool's own stream.
pub(crate) type Backing = Box<dyn Any + Send + Sync>;

pub(crate) struct Ledger {
    identity: Identity,
    block_bytes: usize,
    places: Mutex<Places>,
    order: Mutex<Order>,
    /// Taken by the drop.
    backing: Option<Backing>,
}

struct Order {
    version: u64,
    /// By version, the work that may not have run yet.
    arrivals: BTreeMap<u64, Marks>,
    /// How many of those the last sweep left.
    swept: usize,
    /// The streams of launches and replays.
    users: Users,
}

impl Ledger {
    /// With no blocks yet. All that come will follow the work that the identity's stream holds now.
    pub(crate) fn new(identity: Identity, block_bytes: usize, backing: Backing) -> Arc<Self> {
        let arrivals = BTreeMap::from([(FIRST, Marks::at_end(&identity.stream))]);
        let order =
            Mutex::new(Order { version: FIRST, arrivals, swept: 0, users: Users::default() });
        Arc::new(Self {
            identity,
            block_bytes,
            places: Mutex::default(),
            order,
            backing: Some(backing),
        })
    }

    /// Adds the blocks of `range` that were not committed. They must have memory, and no work but their own.
    pub(crate) fn commit(&self, range: Range<usize>) -> Result<()> {
        if !range.is_empty() {
            let committed = &mut locked(&self.places)?.committed;
            self.announce(&self.identity, &Vec::from_iter(committed.gaps(&range)));
            committed.insert(range);
        }
        Ok(())
    }

    /// Takes away the blocks of `range`, and blocks for the work on them. A failure takes none.
    pub(crate) fn release(&self, range: &Range<usize>) -> Result<()> {
        let mut places = locked(&self.places)?;
        let runs = parts_within(&places.committed, range);
        let versions = places.versions(&runs)?;
        for run in &runs {
            places.committed.remove(run.clone());
            self.identity.announce_released(scaled(run, self.block_bytes));
        }
        drop(places);
        if let Err(error) = self.ends_of(&versions)?.synchronize() {
            runs.into_iter().try_for_each(|run| self.commit(run))?;
            return Err(error.into());
        }
        Ok(())
    }

    /// Hands `runs`, which do not overlap, to `holder`, with the ends of the work on them. A failure takes none.
    pub(crate) fn take(&self, runs: &[Run], holder: &Identity) -> Result<Marks> {
        let mut places = locked(&self.places)?;
        let versions = places.versions(runs)?;
        places.take(runs);
        self.announce(holder, runs);
        drop(places);
        self.ends_of(&versions)
    }

    /// Puts `runs`, which were taken, back in the pool behind the work at `ends`.
    pub(crate) fn put(&self, runs: &[Run], ends: Marks) -> Result<()> {
        let version = locked(&self.order)?.file(ends);
        let mut places = locked(&self.places)?;
        places.put(runs, version);
        self.announce(&self.identity, runs);
        Ok(())
    }

    /// The committed blocks, in the pool or not.
    pub(crate) fn committed(&self) -> Result<Vec<Run>> {
        Ok(locked(&self.places)?.committed.iter().cloned().collect())
    }

    pub(crate) fn contains(&self, block: usize) -> Result<bool> {
        Ok(locked(&self.places)?.contains(block))
    }

    /// The ends of the work on blocks that have just left the pool, and had come at `versions`, in order.
    fn ends_of(&self, versions: &[u64]) -> Result<Marks> {
        let (order, mut ends) = (locked(&self.order)?, Marks::default());
        if let Some(&oldest) = versions.first() {
            versions.iter().filter_map(|it| order.arrivals.get(it)).for_each(|each| ends.add(each));
            ends.prune();
            ends.add(&order.users.ends_since(oldest));
        }
        Ok(ends)
    }

    fn announce(&self, holder: &Identity, runs: &[Run]) {
        runs.iter().for_each(|run| holder.announce_held(scaled(run, self.block_bytes)));
    }
}

impl Order {
    /// Begins a new version, for blocks whose work is at `ends`.
    fn file(&mut self, ends: Marks) -> u64 {
        self.version += 1;
        if !ends.is_empty() {
            self.arrivals.insert(self.version, ends);
        }
        if self.arrivals.len() > 2 * self.swept + FEW_VERSIONS {
            self.arrivals.retain(|_, ends| !matches!(ends.are_complete(), Ok(true)));
            self.swept = self.arrivals.len();
        }
        self.version
    }
}

impl Holder for Ledger {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn admit(&self, stream: &Stream, needs: &Needs) -> Admitted<'_> {
        let mut order = locked(&self.order)?;
        let (last, now) = (order.users.version(stream).unwrap_or(0), order.version);
        if last < now {
            let mut ends = Marks::default();
            order.arrivals.range(last + 1..).for_each(|(_, each)| ends.add(each));
            ends.make_wait(stream)?;
        }
        order.users.note(stream, now, needs.follows_all);
        Ok(Box::new(order))
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        // Each lease kept this alive, and so has ended.
        let Order { arrivals, users, .. } = ignore_poison(self.order.get_mut());
        let mut ends = users.ends();
        arrivals.values().for_each(|each| ends.add(each));
        for run in ignore_poison(self.places.get_mut()).committed.iter() {
            self.identity.announce_released(scaled(run, self.block_bytes));
        }
        self.identity.free_behind(ends, self.backing.take());
    }
}
