//! Serving a graph capture that another library has begun.
//!
//! A replay may come on any stream and at any time, so a graph's memory can be in no stream's order.
//! It is taken on a private stream, which the host then synchronizes, and it goes back behind an
//! event for every device in use. In between, [`claims`](super::claims) keeps the books.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use gpu_core::internal::{RelaxedMode, Underway, or_leak};
use gpu_core::sys::{Address, RawStream, Status};
use gpu_core::{Error, GraphError, Result, Stream};

use super::claims::{Claims, StreamKey};
use super::hints::Hints;
use super::{RawHeap, canonical};
use crate::Request;
use crate::heap::depot::Users;
use crate::heap::lane::AccountId;
use crate::sync::Mutex;

/// What a [`RawHeap`] shares with its captures.
#[derive(Default)]
pub(super) struct Captures {
    /// How many are under way.
    open: AtomicUsize,
    /// Whether `claims` may have a block.
    any_claim: AtomicBool,
    claims: Mutex<Claims>,
    private: OnceLock<Stream>,
}

impl Captures {
    #[inline(always)]
    pub(super) fn any_open(&self) -> bool {
        self.open.load(Acquire) != 0
    }

    fn with<T>(&self, work: impl FnOnce(&mut Claims) -> T) -> Result<T> {
        let mut claims = self.claims.lock()?;
        let result = work(&mut claims);
        self.any_claim.store(!claims.is_empty(), Release);
        Ok(result)
    }
}

/// The memory of a graph that another library captures. Made by [`RawHeap::begin_capture`].
///
/// Keep it as long as the graph may be launched. After the drop, its memory is reused once all work
/// that was queued by then has run. A block that was allocated in the capture and is still live stays
/// valid until it is freed.
#[must_use = "the graph's memory is given up when this is dropped"]
pub struct RawCapture {
    heap: Box<RawHeap>,
    graph: u64,
}

impl RawHeap {
    /// Serves a graph capture on `streams`, until [`RawCapture::end`]. Call it just before the capture
    /// begins, which lets the graph have the memory that streams have cached.
    ///
    /// | On a stream of the capture | What happens |
    /// |---|---|
    /// | [`allocate`](Self::allocate) | The memory belongs to the graph |
    /// | [`free`](Self::free) of such a block | Only that stream reuses it, and only in this capture |
    /// | [`free`](Self::free) of any other block | It is not reused while the result lives |
    ///
    /// Meanwhile no call of this `RawHeap` spoils the capture, on any thread and in any capture mode.
    ///
    /// ```
    /// # use gpu_alloc::{Device, Heap, RawHeap};
    /// # let device = Device::with_driver(gpu_sim::Sim::new(), 0)?;
    /// # let owner = device.stream()?;
    /// # let (driver, stream) = (device.driver()?, owner.raw());
    /// let heap = RawHeap::new(&Heap::new(&device)?);
    /// // SAFETY: the stream is live, and the graph is destroyed before its memory.
    /// unsafe {
    ///     let memory = heap.begin_capture(&[stream])?;
    ///     driver.capture_begin(0, stream)?;
    ///     let temporary = heap.allocate(4096, stream)?;
    ///     driver.fill(0, temporary, 0, 4096, stream)?;
    ///     heap.free(temporary, stream)?;
    ///     let graph = driver.capture_end(0, stream)?;
    ///     memory.end()?;
    ///
    ///     driver.graph_launch(0, graph, stream)?;
    ///     driver.graph_destroy(0, graph)?;
    ///     drop(memory);
    /// }
    /// # Ok::<(), gpu_alloc::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// Each of `streams` must be a live stream of the heap's device. No stream of the device may be
    /// capturing, other than those and the streams of this `RawHeap`'s other captures.
    pub unsafe fn begin_capture(&self, streams: &[RawStream]) -> Result<RawCapture> {
        let device = &self.heap.device;
        let _relaxed = RelaxedMode::new(device);
        let mut has_begun = false;
        for &stream in streams {
            // SAFETY: as the caller promises.
            has_begun |= unsafe { self.is_capturing(canonical(stream)) }?;
        }
        if !has_begun {
            // No event can be recorded for this memory once the capture has begun.
            let depot = &mut self.heap.lock()?.depot;
            depot.sweep_all(&self.heap.lanes, None);
            depot.mark(None)?;
        }
        let underway = Underway::on(device)?;
        let graph = self.captures.with(|claims| claims.begin(underway))?;
        self.captures.open.fetch_add(1, Release);
        let (heap, captures) = (self.heap.clone(), Arc::clone(&self.captures));
        let heap = Box::new(Self { heap, captures, hints: Hints::new(), ..*self });
        let capture = RawCapture { heap, graph };
        streams.iter().try_for_each(|&stream| capture.add_stream(stream))?;
        Ok(capture)
    }

