//! Who holds each block of a pool, and what its next holder must wait for.
//!
//! Each time that blocks come to the pool, its *version* goes up, and the ends of the work on them are filed
//! under that version. Nothing waits then. There are two kinds of next use:
//!
//! - A launch or a replay may touch any block in the pool. Its stream waits for the versions since its last.
//! - A lease waits for the versions of its own blocks, and for the streams that have launched since.
//!
//! So work on a lease holds up no launch while the lease is out, and never a lease of other blocks unless a
//! launch comes between.
#![forbid(unsafe_code)]

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpu_core::Stream;
use gpu_core::internal::ignore_poison;
use rangemap::RangeMap;

use crate::error::scaled;
use crate::holder::{Holder, Identity, Needs, Then, locked};
use crate::marks::{Marks, Users};
use crate::{Error, Result};

/// Up to this many versions, none is looked at to see whether its work has run.
const FEW_VERSIONS: usize = 16;

/// Blocks with consecutive numbers. It is never empty.
pub(crate) type Run = Range<usize>;

/// The memory under a pool, which is freed in the order of the pool's own stream.
pub(crate) type Backing = Box<dyn Any + Send + Sync>;

pub(crate) struct Ledger {
    identity: Identity,
    block_bytes: usize,
    state: Mutex<State>,
    /// Taken by the drop.
    backing: Option<Backing>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// Since this version.
    InPool(u64),
    Taken,
}

#[derive(Default)]
struct State {
    /// A block that is not committed has none.
    places: RangeMap<usize, Place>,
    version: u64,
    /// By version, the work that may not have run yet.
    arrivals: BTreeMap<u64, Marks>,
    /// How many of those the last sweep left.
    swept: usize,
    /// The streams of launches and replays.
    users: Users,
}

impl Ledger {
    pub(crate) fn new(identity: Identity, block_bytes: usize, backing: Backing) -> Arc<Self> {
        Arc::new(Self { identity, block_bytes, state: Mutex::default(), backing: Some(backing) })
    }

    /// Puts `runs` in the pool, behind the work at `ends`. They must have memory, and no other holder.
    pub(crate) fn put(&self, runs: &[Run], ends: Marks) {
        let Ok(mut state) = locked(&self.state) else { return };
        state.version += 1;
        let version = state.version;
        for run in runs {
            state.places.insert(run.clone(), Place::InPool(version));
            self.identity.announce_held(scaled(run, self.block_bytes));
        }
        if !ends.is_empty() {
            state.arrivals.insert(version, ends);
        }
        if state.arrivals.len() > 2 * state.swept + FEW_VERSIONS {
            state.arrivals.retain(|_, ends| !matches!(ends.are_complete(), Ok(true)));
            state.swept = state.arrivals.len();
        }
    }

    /// Hands `runs`, which do not overlap, to `holder`, with the ends of the work on them. A failure takes none.
    pub(crate) fn take(&self, runs: &[Run], holder: &Identity) -> Result<Marks> {
        let mut state = locked(&self.state)?;
        let mut versions = Vec::new();
        for run in runs {
            if let Some(gap) = state.places.gaps(run).next() {
                return Err(Error::BlockNotCommitted { block: gap.start as u32 });
            }
            for (part, &place) in state.places.overlapping(run) {
                let Place::InPool(version) = place else {
                    return Err(Error::BlockTaken { block: part.start.max(run.start) as u32 });
                };
                versions.push(version);
            }
        }
        for run in runs {
            state.places.insert(run.clone(), Place::Taken);
            holder.announce_held(scaled(run, self.block_bytes));
        }
        versions.sort_unstable();
        versions.dedup();
        let Some(&oldest) = versions.first() else { return Ok(Marks::default()) };
        let mut ends = Marks::default();
        versions.iter().filter_map(|it| state.arrivals.get(it)).for_each(|each| ends.add(each));
        ends.prune();
        ends.add(&state.users.ends_since(oldest));
        Ok(ends)
    }

    /// Notes that `runs`, which were taken and whose work has run, are no longer committed.
    pub(crate) fn forget(&self, runs: &[Run]) -> Result<()> {
        let mut state = locked(&self.state)?;
        for run in runs {
            state.places.remove(run.clone());
            self.identity.announce_released(scaled(run, self.block_bytes));
        }
        Ok(())
    }

    /// The parts of `run` that are not committed.
    pub(crate) fn gaps(&self, run: &Run) -> Result<Vec<Run>> {
        Ok(locked(&self.state)?.places.gaps(run).collect())
    }

    /// The parts of `range` that are committed, in the pool or not.
    pub(crate) fn committed(&self, range: &Range<usize>) -> Result<Vec<Run>> {
        let (state, mut runs) = (locked(&self.state)?, Vec::<Run>::new());
        for (part, _) in state.places.overlapping(range).filter(|_| !range.is_empty()) {
            let part = part.start.max(range.start)..part.end.min(range.end);
            match runs.last_mut() {
                Some(last) if last.end == part.start => last.end = part.end,
                _ => runs.push(part),
            }
        }
        Ok(runs)
    }

    pub(crate) fn contains(&self, block: usize) -> Result<bool> {
        Ok(matches!(locked(&self.state)?.places.get(&block), Some(Place::InPool(_))))
    }
}

impl Holder for Ledger {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn admit(&self, stream: &Stream, needs: &Needs, then: Then<'_>) -> gpu_core::Result<()> {
        let mut state = locked(&self.state)?;
        let (last, now) = (state.users.version(stream).unwrap_or(0), state.version);
        if last < now {
            // Blocks that have been taken again are no reason to wait, but which those are is not kept.
            let mut ends = Marks::default();
            state.arrivals.range(last + 1..).for_each(|(_, each)| ends.add(each));
            ends.make_wait(stream)?;
        }
        state.users.note(stream, now, needs.follows_all);
        then()
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        // Each lease kept this alive, and so has ended.
        let State { places, arrivals, users, .. } = ignore_poison(self.state.get_mut());
        let mut ends = users.ends();
        arrivals.values().for_each(|each| ends.add(each));
        places
            .iter()
            .for_each(|it| self.identity.announce_released(scaled(it.0, self.block_bytes)));
        self.identity.free_behind(ends, self.backing.take());
    }
}
