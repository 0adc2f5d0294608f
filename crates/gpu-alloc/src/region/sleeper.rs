//! The order of a sleep and of a wake.
//!
//! A sleep closes the gate, waits until the uses that passed it have been queued and then until they have
//! run, trims the heap, and moves what is left. A wake moves it back and opens the gate last.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::Duration;

use gpu_core::internal::{Backoff, Reclaim, RelaxedMode, lock, not_forked};
use gpu_core::sys::{Address, Annotation, MemoryKind};
use gpu_core::{Device, Error, OutOfMemory, Result};

use super::moving::{Saved, bytes};
use super::ranges::Selection;
use super::{Contents, Gate};
use crate::heap::{HeapHandle, is_refusal};
use crate::vm::{MappedPage, Space};

/// What a wake leaves free while another region falls asleep, whose pinning needs page tables.
const LEFT_FOR_PINNING: u64 = 128 << 20;
const BACKOFF: Backoff = Backoff::sleeping(8, Duration::from_micros(100), Duration::from_millis(1));

/// The inside of a region, which its handles and its buffers share.
pub(super) struct Sleeper {
    pub(super) heap: Arc<HeapHandle>,
    pub(super) space: Arc<Space>,
    pub(super) gate: Arc<Gate>,
    /// Held throughout a sleep, a wake or a trim.
    pub(super) state: Mutex<State>,
    /// The end of each block that a graph pool has, by its start.
    pub(super) graph_blocks: Mutex<BTreeMap<Address, Address>>,
    /// A copy of the host copy's size, which can be read during a sleep.
    pub(super) host_bytes: AtomicUsize,
    falling: Arc<FallingRegions>,
}

pub(super) struct State {
    pub(super) saved: Saved,
    /// The host copy outlasts the next wake.
    retains: bool,
}

/// How many regions of a device are falling asleep.
#[derive(Default)]
struct FallingRegions(AtomicUsize);

/// A sleep that has its turn, and that wakes count on.
pub(super) struct Falling<'a> {
    counted: Counted<'a>,
    state: MutexGuard<'a, State>,
    tidy: Tidy<'a>,
}

/// Frees the host copy if the last block went while the state was locked. It must outlive that lock.
pub(super) struct Tidy<'a>(pub(super) &'a Sleeper);

impl Drop for Tidy<'_> {
    fn drop(&mut self) {
        self.0.free_host_copy_if_empty();
    }
}

struct Counted<'a>(&'a FallingRegions);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, SeqCst);
    }
}

impl Falling<'_> {
    pub(super) fn sleep(self, contents: Contents) -> Result<()> {
        let tidy = self.tidy;
        let (sleeper, mut state, counted) = (tidy.0, self.state, self.counted);
        let _span = tracing::debug_span!("sleep", region = &*sleeper.gate.name).entered();
        let was_awake = !sleeper.gate.is_closed();
        if !was_awake && sleeper.space.resident() == 0 {
            return Ok(());
        }
        let _relaxed = RelaxedMode::new(sleeper.device());
        let fall = || sleeper.fall(&mut state, contents);
        let result = sleeper.device().unless_capturing("a region's sleep", fall);
        drop(counted);
        if result.is_err() && was_awake && sleeper.gate.is_closed() {
            let _ = sleeper.rise(&mut state).inspect_err(|error| {
                tracing::warn!(%error, "a region that could not sleep cannot wake either");
            });
        }
        sleeper.free_unused(&mut state);
        result
    }
}

impl Sleeper {
    pub(super) fn new(heap: Arc<HeapHandle>, space: Arc<Space>, gate: Arc<Gate>) -> Result<Self> {
        let device = space.device();
        // Made now, since a full device may have no room for a stream when it is time to sleep.
        let state = Mutex::new(State { saved: Saved::new(device.stream()?), retains: false });
        let falling = device.attached(|_| FallingRegions::default())?;
        let (graph_blocks, host_bytes) = Default::default();
        Ok(Self { heap, space, gate, state, graph_blocks, host_bytes, falling })
    }

    pub(super) fn device(&self) -> &Device {
        self.space.device()
    }

