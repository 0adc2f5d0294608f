//! Blocks that have been taken out of a pool.

use std::fmt;
use std::sync::{Arc, Mutex};

use gpu_alloc::{Access, Buffer, Kind, OnDevice, Pod, View, ViewMut};
use gpu_core::Stream;

use crate::holder::{Admitted, Holder, Identity, Needs, guard_of, locked};
use crate::ledger::Ledger;
use crate::marks::{Marks, Users};
use crate::places::Run;
use crate::ranges::scaled;
use crate::{Error, Result};

/// Some blocks of a [`BlockPool`](crate::BlockPool), which nothing else uses until they are given back.
///
/// A lease borrows nothing and can be sent to another thread. It follows the rules of one [`Buffer`]: its
/// [views](Self::view) work in copies, batches, launches, collectives and captures. Its blocks are counted by
/// their *position* in the list that they were taken with.
///
/// ```compile_fail,E0505
/// # fn f(lease: gpu_blocks::Lease<u8>) -> gpu_blocks::Result<()> {
/// let block = lease.view(0)?;
/// lease.give_back(); // a view cannot outlive its lease
/// block.len();
/// # Ok(()) }
/// ```
///
/// # As a kernel's argument
///
/// `&lease` and `&mut lease` give a kernel the address of the *pool*, so the same kernel and the same block
/// numbers serve. The caller of the `unsafe` launch promises that **it touches only the blocks of this lease**.
/// Such launches run beside those on the pool and on other leases, as a prefill may beside decoding.
pub struct Lease<T, K: Kind = OnDevice> {
    /// All the addresses of the pool. Only the lease's own blocks are ever shown.
    pub(crate) whole: Buffer<T, K>,
    tenure: Arc<Tenure>,
    blocks: Vec<u32>,
    block_len: usize,
}

/// What a lease shares with the graphs that use it.
struct Tenure {
    identity: Identity,
    /// In the order of their numbers.
    runs: Vec<Run>,
    state: Mutex<State>,
    ledger: Arc<Ledger>,
}

#[derive(Default)]
struct State {
    /// The ends of the work from before the lease.
    earlier: Marks,
    /// Each of them has waited for that.
    users: Users,
    given_back: bool,
}

impl<T: Pod, K: Kind> Lease<T, K> {
    /// `pool` is the buffer whose guard is `ledger`.
    pub(crate) fn new(
        pool: &Buffer<T, K>,
        ledger: &Arc<Ledger>,
        block_len: usize,
        blocks: &[u32],
    ) -> Result<Self> {
        let (runs, identity) = (runs(blocks, pool.len() / block_len)?, ledger.identity().sibling());
        let tenure = Tenure { identity, runs, state: Mutex::default(), ledger: ledger.clone() };
        let tenure = Arc::new(tenure);
        // SAFETY: the ledger keeps the memory. The alias is used only once the ledger has handed the blocks
        // over, and only for those. The tenure orders each use behind their earlier work, and files its end.
        let whole = unsafe { pool.guarded_alias(&tenure.identity.stream, guard_of(&tenure)) }?;
        let earlier = ledger.take(&tenure.runs, &tenure.identity)?;
        locked(&tenure.state)?.earlier = earlier;
        Ok(Self { whole, tenure, blocks: blocks.to_vec(), block_len })
    }

    /// The numbers of its blocks, by position.
    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    /// The elements in a block.
    pub fn block_len(&self) -> usize {
        self.block_len
    }

