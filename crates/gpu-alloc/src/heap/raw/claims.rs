//! The books of the graphs that other libraries capture: which blocks each one keeps from reuse.
//!
//! A *claim* is a counted hold on one block of the heap. Each graph that uses the block has one, and
//! so has the program until it frees it. The block goes back to the heap with the last.
//!
//! What is allocated in a capture is cut from *chunks*: blocks that the graph has claimed. Each
//! capturing stream has chunks of its own, because only the order of one stream says that a
//! temporary's last use comes before the next one's first in every replay.

use std::collections::BTreeSet;
use std::thread::{self, ThreadId};

use gpu_core::internal::Underway;
use gpu_core::sys::{Address, RawStream};
use gpu_core::{Error, Result};

use crate::placement::{Arena, Extent, FastMap, NodeId, Tier};

/// Chunks grow with their graph up to this size, so that a small graph holds little.
const CHUNK: u64 = 2 << 20;

/// A stream's handle, with the calling thread where the handle alone does not name it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct StreamKey(RawStream, Option<ThreadId>);

impl StreamKey {
    pub(super) fn of(stream: RawStream) -> Self {
        Self(stream, (stream == RawStream::PER_THREAD).then(|| thread::current().id()))
    }
}

#[derive(Default)]
pub(super) struct Claims {
    counts: FastMap<Address, usize>,
    /// The blocks that the program has yet to free, and that lie in a claimed one or are claimed.
    live: FastMap<Address, Live>,
    graphs: FastMap<u64, Graph>,
    /// The streams of the captures under way.
    streams: FastMap<StreamKey, Capturing>,
    /// The last number that was given to a graph or a stream.
    serial: u64,
}

struct Live {
    claimed: Address,
    /// The number of the stream that may reuse it, and its place in that stream's arena.
    node: Option<(u64, NodeId)>,
}

#[derive(Default)]
struct Graph {
    claimed: BTreeSet<Address>,
    chunk_bytes: u64,
    underway: Option<Underway>,
}

struct Capturing {
    number: u64,
    graph: u64,
    arena: Arena,
    /// By the region of their extents.
    chunks: Vec<Address>,
}

impl Claims {
    pub(super) fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub(super) fn begin(&mut self, underway: Underway) -> u64 {
        self.serial += 1;
        self.graphs.insert(self.serial, Graph { underway: Some(underway), ..Graph::default() });
        self.serial
    }

    /// Says whether the capture of `graph` is still under way. The stream starts with no free memory.
    pub(super) fn add_stream(&mut self, graph: u64, stream: StreamKey) -> bool {
        let is_open = self.graphs.get(&graph).is_some_and(|graph| graph.underway.is_some());
        if is_open {
            self.serial += 1;
            let (number, arena) = (self.serial, Arena::default());
            self.streams.insert(stream, Capturing { number, graph, arena, chunks: Vec::new() });
        }
        is_open
    }

    /// Ends the capture of `graph`, and gives its mark on the device if it was under way.
    pub(super) fn end(&mut self, graph: u64) -> Option<Underway> {
        self.streams.retain(|_, stream| stream.graph != graph);
        self.graphs.get_mut(&graph)?.underway.take()
    }

    /// Forgets `graph`, and gives the blocks that nothing claims any longer.
    pub(super) fn release(&mut self, graph: u64) -> Vec<Address> {
        let claimed = self.graphs.remove(&graph).unwrap_or_default().claimed;
        claimed.into_iter().filter(|&block| self.unclaim(block)).collect()
    }

    pub(super) fn holds_any(&self, graph: u64) -> bool {
        self.graphs.get(&graph).is_some_and(|graph| !graph.claimed.is_empty())
    }

    pub(super) fn graph_of(&self, stream: StreamKey) -> Option<u64> {
        self.streams.get(&stream).map(|stream| stream.graph)
    }

    /// Takes `len` bytes of the free memory of a capturing stream.
    pub(super) fn take(&mut self, stream: StreamKey, len: u64) -> Option<Address> {
        let Capturing { number, arena, chunks, .. } = self.streams.get_mut(&stream)?;
        let (node, address) = arena.take_front(arena.find(len, Tier::Large)?, len);
        let claimed = chunks[arena.extent(node).region as usize];
        self.live.insert(address, Live { claimed, node: Some((*number, node)) });
        *self.counts.entry(claimed).or_default() += 1;
        Some(address)
    }

    /// The size of the chunk to get when `stream` lacks `len` bytes, if it has been added to a capture.
    pub(super) fn chunk_for(&self, stream: StreamKey, len: u64) -> Option<u64> {
        Some(self.graphs.get(&self.graph_of(stream)?)?.chunk_bytes.min(CHUNK).max(len))
    }

    /// Gives a stream a new chunk, unless its capture has ended meanwhile.
    pub(super) fn add_chunk(&mut self, stream: StreamKey, start: Address, len: u64) -> Option<()> {
        let stream = self.streams.get_mut(&stream)?;
        let graph = self.graphs.get_mut(&stream.graph)?;
        stream
            .arena
            .insert(Extent { region: stream.chunks.len() as u32, ..Extent::new(start, len) });
        stream.chunks.push(start);
        graph.chunk_bytes += len;
        graph.claimed.insert(start);
        self.counts.insert(start, 1);
        Some(())
    }

    /// Whether `address` is a live block of these books. One that the program has freed, and that the
    /// heap still takes for live because of a claim, is an error.
    pub(super) fn knows(&self, address: Address) -> Result<bool> {
        match self.live.contains_key(&address) {
            false if self.counts.contains_key(&address) => Err(Error::WrongAllocator { address }),
            known => Ok(known),
        }
    }

    /// Enters an ordinary live block of the heap, with the program's claim.
    pub(super) fn enter(&mut self, address: Address) {
        self.live.insert(address, Live { claimed: address, node: None });
        self.counts.insert(address, 1);
    }

    /// Has `graph` claim the memory of a live block.
    pub(super) fn keep(&mut self, graph: u64, address: Address) {
        if let (Some(graph), Some(live)) = (self.graphs.get_mut(&graph), self.live.get(&address))
            && graph.claimed.insert(live.claimed)
        {
            *self.counts.entry(live.claimed).or_default() += 1;
        }
    }

    /// Keeps a live block from being reused within its capture, since a second stream uses it.
    pub(super) fn share(&mut self, address: Address) {
        self.live.entry(address).and_modify(|live| live.node = None);
    }

    /// Frees a live block on `stream`, and gives the heap's block if that was its last claim.
    pub(super) fn free(&mut self, address: Address, stream: StreamKey) -> Option<Address> {
        let Live { claimed, node } = self.live.remove(&address)?;
        if let (Some((number, node)), Some(stream)) = (node, self.streams.get_mut(&stream))
            && stream.number == number
        {
            stream.arena.free(node);
        }
        self.unclaim(claimed).then_some(claimed)
    }

    fn unclaim(&mut self, block: Address) -> bool {
        let Some(count) = self.counts.get_mut(&block) else { return false };
        *count -= 1;
        *count == 0 && self.counts.remove(&block).is_some()
    }
}
