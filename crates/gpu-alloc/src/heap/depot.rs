//! Moving free memory between streams.
//!
//! A *sweep* takes the free memory of lanes into *batches* and then records an event behind each.
//! A batch whose event has completed is *spare*, and any stream may have it. Until then its own
//! stream can take it back, and another can have it behind a fence.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use gpu_core::sys::Status;
use gpu_core::{Device, Error, PassiveStream, Result, Stream};
use gpu_event::{Event, EventPool};

use super::backing::Backing;
use super::lane::Lanes;
use crate::placement::{Arena, Extent, total_len};

/// The free bytes that a lane keeps from a sweep while another thread is using it. Without this,
/// threads would keep taking each other's working sets and never leave the shared lock.
const BUSY_LANE_KEEPS: u64 = 128 << 20;

pub(super) struct Depot {
    pub(super) backing: Backing,
    pub(super) bindings: Vec<Binding>,
    pub(super) spare: Arena,
    pub(super) pending: Vec<Batch>,
    /// The most bytes that were needed at once, as seen on misses since the last trim.
    pub(super) peak_need: u64,
    pub(super) peak_held: u64,
    pub(super) slack_percent: u32,
    pub(super) misses: u64,
    /// How many bindings there may be before the unused ones are looked for.
    prune_at: usize,
    device: Device,
    events: EventPool,
}

/// A stream that has a lane.
pub(super) struct Binding {
    pub(super) stream: PassiveStream,
    /// The driver's id, for a stream known only by its raw handle.
    pub(super) raw_id: Option<u64>,
    /// The stream may have been destroyed, so its handle is used only in calls that pass it in.
    pub(super) transient: bool,
    /// The thread of its last miss.
    thread: ThreadId,
    /// The lane's count of turns at the last sweep.
    turns: u64,
}

impl Binding {
    pub(super) fn lane(&self) -> usize {
        self.stream.index()
    }
}

pub(super) struct Batch {
    /// The lane whose stream was the last to use it; none if that is not one known stream.
    pub(super) origin: Option<usize>,
    pub(super) extents: Vec<Extent>,
    /// None until an event has been recorded behind it.
    pub(super) mark: Option<Mark>,
}

#[derive(Clone)]
pub(super) struct Mark {
    pub(super) event: Arc<Event>,
    pub(super) behind: Behind,
}

/// What an event waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Behind {
    Stream,
    /// A stream that may be waiting for another process.
    BlockingStream,
    /// Every stream, of which some may be such.
    Device,
}

/// How much a sweep takes.
#[derive(Clone, Copy)]
pub(super) enum Sweep {
    /// Everything from every lane.
    All,
    /// For a miss on `lane`: extents of `len` bytes or more from the other lanes, unless busy.
    For { lane: usize, len: u64 },
    /// Everything from the lanes that nobody will use again.
    Unused,
}

impl Depot {
    pub(super) fn new(device: &Device, backing: Backing) -> Self {
        Self {
            backing,
            bindings: Vec::new(),
            spare: Arena::default(),
            pending: Vec::new(),
            peak_need: 0,
            peak_held: 0,
            slack_percent: 2,
            misses: 0,
            prune_at: 8,
            device: device.clone(),
            events: EventPool::new(device),
        }
    }

    pub(super) fn pending_bytes(&self) -> u64 {
        total_len(self.pending.iter().flat_map(|batch| &batch.extents))
    }

    /// Gives `stream` a lane if it has none, and notes that this thread uses it.
    pub(super) fn bind(&mut self, lanes: &Lanes, stream: &Stream) -> &mut Binding {
        let thread = thread::current().id();
        let find =
            |depot: &Self| depot.bindings.binary_search_by_key(&stream.index(), Binding::lane);
        if find(self).is_err() && self.bindings.len() >= self.prune_at {
            self.sweep(lanes, Sweep::Unused);
            if let Err(error) = self.mark(lanes, false).and_then(|()| self.collect()) {
                tracing::debug!(%error, "unused lanes stay until the next miss");
            }
            self.prune_at = 2 * self.bindings.len() + 8;
        }
        let position = find(self).unwrap_or_else(|position| {
            lanes.with(stream.index(), |_| ());
            let stream = PassiveStream::new(stream);
            self.bindings.insert(
                position,
                Binding { stream, raw_id: None, transient: false, thread, turns: 0 },
            );
            position
        });
        self.bindings[position].thread = thread;
        &mut self.bindings[position]
    }

    /// Moves free memory from lanes into unmarked batches. Returns what busy lanes kept.
    pub(super) fn sweep(&mut self, lanes: &Lanes, sweep: Sweep) -> u64 {
        let mut kept = 0;
        let mut this_thread = None;
        for binding in &mut self.bindings {
            if matches!(sweep, Sweep::For { lane, .. } if lane == binding.lane()) {
                continue;
            }
            let elsewhere =
                binding.thread != *this_thread.get_or_insert_with(|| thread::current().id());
            let extents = lanes.with(binding.lane(), |lane| {
                let turned = std::mem::replace(&mut binding.turns, lane.turns) != lane.turns;
                let finished = binding.raw_id.is_none() && binding.stream.is_abandoned();
                let busy = turned && elsewhere && !finished;
                match sweep {
                    Sweep::Unused if !finished && (turned || lane.blocks > 0) => Vec::new(),
                    Sweep::For { .. } if busy && lane.arena.free_bytes() <= BUSY_LANE_KEEPS => {
                        kept += lane.arena.free_bytes();
                        Vec::new()
                    }
                    Sweep::For { len, .. } if !finished => lane.arena.drain(len),
                    _ => lane.arena.drain(0),
                }
            });
            if !extents.is_empty() {
                self.pending.push(Batch { origin: Some(binding.lane()), extents, mark: None });
            }
        }
        kept
    }

