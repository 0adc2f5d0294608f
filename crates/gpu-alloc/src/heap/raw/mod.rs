//! A heap used by bare addresses and stream handles, as C callers do.

mod adopted;
mod capture;
mod claims;
mod hints;
mod listing;
mod users;

use std::fmt;
use std::sync::Arc;

use gpu_core::internal::not_forked;
use gpu_core::sys::{Address, Annotation, RawStream, fork};
use gpu_core::{Error, Limit, Result, Stream};

use self::capture::Captures;
pub use self::capture::RawCapture;
use self::hints::Hints;
pub use self::listing::{RawHoldings, RawSpan, SpanState};
use super::depot::Depot;
use super::handle::HeapHandle;
use super::lane::{AccountId, Lane, User};
use super::public::Heap;
use crate::Request;

/// Stands in for the id of the legacy stream, which is never destroyed and so need not be asked.
const LEGACY_ID: u64 = u64::MAX;

/// A [`Heap`] behind an interface like `cudaMallocAsync`'s: addresses and raw stream handles.
///
/// A stream may be destroyed at any time between calls, even with work queued, and its handle
/// reused. So each allocation asks the driver for the stream's id, and memory leaves a stream only
/// behind an event for the whole device. While the device is busy each stream therefore keeps its own
/// working set. Memory leaves an [`attach`](Self::attach)ed stream as soon as that stream's work has run.
///
/// A stream that is capturing a graph is served only after [`begin_capture`](Self::begin_capture).
pub struct RawHeap {
    heap: Arc<HeapHandle>,
    captures: Arc<Captures>,
    hints: Hints,
    /// The driver has other devices, whose default streams have the same handles as this one's.
    among_others: bool,
}

/// The null handle is the legacy stream.
#[inline(always)]
fn canonical(stream: RawStream) -> RawStream {
    stream.max(RawStream::LEGACY)
}

impl RawHeap {
    /// Uses `heap`, which can go on serving buffers too.
    pub fn new(heap: &Heap) -> Self {
        Self::of_handle(heap.handle.clone())
    }

    pub(crate) fn of_handle(heap: Arc<HeapHandle>) -> Self {
        let among_others = heap.device.driver().is_ok_and(|driver| driver.device_count() > 1);
        Self { heap, captures: Arc::default(), hints: Hints::new(), among_others }
    }

    /// Allocates `bytes`, aligned to 256, for use in `stream`'s order.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of the heap's device. If the heap stands [`over`](Heap::over)
    /// a cache, which would keep the handle, it must stay live as long as that cache.
    #[inline]
    pub unsafe fn allocate(&self, bytes: usize, stream: RawStream) -> Result<Address> {
        not_forked()?;
        let stream = canonical(stream);
        if self.captures.any_open() {
            // SAFETY: the caller vouches for the stream.
            return unsafe { self.allocate_beside_capture(bytes, stream, None) };
        }
        // SAFETY: the caller vouches for the stream.
        let id = unsafe { self.id(stream) }?;
        self.allocate_by_id(bytes, (stream, id), None)
    }

    #[inline(always)]
    fn allocate_by_id(
        &self,
        bytes: usize,
        (stream, id): (RawStream, u64),
        limit: Option<usize>,
    ) -> Result<Address> {
        let warm = self.with_hinted(stream, id, |lane| {
            let request =
                Request::fitting::<u8>(bytes).filter(|_| lane.raw.stream == (stream, id))?;
            let placed = lane.take(&request, AccountId::NONE)?;
            lane.raw.add(placed, bytes);
            Some(placed.start)
        });
        let address = match warm {
            Some(address) => address,
            None => self.miss(bytes, stream, id, limit)?,
        };
        let device = &self.heap.device;
        device.annotate(|| Annotation::Allocated {
            address,
            bytes: bytes.max(1),
            device: device.ordinal(),
            stream,
        });
        Ok(address)
    }

    /// Frees a block after the work now queued on its own stream, on `stream`, and on those given
    /// to [`record_stream`](Self::record_stream). An address that is not a live block gives
    /// [`Error::WrongAllocator`] and changes nothing.
    ///
    /// # Safety
    ///
    /// No other work may use the block. `stream` is only compared, and need not be live.
    #[inline]
    pub unsafe fn free(&self, address: Address, stream: RawStream) -> Result<()> {
        let stream = canonical(stream);
        let at_home = |lane: &mut Lane| self.free_at_home(lane, address, stream, None);
        if stream != RawStream::PER_THREAD
            && !fork::is_child()
            && !self.captures.any_open()
            && self.with_hinted(stream, 0, at_home).is_some()
        {
            return Ok(());
        }
        self.free_slowly(address, stream)
    }

