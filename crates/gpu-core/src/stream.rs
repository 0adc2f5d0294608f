//! A queue of work on one device.

use std::any::Any;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use gpu_sys::{EventFlags, RawEvent, RawStream};

use crate::callback::Callbacks;
use crate::foreign::RelaxedMode;
use crate::handle::Handle;
use crate::passive::Passives;
use crate::reclaim::NoReclaim;
use crate::stream_index::StreamIndex;
use crate::timeline::Timeline;
use crate::{Capture, Device, Result};

/// A queue of work on one device. Clones are the same stream, and only they compare equal.
///
/// A stream made here is destroyed with its last clone; work that is still queued runs on.
#[derive(Clone)]
#[repr(transparent)]
pub struct Stream(pub(crate) Arc<Inner>);

/// On its own cache lines: threads with a stream each must not share a reference count's line.
#[repr(align(128))]
pub(crate) struct Inner {
    pub(crate) handle: Handle,
    index: StreamIndex,
    timeline: Arc<Timeline>,
    device: Device,
    /// Set, for life, on the stream that a capture records on.
    pub(crate) capture: Option<Box<Capture>>,
    /// How many captures for this stream are under way.
    pub(crate) captures: AtomicUsize,
    /// Whatever keeps a borrowed stream alive. An owned stream has none.
    owner: Option<Box<dyn Any + Send + Sync>>,
    fence: OnceLock<RawEvent>,
    pub(crate) callbacks: OnceLock<Arc<Callbacks>>,
    pub(crate) may_block: AtomicBool,
    /// Other code has the handle, and so may begin a capture or queue work unseen.
    shared: AtomicBool,
    /// Its device looks for foreign captures on it.
    pub(crate) watched: AtomicBool,
    pub(crate) passive: Passives,
}

impl Device {
    /// Makes a stream. It does not wait for the default stream, nor that for it.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with_priority(0)
    }

    /// Makes a stream with a priority, clamped to [`stream_priorities`](Self::stream_priorities).
    pub fn stream_with_priority(&self, priority: i32) -> Result<Stream> {
        let raw =
            self.reclaiming(|| Ok(self.driver()?.stream_create(self.ordinal(), priority)?))?;
        tracing::debug!(device = self.ordinal(), ?raw, priority, "made a stream");
        Ok(Stream::new(self, raw, None))
    }

    /// The priorities that streams can have. A lower number is more urgent, and 0 is the default.
    pub fn stream_priorities(&self) -> Result<RangeInclusive<i32>> {
        Ok(self.driver()?.stream_priorities(self.ordinal())?)
    }

    /// Borrows the legacy default stream. Keep and clone the result: two borrowings count as two
    /// streams, which is correct but costs a fence between them.
    pub fn default_stream(&self) -> Stream {
        Stream::new(self, RawStream::LEGACY, Some(Box::new(())))
    }

    /// Borrows the calling thread's default stream. See [`Stream::raw`] for its use elsewhere.
    pub fn per_thread_stream(&self) -> Stream {
        Stream::new(self, RawStream::PER_THREAD, Some(Box::new(())))
    }
}

impl Stream {
    fn new(device: &Device, raw: RawStream, owner: Option<Box<dyn Any + Send + Sync>>) -> Self {
        Self::assemble(device, raw, owner, None)
    }

    pub(crate) fn assemble(
        device: &Device,
        raw: RawStream,
        owner: Option<Box<dyn Any + Send + Sync>>,
        capture: Option<Box<Capture>>,
    ) -> Self {
        let index = StreamIndex::take();
        Self(Arc::new(Inner {
            capture,
            captures: AtomicUsize::new(0),
            handle: Handle::new(raw),
            watched: AtomicBool::new(false),
            timeline: Arc::new(Timeline::new(index.0)),
            index,
            device: device.clone(),
            shared: AtomicBool::new(owner.is_some()),
            owner,
            fence: OnceLock::new(),
            callbacks: OnceLock::new(),
            may_block: AtomicBool::new(false),
            passive: Passives::default(),
        }))
    }

    /// Borrows another library's stream, which is never destroyed here. `owner` is dropped once
    /// nothing here refers to the stream; an allocator that has served it may keep it until its
    /// next trim.
    ///
    /// # Safety
    ///
    /// `raw` must be a stream of `device`'s primary context, and stay valid while `owner` lives.
    pub unsafe fn from_raw(device: &Device, raw: RawStream, owner: impl Any + Send + Sync) -> Self {
        Self::new(device, raw, Some(Box::new(owner)))
    }

    /// The handle, for use on the calling thread.
    ///
    /// A per-thread stream has no handle on other threads. There this gives the legacy stream,
    /// which waits for it and is waited for by it, so the order of work is kept.
    ///
    /// Whoever has the handle can begin a capture. So from now on, each use of this stream first asks
    /// the driver whether it is capturing, as each use of a borrowed stream does.
    #[inline]
    pub fn raw(&self) -> RawStream {
        if !self.is_shared() {
            self.0.shared.store(true, Ordering::Relaxed);
        }
        self.watch();
        self.raw_internal()
    }

    /// As [`raw`](Self::raw), for a caller that never begins a capture on the stream and gives the
    /// handle to nobody who would. The stream does not become [shared](Self::is_shared).
    #[doc(hidden)]
    #[inline]
    pub fn raw_internal(&self) -> RawStream {
        self.0.handle.for_this_thread()
    }