    /// # Safety
    ///
    /// `stream` must be a live stream of the heap's device.
    unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        let device = &self.heap.device;
        // SAFETY: as the caller promises.
        match unsafe { device.driver()?.stream_is_capturing(device.ordinal(), stream) } {
            Err(error) if error.status == Status::STREAM_CAPTURE_IMPLICIT => Ok(true),
            answer => Ok(answer?),
        }
    }

    /// Allocates on any stream while some capture is under way.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of the heap's device.
    #[cold]
    pub(super) unsafe fn allocate_beside_capture(
        &self,
        bytes: usize,
        stream: RawStream,
        limit: Option<usize>,
    ) -> Result<Address> {
        let _relaxed = RelaxedMode::new(&self.heap.device);
        // SAFETY: as the caller promises.
        if !unsafe { self.is_capturing(stream) }? {
            // SAFETY: as above.
            return self.allocate_by_id(bytes, (stream, unsafe { self.id(stream) }?), limit);
        }
        let (key, len) =
            (StreamKey::of(stream), self.heap.settings.sizing.len(&Request::new(bytes)?));
        let not_added = GraphError::ForeignCapture { what: "an allocation before `add_stream`" };
        loop {
            if let Some(address) = self.captures.with(|claims| claims.take(key, len))? {
                return Ok(address);
            }
            let wanted =
                self.captures.with(|claims| claims.chunk_for(key, len))?.ok_or(not_added)?;
            let (start, len) = match self.allocate_idle(wanted, limit) {
                Err(error) if error.is_out_of_memory() && wanted > len => {
                    (self.allocate_idle(len, limit)?, len)
                }
                start => (start?, wanted),
            };
            if self.captures.with(|claims| claims.add_chunk(key, start, len))?.is_none() {
                self.free_behind_devices(start)?;
            }
        }
    }

    /// A block that no queued work uses.
    fn allocate_idle(&self, len: u64, limit: Option<usize>) -> Result<Address> {
        let private = match self.captures.private.get() {
            Some(stream) => stream,
            None => {
                self.heap.device.stream().map(|new| self.captures.private.get_or_init(|| new))?
            }
        };
        let raw = private.raw_internal();
        // SAFETY: the stream lives as long as `self`.
        let address = self.allocate_by_id(len as usize, (raw, unsafe { self.id(raw) }?), limit)?;
        // The stream has work only if the heap has made it wait for another's memory.
        if let Err(error) = private.synchronize() {
            or_leak("a graph's memory", || self.free_behind_devices(address));
            return Err(error);
        }
        Ok(address)
    }

    /// Frees the block if a graph has to do with it, and says whether one has.
    pub(super) fn free_for_graph(&self, address: Address, stream: RawStream) -> Result<bool> {
        if !self.captures.any_open() && !self.captures.any_claim.load(Acquire) {
            return Ok(false);
        }
        let key = StreamKey::of(stream);
        let (is_known, unclaimed) = self.captures.with(|claims| {
            if let Some(graph) = claims.graph_of(key) {
                self.claim(claims, graph, address)?;
            }
            let is_known = claims.knows(address)?;
            Ok::<_, Error>((is_known, claims.free(address, key)))
        })??;
        unclaimed.map_or(Ok(()), |block| self.free_behind_devices(block))?;
        Ok(is_known)
    }

    /// Notes that a second stream uses the block if a graph has to do with it, and says whether one has.
    pub(super) fn record_for_graph(&self, address: Address) -> Result<bool> {
        if !self.captures.any_claim.load(Acquire) {
            return Ok(false);
        }
        self.captures.with(|claims| {
            claims.share(address);
            claims.knows(address)
        })?
    }

    fn claim(&self, claims: &mut Claims, graph: u64, address: Address) -> Result<()> {
        if !claims.knows(address)? {
            let depot = &self.heap.lock()?.depot;
            // A shared block's free leaves the warm path, and so comes to these books.
            let share = |index| {
                self.heap
                    .lanes
                    .with(index, |lane| lane.raw.get_mut(address).map(|it| it.shared = true))
            };
            depot.lanes().find_map(share).ok_or(Error::WrongAllocator { address })?;
            claims.enter(address);
        }
        claims.keep(graph, address);
        Ok(())
    }

    /// Frees a block after all work now queued on any device. It calls no driver function, so the
    /// streams that were recorded on the block need not be live.
    fn free_behind_devices(&self, address: Address) -> Result<()> {
        let depot = &mut self.heap.lock()?.depot;
        let found = depot.lanes().find_map(|index| {
            self.heap.lanes.with(index, |lane| {
                let (block, bytes) = lane.raw.remove_if(address, |_| true)?;
                self.announce_free(address, bytes);
                lane.raw.users.remove(&address);
                Some((index, lane.detach(block, bytes, AccountId::NONE).0))
            })
        });
        let (lane, extents) = found.ok_or(Error::WrongAllocator { address })?;
        let users = Users { unknown: true, ..Default::default() };
        depot.add_shared(lane, extents, users, 0);
        Ok(())
    }
}

