//! What a heap holds, for a framework that keeps statistics and draws snapshots of its own.

use gpu_core::Result;
use gpu_core::sys::{Address, RawStream};

use super::RawHeap;
use crate::placement::{Extent, FastMap, Tier};

/// The bytes that a heap has taken from the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawHoldings {
    /// On the pages that are meant for blocks of up to 2 MiB.
    pub small: usize,
    /// All the rest.
    pub large: usize,
}

/// A block, or a run of free addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawSpan {
    /// For a live block, the address that was given out.
    pub address: Address,
    /// Its length, after rounding.
    pub bytes: usize,
    /// The stream that holds it, or the null handle if none does.
    pub stream: RawStream,
    /// Whether it is in use.
    pub state: SpanState,
    /// It counts towards [`RawHoldings::small`].
    pub small: bool,
}

/// What a [`RawSpan`] is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SpanState {
    /// Allocated and not yet freed.
    Live,
    /// Freed, and waiting for the streams that were recorded on it.
    Awaited,
    /// Some stream could have it now.
    Free,
}

impl RawSpan {
    fn new(extent: Extent, stream: RawStream, state: SpanState) -> Self {
        let (address, bytes) = (extent.start, extent.len as usize);
        Self { address, bytes, stream, state, small: extent.tier == Tier::Small }
    }
}

impl RawHeap {
    /// What the heap holds. It takes constant time.
    pub fn holdings(&self) -> Result<RawHoldings> {
        let backing = &mut self.heap.lock()?.backing;
        let small = backing.pages().map_or(0, |pages| pages.held_small) as usize;
        Ok(RawHoldings { small, large: backing.held() as usize - small })
    }

    /// Says that other allocators hold `bytes`, which count against this heap's limits.
    #[doc(hidden)]
    pub fn set_held_beside(&self, bytes: usize) {
        self.heap.held_beside.store(bytes, std::sync::atomic::Ordering::Relaxed);
    }

    /// The freed blocks that still wait for recorded streams. It asks the driver about their events, which
    /// would spoil a capture under way.
    pub fn awaited(&self) -> Result<Vec<RawSpan>> {
        let depot = &mut self.heap.lock()?.depot;
        let mut lanes: Vec<_> = depot.shared_extents().map(|(lane, _)| lane).collect();
        lanes.dedup();
        lanes.into_iter().try_for_each(|lane| depot.poll_shared(lane))?;
        Ok(depot.shared_extents().map(|shared| self.awaited_span(shared)).collect())
    }

    /// All that the heap holds, in address order. It calls no driver function. A stitched block appears
    /// once, at the address that was given out, as a part of [`RawHoldings::large`].
    pub fn spans(&self) -> Result<Vec<RawSpan>> {
        let depot = &self.heap.lock()?.depot;
        let unheld = depot.finished.spans().flatten().map(|(extent, _)| extent);
        let mut spans: FastMap<_, _> = unheld
            .chain(depot.pending_extents())
            .map(|extent| (extent.start, RawSpan::new(extent, RawStream(0), SpanState::Free)))
            .collect();
        spans.extend(depot.shared_extents().map(|each| (each.1.start, self.awaited_span(each))));
        for index in depot.lanes() {
            self.heap.lanes.with(index, |lane| {
                let stream = lane.raw.stream.0;
                for (extent, free) in lane.arena.spans().flatten() {
                    let state = if free { SpanState::Free } else { SpanState::Live };
                    spans.insert(extent.start, RawSpan::new(extent, stream, state));
                }
                for (address, pieces) in lane.stitched_blocks() {
                    let pieces = pieces.iter().filter_map(|piece| spans.remove(&piece.start));
                    let (bytes, state) = (pieces.map(|piece| piece.bytes).sum(), SpanState::Live);
                    spans.insert(address, RawSpan { address, bytes, stream, state, small: false });
                }
            });
        }
        let mut spans: Vec<_> = spans.into_values().collect();
        spans.sort_unstable_by_key(|span| span.address);
        Ok(spans)
    }

    fn awaited_span(&self, (lane, extent): (usize, Extent)) -> RawSpan {
        let stream = self.heap.lanes.with(lane, |lane| lane.raw.stream.0);
        RawSpan::new(extent, stream, SpanState::Awaited)
    }
}
