//! Growing by whole allocations of another allocator.

use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use gpu_core::{Error, Limit, Result, Stream};
use slab::Slab;

use super::HeapStatistics;
use super::backing::{Full, headroom};
use crate::placement::{Arena, Extent};
use crate::sync::{Mutex, MutexGuard};
use crate::{Allocator, Block, Rejected, Request};

/// Slabs come in multiples of this where there is room.
const STEP: u64 = 2 << 20;
/// A slab for small requests is an eighth of what is held, up to this.
const LARGEST_SHARED: u64 = 256 << 20;

/// The right to grow. Its holder calls the upstream, which may run a program's callback.
#[derive(Default)]
pub(super) struct Turn {
    lock: Mutex<()>,
    holder: Mutex<Option<ThreadId>>,
}

pub(super) struct Held<'a> {
    turn: &'a Turn,
    _lock: MutexGuard<'a, ()>,
}

impl Turn {
    pub(super) fn take(&self) -> Result<Held<'_>> {
        let this = Some(thread::current().id());
        if *self.holder.lock()? == this {
            return Err(Error::WouldDeadlock {
                what: "a heap's upstream is allocating from that heap",
            });
        }
        let held = Held { turn: self, _lock: self.lock.lock()? };
        *self.holder.lock()? = this;
        Ok(held)
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.turn.holder.lock().into_iter().for_each(|mut holder| *holder = None);
    }
}

pub(super) struct Slabs {
    upstream: Arc<dyn Allocator>,
    /// A slab's key is the region of its extents.
    slabs: Slab<Block>,
    held: u64,
    time: Duration,
    /// An idle stream to free slabs on, made at the first release.
    stream: Option<Stream>,
}

impl Slabs {
    pub(super) fn new(upstream: Arc<dyn Allocator>) -> Self {
        Self { upstream, slabs: Slab::new(), held: 0, time: Duration::ZERO, stream: None }
    }

    pub(super) fn held(&self) -> u64 {
        self.held
    }

    /// The call that gets a slab of at least `len` bytes, usable in `stream`'s order. Make it with
    /// the depot unlocked: the upstream may wait for a free, or run a callback that frees.
    pub(super) fn order(
        &self,
        len: u64,
        limit: Option<Limit>,
    ) -> impl FnOnce(&Stream) -> Result<Result<Block, Full>> + use<> {
        let (upstream, room) = (self.upstream(), headroom(self.held, limit, STEP));
        let share = (self.held / 8).min(LARGEST_SHARED);
        move |stream| {
            if len > room {
                return Ok(Err(Full(limit)));
            }
            let generous = len.max(share).next_multiple_of(STEP).min(room);
            let allocate = |len: u64| upstream.allocate(&Request::new(len as usize)?, stream);
            let result = match allocate(generous) {
                Err(Error::OutOfMemory(_) | Error::SizeOverflow { .. }) if generous > len => {
                    allocate(len)
                }
                result => result,
            };
            match result {
                Err(Error::OutOfMemory(error)) => Ok(Err(Full(error.limit))),
                result => result.map(Ok),
            }
        }
    }

    /// Takes over a slab that took `time` to get.
    pub(super) fn add(&mut self, block: Block, time: Duration) -> Extent {
        let (start, len) = (block.address(), block.bytes() as u64);
        (self.held, self.time) = (self.held + len, self.time + time);
        Extent { start, len, region: self.slabs.insert(block) as u32 }
    }

    /// Takes out the largest slab that lies wholly in `spare`, and gives the call that returns it to
    /// the upstream. Make that with the depot unlocked, and tell [`released`](Self::released).
    pub(super) fn release(
        &mut self,
        spare: &mut Arena,
    ) -> Result<Option<impl FnOnce() -> Result<u64, Rejected> + use<>>> {
        let is_whole =
            |extent: &Extent| self.slabs[extent.region as usize].bytes() as u64 == extent.len;
        let whole = spare.free_nodes(0).filter(|(extent, _)| is_whole(extent));
        let Some((extent, node)) = whole.max_by_key(|(extent, _)| extent.len) else {
            return Ok(None);
        };
        let stream = match &self.stream {
            Some(stream) => stream.clone(),
            None => self.stream.insert(self.upstream.device().stream()?).clone(),
        };
        spare.detach_front(node, extent.len);
        let (slab, upstream) = (self.slabs.remove(extent.region as usize), self.upstream());
        // SAFETY: all of the slab was spare, so all work on it has run.
        Ok(Some(move || unsafe { upstream.deallocate(slab, &stream) }.map(|()| extent.len)))
    }

    /// Counts a slab as gone and gives its size, or takes it back.
    pub(super) fn released(
        &mut self,
        spare: &mut Arena,
        outcome: Result<u64, Rejected>,
    ) -> Result<u64> {
        outcome.inspect(|len| self.held -= len).map_err(|Rejected { block, error }| {
            let (start, len) = (block.address(), block.bytes() as u64);
            spare.insert(Extent { start, len, region: self.slabs.insert(block) as u32 });
            error
        })
    }

    pub(super) fn upstream(&self) -> Arc<dyn Allocator> {
        self.upstream.clone()
    }

    pub(super) fn statistics(&self) -> HeapStatistics {
        let metadata = self.slabs.capacity() * size_of::<Block>();
        HeapStatistics {
            mapping_time: self.time,
            address_space: self.held as usize,
            metadata,
            ..HeapStatistics::default()
        }
    }
}

impl Drop for Slabs {
    fn drop(&mut self) {
        if !self.slabs.is_empty() {
            // Queued work may still use them, and dropping the upstream could free them.
            std::mem::forget(self.upstream.clone());
        }
    }
}