    fn state(&self) -> Result<MutexGuard<'_, State>> {
        not_forked().map(|()| lock(&self.state))
    }

    /// As [`state`](Self::state), but gives none while a sleep is waiting for permits.
    pub(super) fn state_unless_draining(&self) -> Result<Option<MutexGuard<'_, State>>> {
        not_forked()?;
        let mut polling = BACKOFF.start();
        loop {
            match self.state.try_lock() {
                Ok(state) => return Ok(Some(state)),
                Err(TryLockError::Poisoned(state)) => return Ok(Some(state.into_inner())),
                Err(_) if self.gate.is_closed() && self.gate.has_open_uses() => return Ok(None),
                Err(_) => polling.pause(),
            }
        }
    }

    pub(super) fn begin_sleep(&self) -> Result<Falling<'_>> {
        // Counted only with the lock, or a wake of this same region could wait for it.
        let state = self.state()?;
        self.falling.0.fetch_add(1, SeqCst);
        Ok(Falling { counted: Counted(&self.falling), state, tidy: Tidy(self) })
    }

    pub(super) fn wake(&self) -> Result<()> {
        let _tidy = Tidy(self);
        let mut state = self.state()?;
        if !self.gate.is_closed() {
            return Ok(());
        }
        let _span = tracing::debug_span!("wake", region = &*self.gate.name).entered();
        let _relaxed = RelaxedMode::new(self.device());
        // What was freed during the sleep needs no memory.
        let result = self.heap.release_all().and_then(|()| self.rise(&mut state));
        self.free_unused(&mut state);
        result
    }

    /// Gives the host the parts of the copy that hold nothing.
    pub(super) fn free_unused(&self, state: &mut State) {
        state.saved.free_unused();
        self.host_bytes.store(state.saved.host.bytes() as usize, SeqCst);
    }

    fn fall(&self, state: &mut State, contents: Contents) -> Result<()> {
        self.gate.set_closed(true)?;
        if self.gate.has_open_uses() {
            // One may be a copy that blocks behind other work, which is no reason to give up.
            self.heap.synchronize_devices()?;
            self.gate.drain()?;
        }
        self.heap.synchronize_devices()?;
        self.heap.release_all()?;
        let selection = match contents {
            Contents::Discard => Selection::Only(
                lock(&self.graph_blocks).iter().map(|(&at, &end)| at..end).collect(),
            ),
            Contents::Keep | Contents::Unchanged => Selection::AllBut(self.heap.free_ranges()?),
        };
        let mut space = self.space.freeze()?;
        space.set_asleep(Some(self.gate.name.clone()));
        let pages = space.pages();
        state.saved.forget_all_but(&pages);
        state.retains = contents == Contents::Unchanged;
        if self.gate.take_written()? || !state.retains {
            state.saved.forget_present();
        }
        self.annotate(&pages, |address, bytes| Annotation::ReplacingPage { address, bytes });
        // SAFETY: the gate is closed until the pages are back, and all work that passed it has run.
        let result = unsafe { state.saved.save(&space, &pages, &selection, state.retains) };
        // A copy of some of the pages is not worth its memory.
        state.retains &= result.is_ok();
        result
    }

    fn rise(&self, state: &mut State) -> Result<()> {
        let lacking = bytes(&self.space.freeze()?.pages()).saturating_sub(self.space.resident());
        let attempt = || self.restore(&mut state.saved, lacking);
        // The space is frozen only during an attempt, since a trim may drop what unmaps in it.
        Reclaim::new(self.device()).of(lacking as usize).run(Error::is_out_of_memory, attempt)?;
        if !state.retains {
            state.saved.forget_all();
        }
        self.gate.set_closed(false)
    }

    fn restore(&self, saved: &mut Saved, lacking: u64) -> Result<()> {
        let mut space = self.space.freeze()?;
        saved.forget_all_but(&space.pages());
        if saved.has_pages_away() {
            let may_wait = self.is_another_falling();
            // Finding out page by page would be slow, and would leave other users with nothing meanwhile.
            if !may_wait && self.free()?.is_some_and(|free| free < lacking) {
                return Err(self.no_room(lacking));
            }
            let await_room = may_wait.then_some(|bytes| self.await_room(bytes));
            match saved.restore(&space, space.pages(), await_room) {
                Err(error) if is_refusal(&error) => return Err(self.no_room(lacking)),
                restored => restored?,
            }
        }
        self.annotate(&space.pages(), |address, bytes| Annotation::PageReplaced { address, bytes });
        space.set_asleep(None);
        Ok(())
    }

    /// Blocks while the device lacks `bytes` and another region is still giving memory back.
    fn await_room(&self, bytes: u64) -> Result<()> {
        let mut polling = BACKOFF.start();
        let is_short = |free| free < bytes + LEFT_FOR_PINNING;
        while self.is_another_falling() && self.free()?.is_none_or(is_short) {
            polling.pause();
        }
        Ok(())
    }

    fn is_another_falling(&self) -> bool {
        self.falling.0.load(SeqCst) > 0
    }

    fn free(&self) -> Result<Option<u64>> {
        self.heap.free_on_device()
    }

    fn no_room(&self, bytes: u64) -> Error {
        let device = self.device();
        let mut error = OutOfMemory::new(device.ordinal(), MemoryKind::Device, bytes as usize);
        error.free = device.memory_info().ok().map(|memory| memory.free);
        error.into()
    }

    fn annotate(&self, pages: &[MappedPage], annotation: fn(Address, usize) -> Annotation) {
        for range in pages.iter().flat_map(MappedPage::mappings) {
            self.device().annotate(|| annotation(range.start, (range.end - range.start) as usize));
        }
    }
}