    /// Borrows the block at `position`.
    pub fn view(&self, position: usize) -> Result<View<'_, T, K>> {
        Ok(self.whole.view(self.elements(position)?)?)
    }

    /// Borrows the block at `position` exclusively.
    pub fn view_mut(&mut self, position: usize) -> Result<ViewMut<'_, T, K>> {
        let elements = self.elements(position)?;
        Ok(self.whole.view_mut(elements)?)
    }

    /// Borrows every block, by position.
    pub fn views(&self) -> Result<Vec<View<'_, T, K>>> {
        (0..self.blocks.len()).map(|position| self.view(position)).collect()
    }

    /// Borrows every block exclusively, by position, as `chunks_mut` does. One batch or one group of
    /// collectives can write them all.
    pub fn views_mut(&mut self) -> Result<Vec<ViewMut<'_, T, K>>> {
        let mut order =
            Vec::from_iter(self.blocks.iter().map(|&block| block as usize).zip(0usize..));
        order.sort_unstable();
        let (mut chunks, mut next) = (self.whole.chunks_mut(self.block_len)?, 0);
        let mut views = Vec::with_capacity(order.len());
        for (block, position) in order {
            views.extend(chunks.nth(block - next).map(|view| (position, view)));
            next = block + 1;
        }
        views.sort_unstable_by_key(|&(position, _)| position);
        Ok(views.into_iter().map(|(_, view)| view).collect())
    }

    /// What passing `&lease` to a kernel does, for a library's call. The access has the pool's address, and a
    /// length of 0.
    pub fn read_on(&self, stream: &Stream) -> Result<Access<'_>> {
        Ok(self.whole.read_base_on(stream)?)
    }

    /// As [`read_on`](Self::read_on), for `&mut lease`.
    pub fn write_on(&mut self, stream: &Stream) -> Result<Access<'_>> {
        Ok(self.whole.write_base_on(stream)?)
    }

    /// As [`Buffer::hand_off`]. It also marks where the work on the lease ends, so that the blocks' next users
    /// do not wait for what those streams are given from now on. The lease's own copies do that by themselves.
    pub fn hand_off(&mut self) -> Result<()> {
        self.mark_ends()?;
        Ok(self.whole.hand_off()?)
    }

    /// Whether all work on its blocks has run, so that giving them back would make nothing wait.
    pub fn is_idle(&self) -> Result<bool> {
        let state = locked(&self.tenure.state)?;
        Ok(state.earlier.are_complete()? && state.users.are_idle()?)
    }

    /// Puts the blocks back in their pool, as a drop does. It does not block, and cannot fail.
    ///
    /// The pool's next launch or replay may touch them, so **it waits for the work on the lease**. To keep a
    /// long copy from holding up a step, give its lease back once it [is idle](Self::is_idle). A graph that
    /// uses the lease gives [`Error::GivenBack`] from now on.
    pub fn give_back(self) {}

    /// The exclusive borrow shows that all declared work has been queued.
    pub(crate) fn mark_ends(&mut self) -> Result<()> {
        locked(&self.tenure.state)?.users.mark_ends();
        Ok(())
    }

    fn elements(&self, position: usize) -> Result<std::ops::Range<usize>> {
        let blocks = self.blocks.len();
        let block = self.blocks.get(position).ok_or(Error::NoSuchPosition { position, blocks })?;
        Ok(scaled(&(*block as usize..*block as usize + 1), self.block_len))
    }
}

/// The runs that `blocks` make, if each is a different one of `capacity`.
fn runs(blocks: &[u32], capacity: usize) -> Result<Vec<Run>> {
    let (mut sorted, mut runs) = (blocks.to_vec(), Vec::<Run>::new());
    sorted.sort_unstable();
    for block in sorted {
        let number = block as usize;
        match runs.last_mut() {
            _ if number >= capacity => return Err(Error::NoSuchBlock { block, blocks: capacity }),
            Some(last) if last.end > number => return Err(Error::BlockRepeated { block }),
            Some(last) if last.end == number => last.end += 1,
            _ => runs.push(number..number + 1),
        }
    }
    Ok(runs)
}

impl Holder for Tenure {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn admit(&self, stream: &Stream, needs: &Needs) -> Admitted<'_> {
        let mut state = locked(&self.state)?;
        if let Some(first) = self.runs.first().filter(|_| state.given_back) {
            return Err(Error::GivenBack { first_block: first.start as u32 }.into());
        } else if state.users.version(stream).is_none() {
            state.earlier.make_wait(stream)?;
        }
        state.users.note(stream, 0, needs.follows_all);
        Ok(Box::new(state))
    }

    fn admit_host(&self) -> gpu_core::Result<()> {
        let earlier = locked(&self.state)?.earlier.clone();
        earlier.synchronize()?;
        locked(&self.state)?.earlier = Marks::default();
        Ok(())
    }
}

impl<T, K: Kind> Drop for Lease<T, K> {
    fn drop(&mut self) {
        let Ok(mut state) = locked(&self.tenure.state) else { return };
        let State { earlier, users, .. } =
            std::mem::replace(&mut *state, State { given_back: true, ..State::default() });
        drop(state);
        let ends = if users.is_empty() { earlier } else { users.ends() };
        // It fails only in a forked child, which has returned above.
        _ = self.tenure.ledger.put(&self.tenure.runs, ends);
    }
}

impl<T: Pod, K: Kind> fmt::Debug for Lease<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({} blocks of {} in {:?})", self.blocks.len(), self.block_len, self.whole)
    }
}
