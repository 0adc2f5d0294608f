//! Which elements of a growable buffer may be used, as the buffer and its graphs share it.
//!
//! Two things always hold outside a call. Each committed element has a page under it, and no queued work
//! uses one that is not committed. So a release first strikes its range off, which stops later replays, then
//! waits for the work that is queued, and only then unmaps.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use gpu_alloc::Kind;
use gpu_core::Stream;
use gpu_core::internal::{ignore_poison, lock};
use rangemap::RangeSet;

use crate::holder::{Admitted, Holder, Identity, Needs, locked};
use crate::marks::Users;
use crate::pages::Pages;
use crate::ranges::{parts_within, scaled};
use crate::{Error, Result};

pub(crate) struct Commitment<K: Kind> {
    identity: Identity,
    /// The bytes in an element.
    size: usize,
    state: Mutex<State>,
    /// Taken by the drop.
    pages: Option<Arc<Pages<K>>>,
}

#[derive(Default)]
struct State {
    /// In elements.
    committed: RangeSet<usize>,
    users: Users,
}

impl State {
    fn expect_committed(&self, range: &Range<usize>) -> Result<()> {
        let gap = if range.is_empty() { None } else { self.committed.gaps(range).next() };
        gap.map_or(Ok(()), |Range { start, end }| Err(Error::NotCommitted { start, end }))
    }
}

impl<K: Kind> Commitment<K> {
    pub(crate) fn new(identity: Identity, size: usize, pages: &Arc<Pages<K>>) -> Arc<Self> {
        Arc::new(Self { identity, size, state: Mutex::default(), pages: Some(pages.clone()) })
    }

    pub(crate) fn committed(&self) -> Result<Vec<Range<usize>>> {
        Ok(locked(&self.state)?.committed.iter().cloned().collect())
    }

    pub(crate) fn expect_committed(&self, range: &Range<usize>) -> Result<()> {
        locked(&self.state)?.expect_committed(range)
    }

    /// Whether any element that lies in these `bytes`, if only in part, is committed.
    pub(crate) fn touches(&self, bytes: Range<usize>) -> bool {
        let elements = bytes.start / self.size..bytes.end.div_ceil(self.size);
        lock(&self.state).committed.overlaps(&elements)
    }

    /// Lets the elements of `range`, which is not empty, be used.
    ///
    /// # Safety
    ///
    /// They must have pages, and keep them until they are [struck off](Self::strike_off).
    pub(crate) unsafe fn enter(&self, range: Range<usize>) {
        let committed = &mut lock(&self.state).committed;
        committed.gaps(&range).for_each(|new| self.identity.announce_held(scaled(&new, self.size)));
        committed.insert(range);
    }

    /// Ends the use of `range`, which is not empty, and blocks for queued work. A failure changes nothing.
    /// The caller must borrow the buffer exclusively.
    pub(crate) fn strike_off(&self, range: Range<usize>) -> Result<()> {
        let mut state = locked(&self.state)?;
        let parts = parts_within(&state.committed, &range);
        if parts.is_empty() {
            return Ok(());
        }
        self.identity.announce_released(scaled(&range, self.size));
        state.committed.remove(range);
        let ends = state.users.ends();
        drop(state);
        // SAFETY: they were committed, and no page has gone.
        let restore = |_: &_| parts.into_iter().for_each(|part| unsafe { self.enter(part) });
        Ok(ends.synchronize().inspect_err(restore)?)
    }

    /// Blocks for the work that has been queued, and forgets its streams.
    ///
    /// # Safety
    ///
    /// No use of the buffer may be declared or replayed meanwhile.
    pub(crate) unsafe fn finish_uses(&self) -> Result<()> {
        let ends = locked(&self.state)?.users.ends();
        ends.synchronize()?;
        lock(&self.state).users = Users::default();
        Ok(())
    }
}

impl<K: Kind> Holder for Commitment<K> {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn admit(&self, stream: &Stream, needs: &Needs) -> Admitted<'_> {
        let mut state = locked(&self.state)?;
        for bytes in needs.ranges.iter() {
            state.expect_committed(&(bytes.start / self.size..bytes.end.div_ceil(self.size)))?;
        }
        state.users.note(stream, 0, needs.follows_all);
        Ok(Box::new(state))
    }
}

impl<K: Kind> Drop for Commitment<K> {
    fn drop(&mut self) {
        let State { committed, users } = ignore_poison(self.state.get_mut());
        committed.iter().for_each(|part| self.identity.announce_released(scaled(part, self.size)));
        self.identity.free_behind(users.ends(), self.pages.take());
    }
}