    /// Records an event behind each batch that can have one, and lets go of the streams that are
    /// then of no more use. With `may_block`, a driver too old for device-wide events synchronizes.
    pub(super) fn mark(&mut self, lanes: &Lanes, may_block: bool) -> Result<()> {
        let mut device_wide = None;
        for position in 0..self.pending.len() {
            if self.pending[position].mark.is_some() {
                continue;
            }
            let origin = self.pending[position].origin.and_then(|lane| self.binding(lane));
            self.pending[position].mark = match origin.filter(|binding| !binding.transient) {
                Some(binding) => self.mark_stream(&binding.stream)?,
                None if device_wide.is_some() => device_wide.clone().flatten(),
                None => device_wide.insert(self.mark_device(may_block)?).clone(),
            };
        }
        self.unbind_unused(lanes);
        Ok(())
    }

    /// Makes spare the batches whose events have completed.
    pub(super) fn collect(&mut self) -> Result<()> {
        // Events behind one stream complete in order, so one "no" answers for the later ones.
        let mut unfinished = Vec::new();
        let mut position = 0;
        while let Some(Batch { origin, mark, .. }) = self.pending.get(position) {
            let source = mark
                .as_ref()
                .map(|mark| (origin.filter(|_| mark.behind != Behind::Device), mark.behind));
            match mark {
                Some(mark) if !unfinished.contains(&source) => {
                    if mark.event.is_complete()? {
                        self.pending
                            .remove(position)
                            .extents
                            .into_iter()
                            .for_each(|extent| self.spare.insert(extent));
                        continue;
                    }
                    unfinished.extend((source != Some((None, Behind::Stream))).then_some(source));
                }
                _ => {}
            }
            position += 1;
        }
        Ok(())
    }

    /// Events that together come after all work queued so far on the heap's memory, if every one
    /// can be recorded now.
    pub(super) fn barrier(&mut self, lanes: &Lanes) -> Result<Option<Vec<Arc<Event>>>> {
        self.mark(lanes, false)?;
        let mut marks: Vec<_> = self.pending.iter().map(|batch| batch.mark.clone()).collect();
        for binding in self.bindings.iter().filter(|binding| !binding.transient) {
            marks.push(self.mark_stream(&binding.stream)?);
        }
        if self.bindings.iter().any(|binding| binding.transient) {
            marks.push(self.mark_device(false)?);
        }
        Ok(marks.into_iter().map(|mark| Some(mark?.event)).collect())
    }

    fn binding(&self, lane: usize) -> Option<&Binding> {
        self.bindings
            .binary_search_by_key(&lane, Binding::lane)
            .ok()
            .map(|position| &self.bindings[position])
    }

    fn mark_stream(&self, stream: &Stream) -> Result<Option<Mark>> {
        // An event recorded during a capture belongs to the graph, and says nothing of the present.
        if stream.is_capturing()? {
            return Ok(None);
        }
        let mut event =
            if *stream.device() == self.device { self.events.get() } else { Event::new() };
        event.record(stream)?;
        let behind = if stream.may_block() { Behind::BlockingStream } else { Behind::Stream };
        Ok(Some(Mark { event: Arc::new(event), behind }))
    }

    fn mark_device(&self, may_block: bool) -> Result<Option<Mark>> {
        let mut event = self.events.get();
        match event.record_device(&self.device) {
            Err(Error::Driver(error)) if error.status == Status::NOT_SUPPORTED => {
                if !may_block {
                    return Ok(None);
                }
                // The event stays unrecorded, which is complete.
                self.device.synchronize()?;
            }
            result => result?,
        }
        Ok(Some(Mark { event: Arc::new(event), behind: Behind::Device }))
    }

    fn unbind_unused(&mut self, lanes: &Lanes) {
        let pending = &mut self.pending;
        self.bindings.retain(|binding| {
            // An attached raw stream is "abandoned" from the start, yet must stay known.
            if !binding.stream.is_abandoned() || binding.raw_id.is_some() && !binding.transient {
                return true;
            }
            let own = |batch: &&mut Batch| batch.origin == Some(binding.lane());
            if !binding.transient
                && pending.iter_mut().filter(own).any(|batch| batch.mark.is_none())
            {
                return true;
            }
            let gone = lanes.slot(binding.lane()).lock().take_if(|lane| {
                // A raw stream between two bursts looks the same as a destroyed one. Keeping those
                // with memory on its way back saves rebinding streams that take turns.
                let resting = binding.transient && pending.iter_mut().any(|batch| own(&batch));
                lane.blocks == 0 && lane.arena.free_bytes() == 0 && !resting
            });
            if gone.is_some() {
                // The index will go to another stream, which must not take these for its own.
                pending.iter_mut().filter(own).for_each(|batch| batch.origin = None);
            }
            gone.is_none()
        });
    }
}
