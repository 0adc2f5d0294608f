//! Growing by whole allocations of another allocator.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_core::{Error, Limit, Result, Stream};
use slab::Slab;

use super::HeapStatistics;
use super::backing::{Full, headroom};
use crate::placement::{Arena, Extent};
use crate::{Allocator, Block, Rejected, Request};

/// Slabs come in multiples of this where there is room.
const STEP: u64 = 2 << 20;
/// A slab for small requests is an eighth of what is held, up to this.
const LARGEST_SHARED: u64 = 256 << 20;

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

    /// Gets a slab of at least `len` bytes, usable in `stream`'s order.
    pub(super) fn grow(
        &mut self,
        len: u64,
        limit: Option<Limit>,
        stream: &Stream,
    ) -> Result<Result<Extent, Full>> {
        let room = headroom(self.held, limit, STEP);
        if len > room {
            return Ok(Err(Full(limit)));
        }
        let generous =
            len.max((self.held / 8).min(LARGEST_SHARED)).next_multiple_of(STEP).min(room);
        let start = Instant::now();
        let allocate = |len: u64| self.upstream.allocate(&Request::new(len as usize)?, stream);
        let result = match allocate(generous) {
            Err(Error::OutOfMemory(_) | Error::SizeOverflow { .. }) if generous > len => {
                allocate(len)
            }
            result => result,
        };
        self.time += start.elapsed();
        match result {
            Ok(block) => {
                let (start, len) = (block.address(), block.bytes() as u64);
                self.held += len;
                Ok(Ok(Extent { start, len, region: self.slabs.insert(block) as u32 }))
            }
            Err(Error::OutOfMemory(error)) => Ok(Err(Full(error.limit))),
            Err(error) => Err(error),
        }
    }

    pub(super) fn release(&mut self, spare: &mut Arena, bytes: u64) -> Result<()> {
        let is_whole =
            |extent: &Extent| self.slabs[extent.region as usize].bytes() as u64 == extent.len;
        let mut whole: Vec<_> =
            spare.free_nodes(0).filter(|(extent, _)| is_whole(extent)).collect();
        whole.sort_unstable_by_key(|(extent, _)| extent.len);
        let goal = self.held.saturating_sub(bytes);
        while let Some((extent, node)) = whole.pop().filter(|_| self.held > goal) {
            let stream = match &self.stream {
                Some(stream) => stream,
                None => self.stream.insert(self.upstream.device().stream()?),
            };
            spare.detach_front(node, extent.len);
            let slab = self.slabs.remove(extent.region as usize);
            // SAFETY: all of the slab is spare, so all work on it has run.
            let freed = unsafe { self.upstream.deallocate(slab, stream) };
            if let Err(Rejected { block, error }) = freed {
                spare.insert(Extent { region: self.slabs.insert(block) as u32, ..extent });
                return Err(error);
            }
            self.held -= extent.len;
        }
        Ok(())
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
