//! What the lanes share: the memory that none of them has, and the list of their streams.

use std::ops::{Deref, DerefMut};
use std::thread::{self, ThreadId};

use gpu_core::internal::PassiveStream;
use gpu_core::{Device, Result, Stream};
use gpu_event::EventPool;

use super::backing::Backing;
use super::batch::Batch;
use super::lane::Lanes;
use super::sweep::Sweep;
use crate::placement::{Arena, total_len};
use crate::sync::{Mutex, MutexGuard};

pub(super) struct Depot {
    pub(super) backing: Backing,
    /// Sorted by lane.
    pub(super) bindings: Vec<Binding>,
    /// Memory whose work has all run, so that any stream may have it.
    pub(super) spare: Arena,
    pub(super) pending: Vec<Batch>,
    /// The most bytes that were needed at once, as seen on misses since the last trim.
    pub(super) peak_need: u64,
    pub(super) peak_held: u64,
    pub(super) slack_percent: u32,
    pub(super) misses: u64,
    /// How many bindings there may be before the unused ones are looked for.
    prune_at: usize,
    /// The allocations of lanes that have gone.
    pub(super) unbound_allocations: u64,
    /// The count of allocations that pays for the watches so far.
    pub(super) watches_paid: u64,
    /// The thread of the last miss.
    pub(super) last_thread: Option<ThreadId>,
    /// Streams that were let go under the lock, to be dropped outside it.
    unbound: Vec<PassiveStream>,
    pub(super) device: Device,
    pub(super) events: EventPool,
}

/// The depot, locked. Dropping a borrowed stream drops its owner, which may hold buffers of this
/// heap, so that is put off until the unlock.
pub(super) struct Locked<'a> {
    guard: MutexGuard<'a, Depot>,
    /// After the guard, so that it is dropped after it.
    unbound: Vec<PassiveStream>,
}

impl<'a> Locked<'a> {
    pub(super) fn new(depot: &'a Mutex<Depot>) -> Result<Self> {
        Ok(Self { guard: depot.lock()?, unbound: Vec::new() })
    }
}

impl Deref for Locked<'_> {
    type Target = Depot;

    fn deref(&self) -> &Depot {
        &self.guard
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Depot {
        &mut self.guard
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.unbound = std::mem::take(&mut self.guard.unbound);
    }
}

/// A stream that has a lane.
pub(super) struct Binding {
    pub(super) stream: PassiveStream,
    /// The driver's id, for a stream known only by its raw handle.
    pub(super) raw_id: Option<u64>,
    /// The stream may have been destroyed, so its handle is used only in calls that pass it in.
    pub(super) transient: bool,
    /// The thread of its last miss.
    pub(super) thread: ThreadId,
    /// The lane's count of allocations at the last sweep.
    pub(super) allocations: u64,
    /// If it has been swept since its last miss: the allocations of all lanes up to then.
    pub(super) swept_at: Option<u64>,
    /// It last came back after other streams had had a long turn.
    pub(super) takes_turns: bool,
}

impl Binding {
    pub(super) fn lane(&self) -> usize {
        self.stream.index()
    }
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
            unbound_allocations: 0,
            watches_paid: 0,
            last_thread: None,
            unbound: Vec::new(),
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
                Binding {
                    stream,
                    raw_id: None,
                    transient: false,
                    thread,
                    allocations: 0,
                    swept_at: Some(0),
                    takes_turns: false,
                },
            );
            position
        });
        self.bindings[position].thread = thread;
        &mut self.bindings[position]
    }

    pub(super) fn binding(&self, lane: usize) -> Option<&Binding> {
        self.bindings
            .binary_search_by_key(&lane, Binding::lane)
            .ok()
            .map(|position| &self.bindings[position])
    }

    /// Drops the empty lanes of streams that are, or may be, gone.
    pub(super) fn unbind_unused(&mut self, lanes: &Lanes) {
        let pending = &mut self.pending;
        let unused = self.bindings.extract_if(.., |binding| {
            // An attached raw stream is "abandoned" from the start, yet must stay known.
            if !binding.stream.is_abandoned() || binding.raw_id.is_some() && !binding.transient {
                return false;
            }
            let own = |batch: &&mut Batch| batch.origin == Some(binding.lane());
            if !binding.transient
                && pending.iter_mut().filter(own).any(|batch| batch.mark.is_none())
            {
                return false;
            }
            let gone = lanes.slot(binding.lane()).lock().take_if(|lane| {
                // A raw stream between two bursts looks the same as a destroyed one. Keeping those
                // with memory on its way back saves rebinding streams that take turns.
                let resting = binding.transient && pending.iter_mut().any(|batch| own(&batch));
                lane.settle();
                lane.blocks == 0 && lane.arena.free_bytes() == 0 && !resting
            });
            if let Some(lane) = &gone {
                self.unbound_allocations += lane.allocations;
                // The index will go to another stream, which must not take these for its own.
                pending.iter_mut().filter(own).for_each(|batch| batch.origin = None);
            }
            gone.is_some()
        });
        self.unbound.extend(unused.map(|binding| binding.stream));
    }
}
