//! A cache of whole blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpu_core::internal::{self, Effort, NoReclaim, PassiveStream, Reclaim, or_leak};
use gpu_core::sys::{Address, MemoryKind};
use gpu_core::{Device, Error, Result, Stream};
use slab::Slab;

use crate::allocator::{check_stream, out_of_memory, reclaiming};
use crate::memory::stands_for_memory;
use crate::sync::Mutex;
use crate::{Allocator, Block, Issuer, Kind, Memory, OnDevice, Rejected, Request, Usage};

/// Keeps freed blocks whole, and reuses the smallest that fits if it is under twice the request.
///
/// A block last used on another stream is reused behind a fence. When its upstream runs out of
/// memory it releases what it keeps and tries again. It releases the largest blocks first, whether
/// for [`trim_by`](Memory::trim_by) or to stay under its cap.
#[derive(Clone)]
pub struct Buffered<K: Kind = OnDevice> {
    memory: Memory<K>,
}

stands_for_memory!(Buffered<K>);

impl<K: Kind> Buffered<K> {
    /// A cache over `upstream` that keeps every freed block.
    pub fn new(upstream: &Memory<K>) -> Self {
        Self::with_cap(upstream, usize::MAX)
    }

    /// A cache over `upstream` that keeps at most `cap` bytes of freed blocks.
    pub fn with_cap(upstream: &Memory<K>, cap: usize) -> Self {
        let cache = Cache {
            upstream: upstream.allocator(),
            cap,
            issuer: Issuer::default(),
            shelves: Mutex::default(),
        };
        let cache = Arc::new(cache);
        upstream.list_cache(Arc::<Cache>::downgrade(&cache));
        Self { memory: Memory::of(cache).fed_by(upstream) }
    }
}

struct Cache {
    upstream: Arc<dyn Allocator>,
    cap: usize,
    issuer: Issuer,
    shelves: Mutex<Shelves>,
}

/// Size, the last stream's index, and address.
type Key = (usize, usize, Address);

#[derive(Default)]
struct Shelves {
    kept: BTreeMap<Key, (Block, PassiveStream)>,
    kept_bytes: usize,
    /// The upstream's block behind each of ours; a block's token is its key.
    lent: Slab<Block>,
    live: usize,
}

impl Shelves {
    fn keep(&mut self, block: Block, stream: PassiveStream) {
        self.kept_bytes += block.bytes();
        self.kept.insert((block.bytes(), stream.index(), block.address()), (block, stream));
    }

    fn remove(&mut self, key: Key) -> Option<(Block, PassiveStream)> {
        self.kept.remove(&key).inspect(|(block, _)| self.kept_bytes -= block.bytes())
    }

    /// The smallest block that serves; among those of that size, `stream`'s own if it has one.
    fn best(&self, request: &Request, stream: &Stream) -> Option<Key> {
        let serves = |&(&(_, _, address), (_, last)): &(&Key, &(Block, PassiveStream))| {
            request.place(address) == address && (*last == *stream || !last.upgrade().may_block())
        };
        let sizes = (request.bytes(), 0, 0)..((request.bytes() * 2).max(1), 0, 0);
        let (&smallest, _) = self.kept.range(sizes).find(serves)?;
        let own = (smallest.0, stream.index(), 0)..=(smallest.0, stream.index(), Address::MAX);
        Some(self.kept.range(own).find(serves).map_or(smallest, |(&key, _)| key))
    }
}

impl Cache {
    fn lend(&self, shelves: &mut Shelves, block: Block, request: &Request) -> Block {
        shelves.live += request.bytes();
        self.issuer.issue(block.address(), request.bytes(), shelves.lent.insert(block) as u64)
    }

    fn reuse(&self, request: &Request, stream: &Stream) -> Result<Option<Block>> {
        let mut shelves = self.shelves.lock()?;
        let Some(key) = shelves.best(request, stream) else { return Ok(None) };
        let last = &shelves.kept[&key].1;
        if last != stream {
            let last = last.upgrade();
            // An event on a capturing stream would pull this stream into the graph.
            if last.is_capturing()? {
                return Ok(None);
            }
            stream.wait_for(&last)?;
        }
        let Some((block, last)) = shelves.remove(key) else { return Ok(None) };
        let block = self.lend(&mut shelves, block, request);
        // Dropping a stream's last handle calls the driver, and other threads should not wait for that.
        drop(shelves);
        drop(last);
        Ok(Some(block))
    }

