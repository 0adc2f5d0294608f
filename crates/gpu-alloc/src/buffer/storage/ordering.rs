//! Ordering each use of a buffer after the earlier ones.

use std::ops::Range;
use std::sync::Arc;

use gpu_core::internal::{Permit, RelaxedMode, not_forked};
use gpu_core::sys::Address;
use gpu_core::{Result, Stream};
use gpu_event::Event;

use super::{NOTHING, READS, Storage, WRITES};
use crate::buffer::completion::ALL;
use crate::buffer::mode::Mode;
use crate::sync::atomic::Ordering::Relaxed;

impl Storage {
    pub(crate) fn home(&self) -> Result<Stream> {
        Ok(match self.uses.get() {
            Some(uses) => uses.lock()?.home.clone(),
            None => self.origin.stream().clone(),
        })
    }

    /// Orders `stream` for a use of the buffer, or of `part` of a split one. A region's buffer gives a
    /// permit, which must be kept until the work is queued.
    #[inline]
    pub(crate) fn use_on(
        &self,
        stream: &Stream,
        mode: Mode,
        part: Option<Range<Address>>,
    ) -> Result<Option<Permit>> {
        stream.admit_work("a use of a buffer")?;
        // No buffer is at home on a capture's stream, so that always takes the long way.
        let (split, mut permit) = (part.is_some(), None);
        if split || self.uses.get().is_some() || stream != self.origin.stream() {
            permit = self.fence(stream, mode, part)?;
        }
        // Noting a part's read as one could undo another thread's note of a write to another part.
        if mode == Mode::Write || split {
            self.queued.store(WRITES, Relaxed);
        } else if self.queued.load(Relaxed) == NOTHING {
            self.queued.store(READS, Relaxed);
        }
        Ok(permit)
    }

    fn fence(
        &self,
        stream: &Stream,
        mode: Mode,
        part: Option<Range<Address>>,
    ) -> Result<Option<Permit>> {
        self.device().expect_same_driver(stream.device(), "buffer")?;
        if let Some(capture) = stream.as_capture() {
            return self.use_in_capture(capture, mode, part.is_none()).map(|()| None);
        }
        let mut uses = self.uses()?;
        let permit = uses.admit(mode)?;
        let borrowed_to = if part.is_some() { Mode::Write } else { mode };
        uses.graphs.iter_mut().try_for_each(|graphs| graphs.admit(None, mode, part.is_none()))?;
        match (part, mode) {
            (Some(part), _) => uses.use_part(stream, mode, part),
            (None, Mode::Read) => uses.read(stream),
            (None, Mode::Write) => uses.write(stream),
        }?;
        uses.note_scope_user(stream);
        uses.graphs.iter_mut().for_each(|graphs| graphs.note_borrow(Some(stream), borrowed_to));
        Ok(permit)
    }

    /// Blocks until the host may use the buffer, or `part` of a split one.
    pub(crate) fn use_on_host(&self, mode: Mode, part: Option<Range<Address>>) -> Result<()> {
        not_forked()?;
        let allowed = if mode == Mode::Write { NOTHING } else { READS };
        // Another thread may be queueing work on another part, so a part neither trusts nor
        // improves what is known of the whole.
        let whole = part.is_none();
        if let Some(uses) = self.uses.get()
            && let Some(graphs) = &mut uses.lock()?.graphs
        {
            graphs.admit(None, mode, whole)?;
            // From here no replay that conflicts can start. Those before it left `queued` as it was.
            graphs.note_borrow(None, mode);
        } else if whole && self.queued.load(Relaxed) <= allowed {
            return Ok(());
        }
        match self.uses.get() {
            None => self.origin.stream().synchronize()?,
            Some(uses) => {
                let (events, streams) = uses.lock()?.for_host(mode, part.clone())?;
                for event in events {
                    // Its stream may be in a foreign capture by now, which a strict wait would spoil.
                    let _relaxed = event.device().and_then(RelaxedMode::if_shared);
                    event.synchronize()?;
                }
                streams.iter().try_for_each(Stream::synchronize)?;
            }
        }
        if mode == Mode::Write {
            self.uses()?.note_written(part, None);
        }
        if whole {
            self.queued.store(allowed, Relaxed);
        }
        Ok(())
    }

    /// Notes that one declared use, which is still borrowed, comes before `event`.
    pub(crate) fn note_end(
        &self,
        mode: Mode,
        part: Option<Range<Address>>,
        event: &Arc<Event>,
    ) -> Result<()> {
        match mode {
            Mode::Write => self.uses()?.note_written(part, Some(event.clone())),
            // With no record there is no note that the read could have been counted in.
            Mode::Read if self.uses.get().is_none() => {}
            Mode::Read => self.uses()?.completions.read(&part.unwrap_or(ALL), event),
        }
        Ok(())
    }

    /// Leaves the drop nothing to order.
    pub(crate) fn forget_uses(&mut self) {
        self.uses.take();
    }

    pub(crate) fn hand_off(&mut self) -> Result<()> {
        self.home()?.expect_no_foreign_capture("a hand-off")?;
        let mut uses = self.uses()?;
        // Until its capture ends, the pool's other graphs use its memory with no note in the record.
        if uses.graphs.as_ref().is_some_and(|graphs| graphs.born_in.is_some()) {
            return Ok(());
        }
        uses.graphs.iter_mut().for_each(|graphs| graphs.end_borrows());
        uses.hand_off()
    }
}
