//! Which streams use a buffer, and the fences that a new use needs.
//!
//! Fences are placed when the *next* use is declared, never when one ends, so forgetting a guard or
//! a view loses nothing. Each step changes the record only after its fences are queued, so a
//! failure leaves it true.

use std::ops::Range;
use std::sync::Arc;

use gpu_core::internal::{PassiveStream, Permit};
use gpu_core::sys::Address;
use gpu_core::{Result, Stream};
use gpu_event::Event;

use super::completion::{ALL, Completions, overlap};
use super::graphs::InGraphs;
use super::mode::Mode;
use crate::region::Gate;

/// Up to this many readers, none is looked at to see whether it has finished.
const FEW_READERS: usize = 8;

/// The record of a buffer that has met more than one stream, or a graph.
pub(crate) struct Uses {
    pub(super) home: Stream,
    /// No stream has used it yet, and the first that does becomes `home` with no wait.
    pub(super) homeless: bool,
    /// After a hand-off: the point on `home` that every earlier use comes before.
    ready: Option<Arc<Event>>,
    /// Streams that have read since the last write. `home` is one only after a hand-off.
    readers: Vec<PassiveStream>,
    /// While the buffer is split: each stream that has used it, with the hull of what it touched.
    /// Such a use may not be queued yet when the next is declared, so none is ever struck off
    /// until the whole buffer is borrowed again.
    parts: Vec<(Stream, Range<Address>)>,
    /// Events that the host can wait for instead of those streams.
    pub(super) completions: Completions,
    /// From the first capture that touches it until it is freed.
    pub(crate) graphs: Option<Box<InGraphs>>,
    /// Set if its memory is borrowed for one call, so that no graph may take it: every stream that has
    /// used it.
    pub(super) scope_users: Option<Vec<Stream>>,
    /// Set if its memory is a region's.
    pub(super) gate: Option<Arc<Gate>>,
}

impl Uses {
    pub(super) fn new(home: Stream) -> Self {
        Self {
            home,
            homeless: false,
            ready: None,
            readers: Vec::new(),
            parts: Vec::new(),
            completions: Completions::default(),
            graphs: None,
            scope_users: None,
            gate: None,
        }
    }

    /// If the memory is a region's, fails while that is asleep, and otherwise keeps it awake.
    pub(super) fn admit(&self, mode: Mode) -> Result<Option<Permit>> {
        let Some(gate) = &self.gate else { return Ok(None) };
        Ok(Some(gate.admit(mode == Mode::Write).inspect(Permit::keep_while_queuing)?))
    }

    pub(super) fn note_scope_user(&mut self, stream: &Stream) {
        if let Some(users) = self.scope_users.as_mut().filter(|users| !users.contains(stream)) {
            users.push(stream.clone());
        }
    }

    /// The streams that a free must be ordered after.
    pub(super) fn streams(&self) -> impl Iterator<Item = Stream> {
        let parts = self.parts.iter().map(|(user, _)| user.clone());
        self.readers.iter().map(PassiveStream::upgrade).chain(parts).chain([self.home.clone()])
    }

    /// Starts keeping what graphs need, if that has not begun.
    pub(super) fn enter_graphs(&mut self, address: Address, whole: bool) -> &mut InGraphs {
        self.graphs.get_or_insert_with(|| {
            let mut graphs = Box::new(InGraphs::new(address));
            // The other parts of a split buffer may be borrowed still.
            let others = self.parts.iter().filter(|_| !whole);
            others.for_each(|(user, _)| graphs.note_borrow(Some(user), Mode::Write));
            graphs
        })
    }

    /// A use by a replay, which has been checked against open borrows.
    pub(crate) fn replay(&mut self, stream: &Stream, mode: Mode) -> Result<()> {
        if mode == Mode::Read && self.parts.is_empty() {
            return self.read(stream);
        }
        // A replay borrows nothing, so it does not end a split. Work on a part may not be queued
        // yet. It can only be this stream's, which becomes home and keeps its part.
        let own = self.parts.iter().find(|(user, _)| user == stream).cloned();
        let written = self.write(stream);
        if self.parts.is_empty() {
            self.parts.extend(own);
        }
        written
    }

    pub(super) fn read(&mut self, stream: &Stream) -> Result<()> {
        self.settle(stream);
        self.completions.declared(Mode::Read, &ALL);
        self.join_parts()?;
        if (*stream != self.home || self.ready.is_some()) && !self.is_reader(stream) {
            self.follow_write(stream)?;
            self.forget_finished_readers();
            self.readers.push(PassiveStream::new(stream));
        }
        Ok(())
    }