    /// Returns the largest blocks upstream until `enough(returned, kept)` bytes. Says how many went.
    fn shed(&self, enough: impl Fn(usize, usize) -> bool) -> Result<usize> {
        let mut returned = 0;
        loop {
            let mut shelves = self.shelves.lock()?;
            let largest = shelves.kept.keys().next_back().copied();
            let wanted = largest.filter(|_| !enough(returned, shelves.kept_bytes));
            let Some(kept) = wanted.and_then(|key| shelves.remove(key)) else {
                return Ok(returned);
            };
            // The upstream may block, and other threads should not wait for that.
            drop(shelves);
            returned += self.return_upstream(kept)?;
        }
    }

    /// Says how large the block was. On failure it is kept again.
    fn return_upstream(&self, (block, stream): (Block, PassiveStream)) -> Result<usize> {
        let bytes = block.bytes();
        // SAFETY: this is the stream that the block was freed on.
        let freed = unsafe { self.upstream.deallocate(block, &stream.upgrade()) };
        if let Err(Rejected { block, error }) = freed {
            self.shelves.lock()?.keep(block, stream);
            return Err(error);
        }
        Ok(bytes)
    }

    /// Gets a new block, for which this cache gives up its own memory before any other does.
    fn fetch(&self, request: &Request, stream: &Stream) -> Result<Block> {
        let _own_first = NoReclaim::default();
        match self.upstream.allocate(request, stream) {
            Err(error) if error.is_out_of_memory() => self.shed(|_, _| false)?,
            result => return result,
        };
        self.upstream.allocate(request, stream)
    }
}

impl internal::Cache for Cache {
    fn unused(&self) -> Result<usize> {
        Ok(self.shelves.lock()?.kept_bytes)
    }

    fn give_back(&self, bytes: usize, effort: Effort) -> Result<usize> {
        if effort == Effort::Finished || self.device().may_be_blocked() {
            return Ok(0);
        }
        let kept = |(&key, (_, last)): (&Key, &(Block, PassiveStream))| (key, last.upgrade());
        let largest_first: Vec<_> = self.shelves.lock()?.kept.iter().rev().map(kept).collect();
        let mut returned = 0;
        for (key, last) in largest_first {
            if returned >= bytes {
                break;
            }
            // A stream that is capturing gives an error, and its blocks stay.
            if last.is_idle().is_ok_and(|idle| idle || effort == Effort::Waiting) {
                let kept = self.shelves.lock()?.remove(key);
                returned += kept.map_or(Ok(0), |kept| self.return_upstream(kept))?;
            }
        }
        Ok(returned)
    }
}

// SAFETY: each block is one of the upstream's, lent to one user at a time, and a new stream waits
// for the last one first.
unsafe impl Allocator for Cache {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn kind(&self) -> MemoryKind {
        self.upstream.kind()
    }

    fn allocate(&self, request: &Request, stream: &Stream) -> Result<Block> {
        check_stream(self.device(), self.kind(), stream)?;
        if let Some(block) = self.reuse(request, stream)? {
            return Ok(block);
        }
        let reclaim = Reclaim::new(self.device());
        match reclaiming(reclaim, self.kind(), request, || self.fetch(request, stream)) {
            Ok(block) => Ok(self.lend(&mut *self.shelves.lock()?, block, request)),
            Err(Error::OutOfMemory(error)) => {
                Err(out_of_memory(self.device(), self.kind(), request, self.usage()?, error.limit))
            }
            Err(error) => Err(error),
        }
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) -> Result<(), Rejected> {
        let over_cap = Rejected::unless(block, |block| {
            let key = self.issuer.token(block)? as usize;
            check_stream(self.device(), self.kind(), stream)?;
            let mut shelves = self.shelves.lock()?;
            shelves.live -= block.bytes();
            let whole = shelves.lent.remove(key);
            shelves.keep(whole, PassiveStream::new(stream));
            Ok(shelves.kept_bytes > self.cap)
        })?;
        if over_cap && let Err(error) = self.shed(|_, kept| kept <= self.cap) {
            tracing::warn!(%error, "a cache stays over its cap until the next free");
        }
        Ok(())
    }

    fn release(&self, bytes: usize) -> Result<()> {
        self.shed(|returned, _| returned >= bytes)?;
        self.upstream.release(bytes)
    }

    fn usage(&self) -> Result<Usage> {
        let upstream = self.upstream.usage()?;
        let shelves = self.shelves.lock()?;
        Ok(Usage { live: shelves.live, blocks: shelves.lent.len(), ..upstream })
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        or_leak("cached blocks", || self.shed(|_, _| false).map(drop));
    }
}