impl RawCapture {
    /// Adds a stream that joins the capture, before anything is allocated or freed on it there. Call it
    /// again if the stream has been destroyed and a new one with its handle has joined.
    pub fn add_stream(&self, stream: RawStream) -> Result<()> {
        let key = StreamKey::of(canonical(stream));
        let is_open = self.heap.captures.with(|claims| claims.add_stream(self.graph, key))?;
        is_open.then_some(()).ok_or(GraphError::Escaped.into())
    }

    /// Keeps a live block that the graph uses from being reused while `self` lives, even if it is freed
    /// after the capture. An address that is not a live block gives [`Error::WrongAllocator`].
    pub fn keep(&self, address: Address) -> Result<()> {
        self.heap.captures.with(|claims| self.heap.claim(claims, self.graph, address))?
    }

    /// Says that the capture has ended, whether it gave a graph or not. A second call does nothing.
    pub fn end(&self) -> Result<()> {
        let captures = &self.heap.captures;
        if let Some(_underway) = captures.with(|claims| claims.end(self.graph))? {
            captures.open.fetch_sub(1, Release);
        }
        Ok(())
    }

    /// Whether it keeps any memory.
    #[doc(hidden)]
    pub fn holds_any(&self) -> bool {
        self.heap.captures.with(|claims| claims.holds_any(self.graph)).unwrap_or(true)
    }
}

impl Drop for RawCapture {
    fn drop(&mut self) {
        // Each of these fails only in a forked child, which frees nothing.
        let _ = self.end();
        let unclaimed = self.heap.captures.with(|claims| claims.release(self.graph));
        for block in unclaimed.unwrap_or_default() {
            let _ = self.heap.free_behind_devices(block);
        }
    }
}

impl fmt::Debug for RawCapture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawCapture").field(&self.heap.heap.device).finish()
    }
}