    pub(super) fn write(&mut self, stream: &Stream) -> Result<()> {
        self.settle(stream);
        self.completions.declared(Mode::Write, &ALL);
        self.join_parts()?;
        self.follow_all(stream)?;
        if *stream != self.home {
            self.home = stream.clone();
        }
        self.ready = None;
        self.readers.clear();
        Ok(())
    }

    /// A use of part of a split buffer. Among streams, a read is treated as a write.
    pub(super) fn use_part(
        &mut self,
        stream: &Stream,
        mode: Mode,
        part: Range<Address>,
    ) -> Result<()> {
        self.settle(stream);
        self.completions.declared(mode, &part);
        let known = self.parts.iter().position(|(user, _)| user == stream);
        if known.is_none() {
            self.follow_all(stream)?;
        }
        self.touching(&part).try_for_each(|user| stream.wait_for(user))?;
        match known.map(|index| &mut self.parts[index].1) {
            Some(hull) => *hull = hull.start.min(part.start)..hull.end.max(part.end),
            None => self.parts.push((stream.clone(), part)),
        }
        Ok(())
    }

    pub(super) fn hand_off(&mut self) -> Result<()> {
        if self.homeless {
            return Ok(());
        }
        self.join_at_home()?;
        let mut ready = Event::new();
        ready.record(&self.home)?;
        self.ready = Some(Arc::new(ready));
        Ok(())
    }

    /// Orders every use before the present end of `home`.
    pub(super) fn join_at_home(&mut self) -> Result<()> {
        self.write(&self.home.clone())
    }

    /// What the host must block for. It is returned so that no lock is held meanwhile.
    pub(super) fn for_host(
        &mut self,
        mode: Mode,
        part: Option<Range<Address>>,
    ) -> Result<(Vec<Arc<Event>>, Vec<Stream>)> {
        if self.homeless {
            return Ok((Vec::new(), Vec::new()));
        } else if let Some(events) = self.completions.for_host(mode, part.as_ref().unwrap_or(&ALL))
        {
            return Ok((events, Vec::new()));
        }
        let mut streams = Vec::new();
        match &part {
            Some(part) => streams.extend(self.touching(part).cloned()),
            None => self.join_parts()?,
        }
        streams.extend(self.ready.is_none().then(|| self.home.clone()));
        if mode == Mode::Write {
            streams.extend(self.readers.iter().map(PassiveStream::upgrade));
        }
        Ok((Vec::from_iter(self.ready.clone()), streams))
    }

    /// Notes that every use of the buffer, or of `part`, comes before `event` or has run.
    pub(super) fn note_written(&mut self, part: Option<Range<Address>>, event: Option<Arc<Event>>) {
        // A replay borrows nothing, so one may have been queued since the event.
        if self.graphs.is_none() {
            self.completions.written(part.unwrap_or(ALL), event);
        }
    }

    fn settle(&mut self, stream: &Stream) {
        if std::mem::take(&mut self.homeless) {
            self.home = stream.clone();
        }
    }

    fn is_reader(&self, stream: &Stream) -> bool {
        self.readers.iter().any(|reader| reader == stream)
    }

    /// Lets go of the readers that the program has dropped and whose work has run, or weights would
    /// keep every stream that ever read them. It looks only when the list would have to grow.
    fn forget_finished_readers(&mut self) {
        if self.readers.len() < self.readers.capacity().max(FEW_READERS) {
            return;
        }
        // A borrowed stream lives on, and work that was declared may yet come by its raw handle.
        self.readers.retain(|reader| reader.is_borrowed() || !reader.is_finished());
        self.readers.reserve(self.readers.len());
    }

    /// The streams that may have touched `part` since the split.
    fn touching(&self, part: &Range<Address>) -> impl Iterator<Item = &Stream> {
        self.parts.iter().filter(move |(_, hull)| overlap(hull, part)).map(|(user, _)| user)
    }

    fn follow_write(&self, stream: &Stream) -> Result<()> {
        match &self.ready {
            Some(ready) if *stream != self.home => ready.make_wait(stream),
            _ => stream.wait_for(&self.home),
        }
    }

    fn follow_all(&self, stream: &Stream) -> Result<()> {
        // A reader has waited for the last write, but without a hand-off `home` may have read since.
        if self.ready.is_none() || !self.is_reader(stream) {
            self.follow_write(stream)?;
        }
        self.readers.iter().try_for_each(|reader| stream.wait_for(&reader.upgrade()))
    }

    /// Ends a split: the parts' streams become one write at home.
    fn join_parts(&mut self) -> Result<()> {
        if !self.parts.is_empty() {
            self.parts.iter().try_for_each(|(user, _)| self.home.wait_for(user))?;
            // Each of those streams waited for the readers first.
            self.parts.clear();
            self.readers.clear();
            self.ready = None;
        }
        Ok(())
    }
}
