//! A buffer's uses inside a graph capture.

use gpu_core::{Capture, GraphError, Result};

use super::Storage;
use crate::buffer::footprint::Footprint;
use crate::buffer::graphs::CaptureId;
use crate::buffer::mode::Mode;
use crate::buffer::record::Record;

impl Storage {
    /// Gives the buffer to a graph. Nothing runs yet, so the fences are left to each replay.
    #[cold]
    pub(super) fn use_in_capture(&self, capture: &Capture, mode: Mode, whole: bool) -> Result<()> {
        let footprint = Footprint::of(capture)?;
        if self.bytes() == 0 {
            return Ok(());
        }
        let mut uses = self.uses()?;
        if uses.scope_users.is_some() {
            return Err(GraphError::NotCapturable { what: "borrowed memory" }.into());
        }
        let gate = uses.gate.clone();
        // Nothing runs yet, so the permit is not needed, and nothing is written.
        uses.admit(Mode::Read)?;
        let graphs = uses.enter_graphs(self.address(), whole);
        graphs.admit(Some(footprint.id()), mode, whole)?;
        graphs.touch(footprint.id(), mode);
        // The graph keeps what it allocated only if that outlives the capture.
        let born = graphs.born_in == Some(footprint.id());
        drop(uses);
        gate.iter().try_for_each(|gate| footprint.uses_region(gate, mode == Mode::Write))?;
        // The size of guarded memory is that of its addresses, which may have no pages.
        let bytes = if self.guard().is_some() { 0 } else { self.bytes() };
        if born { Ok(()) } else { footprint.keep(self.record(), mode, bytes) }
    }

    /// Marks a new buffer as allocated by a capture under way.
    pub(crate) fn born_in(&self, capture: CaptureId) -> Result<&Record> {
        let mut uses = self.uses()?;
        let graphs = uses.enter_graphs(self.address(), true);
        graphs.touch(capture, Mode::Write);
        graphs.born_in = Some(capture);
        Ok(self.record())
    }

    pub(crate) fn is_in_graph(&self) -> Result<bool> {
        self.uses.get().map_or(Ok(false), |uses| Ok(uses.lock()?.graphs.is_some()))
    }

    pub(crate) fn is_held_by_a_graph(&self) -> Result<bool> {
        let Some(uses) = self.uses.get() else { return Ok(false) };
        Ok(uses.lock()?.graphs.as_ref().is_some_and(|graphs| graphs.is_held()))
    }

    /// If a graph holds the buffer, moves all of it into the record, for the last graph to free.
    /// Says whether it did.
    ///
    /// # Safety
    ///
    /// If it did, only the drop may follow.
    pub(super) unsafe fn give_to_graphs(&mut self) -> bool {
        let Some(record) = self.uses.get().cloned() else { return false };
        let Ok(mut uses) = record.lock() else { return false };
        let Some(graphs) = uses.graphs.as_mut().filter(|graphs| graphs.is_held()) else {
            return false;
        };
        // SAFETY: as the caller promises.
        graphs.adopt(Box::new(unsafe { self.take() }));
        true
    }
}