    /// Whether other code has its handle: it is borrowed, or [`raw`](Self::raw) has been called.
    #[doc(hidden)]
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.0.shared.load(Ordering::Relaxed)
    }

    /// The device that runs its work.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// A small number that no other live stream has, for tables by stream. It is reused.
    #[inline]
    pub fn index(&self) -> usize {
        self.0.index.0
    }

    /// The events recorded on it, and those that it has waited for.
    #[doc(hidden)]
    #[inline]
    pub fn timeline(&self) -> &Arc<Timeline> {
        &self.0.timeline
    }

    /// Whether it belongs to someone else.
    pub fn is_borrowed(&self) -> bool {
        self.0.owner.is_some()
    }

    /// Its priority. A lower number is more urgent.
    pub fn priority(&self) -> Result<i32> {
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { self.device().driver()?.stream_priority(self.ordinal(), self.raw_internal()) }?)
    }

    /// Whether all of its work has run.
    pub fn is_idle(&self) -> Result<bool> {
        self.expect_not_capture("asking whether a stream is idle")?;
        self.expect_no_foreign_capture("asking whether a stream is idle")?;
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { self.device().driver()?.stream_query(self.ordinal(), self.raw_internal()) }?)
    }

    /// As [`is_idle`](Self::is_idle), and another library's capture of some other stream stays valid.
    #[doc(hidden)]
    pub fn is_idle_relaxed(&self) -> Result<bool> {
        let _relaxed = RelaxedMode::if_shared(self.device());
        self.is_idle()
    }

    /// Whether its work is going into a graph rather than running, in any library's capture. The
    /// legacy stream counts as capturing while a stream that it would wait for is.
    pub fn is_capturing(&self) -> Result<bool> {
        if self.as_capture().is_some() {
            return Ok(true);
        }
        // SAFETY: the stream lives as long as `self`.
        unsafe { self.0.handle.is_capturing(self.device()) }
    }

    /// Blocks until all of its work has run.
    pub fn synchronize(&self) -> Result<()> {
        self.run_deferred();
        self.synchronize_now()
    }

    /// As [`synchronize`](Self::synchronize), and runs no deferred cleanup.
    pub(crate) fn synchronize_now(&self) -> Result<()> {
        self.expect_not_capture("a wait by the host")?;
        self.expect_no_foreign_capture("a wait by the host")?;
        let _span = tracing::trace_span!("synchronize", stream = self.index()).entered();
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe {
            self.device().driver()?.stream_synchronize(self.ordinal(), self.raw_internal())
        }?)
    }

    /// A *fence*: work queued here from now on runs after all that `other`, on any device, now
    /// holds. The host does not block.
    ///
    /// On a capture's stream the fence is made once, now, and holds for every replay. No other
    /// stream can wait for a capture's.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        if self == other {
            return Ok(());
        }
        other.expect_not_capture("work on a second stream")?;
        if let Some(capture) = self.as_capture() {
            return capture.target().wait_for(other);
        }
        self.device().expect_same_driver(other.device(), "stream")?;
        // A wait for a capturing stream would draw this one into its capture.
        other.expect_no_foreign_capture("a wait by another stream")?;
        self.expect_no_foreign_capture("a wait for another stream")?;
        tracing::trace!(from = other.index(), to = self.index(), "fence");
        let (event, position) = (other.fence_event()?, other.timeline().advance());
        // Threads share the event. If another records it between these two calls, the wait covers
        // more of the same stream, which is still correct.
        // SAFETY: both streams are borrowed, and the event lives as long as `other`.
        unsafe {
            other.device().driver()?.event_record(other.ordinal(), event, other.raw_internal())?;
            self.device().driver()?.stream_wait(self.ordinal(), self.raw_internal(), event)?;
        }
        self.timeline().follow(position);
        Ok(())
    }

    fn ordinal(&self) -> u32 {
        self.device().ordinal()
    }

    fn fence_event(&self) -> Result<RawEvent> {
        if let Some(&event) = self.0.fence.get() {
            return Ok(event);
        }
        let made = self.device().create_event(EventFlags::NONE)?;
        let kept = *self.0.fence.get_or_init(|| made);
        if kept != made {
            // SAFETY: another thread's event won, so nobody else has seen this one.
            unsafe { self.device().driver()?.event_destroy(self.ordinal(), made) }?;
        }
        Ok(kept)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.callbacks.get().into_iter().for_each(|callbacks| callbacks.close());
        let (device, ordinal) = (&self.device, self.device.ordinal());
        if *self.watched.get_mut()
            && let Ok(gate) = device.gate()
        {
            gate.watched.remove(self.index.0);
        }
        let event = self.fence.get().map(|&event| {
            // SAFETY: the event is this stream's own, and this is its last use.
            Ok(unsafe { device.driver()?.event_destroy(ordinal, event) }?)
        });
        let stream = self.owner.is_none().then(|| {
            // SAFETY: the stream was made here, and this is its last use.
            Ok(unsafe { device.driver()?.stream_destroy(ordinal, self.handle.raw) }?)
        });
        for error in event.into_iter().chain(stream).filter_map(Result::<()>::err) {
            tracing::warn!(%error, "leaking part of a stream");
        }
        // The owner may hold a buffer, whose drop needs a lock that this thread has now.
        if let Some(owner) = self.owner.take() {
            NoReclaim::drop_outside(owner);
        }
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x} on device {})", self.0.handle.raw.0, self.ordinal())
    }
}