    /// Promises that `stream` stays alive, so that the heap can record events on it at any time. Its
    /// memory then goes to other streams once its own work has run, whatever else the device is doing.
    ///
    /// # Safety
    ///
    /// `stream` must be a stream of the heap's device, and live until it is detached or the heap
    /// has gone. Other streams may be made to wait for it once the device is nearly full or the slack
    /// is fixed, so it should not be one that waits for another process, as a collective does.
    pub unsafe fn attach(&self, stream: RawStream) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.set_transient(stream, false) }
    }

    /// Takes back the promise of [`attach`](Self::attach), so that the stream can be destroyed.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of the heap's device.
    pub unsafe fn detach(&self, stream: RawStream) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.set_transient(stream, true) }
    }

    /// # Safety
    ///
    /// As for `attach` or `detach`.
    unsafe fn set_transient(&self, stream: RawStream, transient: bool) -> Result<()> {
        let stream = canonical(stream);
        // SAFETY: the stream is live.
        let id = unsafe { self.id(stream) }?;
        let depot = &mut self.heap.lock()?.depot;
        let bound = self.bind(depot, stream, id)?;
        depot.set_transient(&bound, stream, transient);
        self.heap.lanes.with(bound.index(), |lane| lane.raw.adopted &= !transient);
        Ok(())
    }

    /// # Safety
    ///
    /// `stream` must be a live stream of the heap's device.
    #[inline(always)]
    unsafe fn id(&self, stream: RawStream) -> Result<u64> {
        if stream == RawStream::LEGACY {
            return Ok(LEGACY_ID);
        }
        let device = &self.heap.device;
        // SAFETY: as the caller promises.
        Ok(unsafe { device.driver()?.stream_id(device.ordinal(), stream) }?)
    }

    #[inline(always)]
    fn with_hinted<T>(
        &self,
        stream: RawStream,
        id: u64,
        work: impl FnOnce(&mut Lane) -> Option<T>,
    ) -> Option<T> {
        work(self.heap.lanes.slot(self.hints.lane(stream, id)?).lock().as_deref_mut()?)
    }

    #[cold]
    #[inline(never)]
    fn miss(
        &self,
        bytes: usize,
        stream: RawStream,
        id: u64,
        limit: Option<usize>,
    ) -> Result<Address> {
        let request = Request::new(bytes)?;
        let mut central = self.heap.lock()?;
        let stream = self.bind(&mut central.depot, stream, id)?;
        let placed = self.heap.miss(&mut central, &request, &stream, limit.map(Limit::new))?;
        self.heap.lanes.with(stream.index(), |lane| {
            lane.count_in(bytes);
            lane.raw.add(placed, bytes);
        });
        Ok(placed.start)
    }

    fn bind(&self, depot: &mut Depot, raw: RawStream, id: u64) -> Result<Stream> {
        let (lanes, device) = (&self.heap.lanes, &self.heap.device);
        // SAFETY: the handle is live now. Later it is used only in calls that pass it in again, or
        // while attached; dropping a borrowed stream does not use it.
        let stream = depot.bind_raw(lanes, id, || unsafe { Stream::from_raw(device, raw, ()) })?;
        lanes.with(stream.index(), |lane| lane.raw.stream = (raw, id));
        self.hints.note(raw, id, stream.index());
        Ok(stream)
    }

    /// Frees the block if it is in `lane`, and has met no other stream.
    #[inline(always)]
    fn free_at_home(
        &self,
        lane: &mut Lane,
        address: Address,
        stream: RawStream,
        id: Option<u64>,
    ) -> Option<()> {
        // If the handle has since gone to a new stream, this lane is never allocated from again,
        // and its memory leaves behind a device-wide event, which covers the new stream too.
        if lane.raw.stream.0 != stream || id.is_some_and(|id| id != lane.raw.stream.1) {
            return None;
        }
        let (block, bytes) = lane.raw.remove_if(address, |entry| !entry.shared)?;
        self.announce_free(address, bytes);
        // `self` holds the heap's handle, so the lane is no orphan.
        drop(lane.free(block, bytes, AccountId::NONE));
        Some(())
    }

    #[inline(never)]
    fn free_slowly(&self, address: Address, stream: RawStream) -> Result<()> {
        if self.free_for_graph(address, stream)? {
            return Ok(());
        }
        // SAFETY: the per-thread handle is always live.
        let id =
            (stream == RawStream::PER_THREAD).then(|| unsafe { self.id(stream) }).transpose()?;
        let at_home = |lane: &mut Lane| self.free_at_home(lane, address, stream, id);
        if id.and_then(|id| self.with_hinted(stream, id, at_home)).is_some() {
            return Ok(());
        }
        let depot = &mut self.heap.lock()?.depot;
        let found = depot.lanes().find_map(|index| {
            self.heap.lanes.with(index, |lane| {
                if self.free_at_home(lane, address, stream, id).is_some() {
                    return Some(None);
                }
                let (block, bytes) = lane.raw.remove_if(address, |_| true)?;
                self.announce_free(address, bytes);
                let mut streams = lane.raw.users.remove(&address).unwrap_or_default();
                let own =
                    lane.raw.stream.0 == stream && id.is_none_or(|id| id == lane.raw.stream.1);
                if !own && streams.iter().all(|user| user.stream != stream) {
                    streams.push(User { stream, device: None });
                }
                Some(Some((index, lane.detach(block, bytes, AccountId::NONE).0, streams)))
            })
        });
        if let Some((lane, extents, streams)) = found.ok_or(Error::WrongAllocator { address })? {
            let (users, key) = users::mark(depot, &self.heap.device, streams);
            depot.add_shared(lane, extents, users, key);
        }
        Ok(())
    }

    #[inline(always)]
    fn announce_free(&self, address: Address, bytes: usize) {
        self.heap.device.annotate(|| Annotation::Retired { address, bytes: bytes.max(1) });
    }
}

impl fmt::Debug for RawHeap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawHeap").field(&self.heap.device).finish()
    }
}
