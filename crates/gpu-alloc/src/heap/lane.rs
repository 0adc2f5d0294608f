//! The memory of one stream.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use gpu_core::sys::Address;
use slab::Slab;

use super::raw_blocks::RawBlocks;
use super::shared::Shared;
use super::windows::WindowUse;
use crate::Request;
use crate::placement::{Arena, Extent, NodeId};
use crate::sync::Spin;

/// Names a block within its lane: a node, or with the top bit set a key of `Lane::stitched`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Ticket(pub(super) u32);

const STITCHED: u32 = 1 << 31;

impl Ticket {
    /// 1 if it is stitched and otherwise 0, and a small number that no other of that kind has.
    #[inline(always)]
    pub(super) fn place(self) -> (usize, usize) {
        ((self.0 / STITCHED) as usize, (self.0 % STITCHED) as usize)
    }
}

/// Memory taken from a lane for a request.
#[derive(Clone, Copy)]
pub(super) struct Placed {
    pub(super) ticket: Ticket,
    pub(super) start: Address,
}

#[derive(Clone, Copy, Default)]
struct Last {
    /// 0 once anything else has happened.
    node: NodeId,
    start: Address,
    len: u64,
    freed: bool,
}

/// All free memory here may be used by the lane's stream at once, and by no other.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Lane {
    pub(super) arena: Arena,
    /// The block allocated last. If it is freed before anything else happens, it stays taken in the
    /// arena for the moment: a request of the same size would be put just there, and so a temporary
    /// in a loop needs no merge and no split.
    last: Last,
    /// The blocks that are seen through a window.
    stitched: Slab<(Vec<NodeId>, WindowUse)>,
    pub(super) live: usize,
    pub(super) blocks: usize,
    /// Counts allocations, so that the depot can tell whether the lane is in use.
    pub(super) allocations: u64,
    /// Sends the next allocation to the depot, because free memory has moved or appeared elsewhere.
    /// Only a hint, so it needs no ordering.
    pub(super) look_again: Arc<AtomicBool>,
    /// The `look_again` of the lane that has the turn, to be set by the next free here.
    pub(super) watcher: Option<Arc<AtomicBool>>,
    /// Keeps the heap alive for this lane's blocks once its last handle has gone.
    pub(super) orphan: Option<Arc<Shared>>,
    pub(super) raw: RawBlocks,
}

impl Lane {
    /// The warm path: a quick search, and the block is counted.
    #[inline(always)]
    pub(super) fn take(&mut self, request: &Request) -> Option<Placed> {
        if self.look_again.load(Relaxed) {
            return None;
        }
        let len = request.padded() as u64;
        if self.last.freed && self.last.len == len {
            self.last.freed = false;
        } else if !self.take_from_arena(len) {
            return None;
        }
        self.count_in(request.bytes());
        Some(Placed { ticket: Ticket(self.last.node), start: self.last.start })
    }

    #[inline(never)]
    fn take_from_arena(&mut self, len: u64) -> bool {
        self.settle();
        let Some((node, start)) = self.arena.take(len) else { return false };
        self.last = Last { node, start, len, freed: false };
        true
    }

    /// Forgets the last block, after which the arena is the whole truth.
    #[inline(always)]
    pub(super) fn settle(&mut self) {
        if std::mem::take(&mut self.last.freed) {
            self.arena.free(self.last.node);
        }
        self.last.node = 0;
    }

    /// The full search.
    pub(super) fn take_any(&mut self, len: u64) -> Option<Placed> {
        let (node, start) = self.arena.take_front(self.arena.find(len)?, len);
        Some(Placed { ticket: Ticket(node), start })
    }

    /// Makes one block of taken nodes that `window` shows side by side from `start`.
    pub(super) fn stitch(
        &mut self,
        nodes: Vec<NodeId>,
        window: WindowUse,
        start: Address,
    ) -> Placed {
        Placed { ticket: Ticket(self.stitched.insert((nodes, window)) as u32 | STITCHED), start }
    }

