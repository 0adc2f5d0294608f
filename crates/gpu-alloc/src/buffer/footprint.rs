//! The buffers that one graph touches, and ordering its replays against their other uses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use gpu_core::internal::Attachment;
use gpu_core::sys::Address;
use gpu_core::{Capture, Result, Stream};

use super::graphs::CaptureId;
use super::mode::Mode;
use super::record::{Hold, Record};
use super::uses::Uses;
use crate::region::Gate;
use crate::sync::Mutex;

/// The graphs that share one pool.
pub(crate) type Siblings = Arc<Mutex<Vec<Weak<Footprint>>>>;

/// The parts of a pool's memory under one buffer.
type Ranges = Vec<Range<Address>>;

#[derive(Default)]
pub(crate) struct Footprint {
    state: Mutex<State>,
    siblings: Siblings,
}

#[derive(Default)]
struct State {
    /// By the address of the record, which is the order that replays lock them in.
    entries: BTreeMap<usize, Entry>,
    /// The buffers allocated in the capture. Those still alive at its end become entries.
    born: Vec<(Weak<Mutex<Uses>>, Ranges)>,
    /// All of the pool's memory that the capture was given, sorted and merged at its end.
    used: Vec<Range<Address>>,
    kept_bytes: usize,
    /// The regions that its memory lies in, each with whether it writes there.
    regions: Vec<(Arc<Gate>, bool)>,
}

struct Entry {
    record: Record,
    role: Role,
}

enum Role {
    Uses(Mode, #[allow(dead_code, reason = "held for its drop")] Hold),
    /// The buffer is a later graph's result, in memory that this graph uses for something else.
    Overwrites,
}

fn key(record: &Record) -> usize {
    Arc::as_ptr(record).addr()
}

impl Footprint {
    /// That of `capture`, which shares no pool unless it was [told](Self::among) first.
    pub(crate) fn of(capture: &Capture) -> Result<Arc<Self>> {
        capture.attachment(Self::default)
    }

    /// Makes `capture`, which has just begun, one of `siblings`.
    pub(crate) fn among(capture: &Capture, siblings: &Siblings) -> Result<()> {
        let new = || Self { state: Mutex::default(), siblings: siblings.clone() };
        let (footprint, mut siblings) = (capture.attachment(new)?, siblings.lock()?);
        siblings.retain(|graph| graph.strong_count() > 0);
        siblings.push(Arc::downgrade(&footprint));
        Ok(())
    }

    pub(crate) fn id(&self) -> CaptureId {
        std::ptr::from_ref(self).addr()
    }

    /// Keeps a buffer from outside the capture, of `bytes`, that the capture uses.
    pub(crate) fn keep(&self, record: &Record, mode: Mode, bytes: usize) -> Result<()> {
        let mut state = self.state.lock()?;
        match state.entries.get_mut(&key(record)) {
            Some(Entry { role: Role::Uses(known, _), .. }) => *known = mode.max(*known),
            _ => {
                state.hold(record.clone(), mode)?;
                state.kept_bytes += bytes;
            }
        }
        Ok(())
    }

    /// Notes a buffer that the capture has allocated. `ranges` name its memory by the same addresses
    /// for every graph of the pool, wherever each has it mapped.
    pub(crate) fn allocated(&self, record: &Record, ranges: Ranges) -> Result<()> {
        let mut state = self.state.lock()?;
        state.used.extend_from_slice(&ranges);
        state.born.push((Arc::downgrade(record), ranges));
        Ok(())
    }

    /// Notes that the capture uses memory behind `gate`.
    pub(crate) fn uses_region(&self, gate: &Arc<Gate>, writes: bool) -> Result<()> {
        let regions = &mut self.state.lock()?.regions;
        match regions.iter_mut().find(|(known, _)| Arc::ptr_eq(known, gate)) {
            Some((_, known)) => *known |= writes,
            None => regions.push((gate.clone(), writes)),
        }
        Ok(())
    }

    /// The bytes of the buffers from outside the pool.
    pub(crate) fn kept_bytes(&self) -> Result<usize> {
        Ok(self.state.lock()?.kept_bytes)
    }

    fn finish(&self, succeeded: bool) -> Result<()> {
        let others: Vec<_> = self.siblings.lock()?.iter().filter_map(Weak::upgrade).collect();
        let mut state = self.state.lock()?;
        let born = std::mem::take(&mut state.born).into_iter();
        let results: Vec<_> = born.filter_map(|(weak, at)| Some((weak.upgrade()?, at))).collect();
        for (record, _) in &results {
            state.hold(record.clone(), Mode::Write)?;
        }
        state.used.sort_unstable_by_key(|range| range.start);
        state.used.dedup_by(|next, merged| {
            let touches = next.start <= merged.end;
            if touches {
                merged.end = merged.end.max(next.end);
            }
            touches
        });
        let records: Vec<_> = state.entries.values().map(|entry| entry.record.clone()).collect();
        drop(state);
        // Results that outlive a failed capture still lie in the other graphs' memory.
        for other in others.iter().filter(|other| other.id() != self.id()) {
            other.state.lock()?.overwrite(&results);
        }
        for record in records {
            record.lock()?.graphs.iter_mut().for_each(|graphs| graphs.close(self.id()));
        }
        tracing::debug!(succeeded, results = results.len(), "a capture has its buffers");
        Ok(())
    }
}

impl State {
    fn hold(&mut self, record: Record, mode: Mode) -> Result<()> {
        let role = Role::Uses(mode, Hold::new(record.clone())?);
        self.entries.insert(key(&record), Entry { record, role });
        Ok(())
    }

    /// Notes which of a later graph's `results` lie in this one's memory.
    fn overwrite(&mut self, results: &[(Record, Ranges)]) {
        self.entries.retain(|_, entry| {
            matches!(entry.role, Role::Uses(..)) || Arc::strong_count(&entry.record) > 1
        });
        let is_used = |range: &Range<Address>| {
            let next = self.used.partition_point(|used| used.end <= range.start);
            self.used.get(next).is_some_and(|used| used.start < range.end)
        };
        for (record, ranges) in results {
            if ranges.iter().any(is_used) {
                let entry = Entry { record: record.clone(), role: Role::Overwrites };
                self.entries.insert(key(record), entry);
            }
        }
    }
}

impl Role {
    fn mode(&self) -> Mode {
        match self {
            Self::Uses(mode, _) => *mode,
            Self::Overwrites => Mode::Write,
        }
    }
}

impl Attachment for Footprint {
    fn captured(&self, succeeded: bool) {
        if let Err(error) = self.finish(succeeded) {
            tracing::warn!(%error, "leaking a capture's buffers");
        }
    }

    fn replay(&self, stream: &Stream, launch: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let state = self.state.lock()?;
        let permits = state.regions.iter().map(|(gate, writes)| gate.admit(*writes));
        let _permits = permits.collect::<Result<Vec<_>>>()?;
        // They stay locked until the replay is queued, so that no fence can slip in before it.
        let mut locked = Vec::with_capacity(state.entries.len());
        for Entry { record, role } in state.entries.values() {
            let uses = record.lock()?;
            // A buffer that has been freed has left the graphs.
            if let Some(graphs) = &uses.graphs {
                graphs.admit_replay(stream, role.mode())?;
                locked.push((uses, role));
            }
        }
        locked.iter_mut().try_for_each(|(uses, role)| uses.replay(stream, role.mode()))?;
        launch()?;
        for (uses, role) in &mut locked {
            if let Some(graphs) = &mut uses.graphs {
                graphs.overwritten = matches!(role, Role::Overwrites);
            }
        }
        Ok(())
    }
}