    #[inline(always)]
    pub(super) fn count_in(&mut self, bytes: usize) {
        self.live += bytes;
        self.blocks += 1;
        self.allocations += 1;
    }

    /// Frees a block here. The caller must unlock the lane before it drops what this returns.
    #[inline(always)]
    pub(super) fn free(&mut self, ticket: Ticket, bytes: usize) -> Option<Arc<Shared>> {
        if ticket.0 == self.last.node {
            self.last.freed = true;
        } else {
            self.settle();
            if ticket.0 & STITCHED == 0 {
                self.arena.free(ticket.0)
            } else {
                self.free_stitched(ticket)
            }
        }
        self.count_out(bytes)
    }

    /// Gives up a block's memory, for another lane. As for `free`, unlock before dropping.
    pub(super) fn detach(
        &mut self,
        ticket: Ticket,
        bytes: usize,
    ) -> (Vec<Extent>, Option<Arc<Shared>>) {
        let nodes = if ticket.0 & STITCHED == 0 { vec![ticket.0] } else { self.unstitch(ticket) };
        (nodes.into_iter().map(|node| self.arena.detach(node)).collect(), self.count_out(bytes))
    }

    pub(super) fn insert(&mut self, extents: impl IntoIterator<Item = Extent>) {
        extents.into_iter().for_each(|extent| self.arena.insert(extent));
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        let stitched = self.stitched.capacity() * size_of::<(Vec<NodeId>, WindowUse)>();
        self.arena.metadata_bytes() + stitched + self.raw.metadata_bytes()
    }

    #[inline(never)]
    fn free_stitched(&mut self, ticket: Ticket) {
        self.unstitch(ticket).into_iter().for_each(|node| self.arena.free(node));
    }

    #[cold]
    fn tell_watcher(&mut self) {
        self.watcher.take().inspect(|watcher| watcher.store(true, Relaxed));
    }

    fn unstitch(&mut self, ticket: Ticket) -> Vec<NodeId> {
        self.stitched.remove((ticket.0 & !STITCHED) as usize).0
    }

    #[inline(always)]
    fn count_out(&mut self, bytes: usize) -> Option<Arc<Shared>> {
        self.live -= bytes;
        self.blocks -= 1;
        if self.watcher.is_some() {
            self.tell_watcher();
        }
        if self.orphan.is_some() && self.blocks == 0 { self.orphan.take() } else { None }
    }
}

/// A lane, if the depot has bound one to the stream with this index.
type Slot = CachePadded<Spin<Option<Box<Lane>>>>;

/// The lanes by stream index. Slots never move or go away, so finding one takes no lock.
#[derive(Default)]
pub(super) struct Lanes {
    first: [Slot; Self::FIRST],
    /// Each is as long as all before it together.
    buckets: [OnceLock<Box<[Slot]>>; 32],
}

impl Lanes {
    const FIRST: usize = if cfg!(loom) { 4 } else { 32 };

    #[inline(always)]
    pub(super) fn slot(&self, index: usize) -> &Slot {
        self.first.get(index).unwrap_or_else(|| self.later_slot(index))
    }

    #[inline(never)]
    fn later_slot(&self, index: usize) -> &Slot {
        let len = 1 << index.ilog2();
        let bucket = &self.buckets[index.ilog2() as usize % 32];
        &bucket.get_or_init(|| (0..len).map(|_| Slot::default()).collect())[index - len]
    }

    /// Runs `work` on a settled lane. Only the depot may name one that is not bound yet.
    #[inline(always)]
    pub(super) fn with<T>(&self, index: usize, work: impl FnOnce(&mut Lane) -> T) -> T {
        let mut slot = self.slot(index).lock();
        let lane = slot.get_or_insert_with(unbound);
        lane.settle();
        work(lane)
    }
}

#[cold]
#[inline(never)]
fn unbound() -> Box<Lane> {
    Box::default()
}
