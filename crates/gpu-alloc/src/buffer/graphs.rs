//! What a buffer's record holds once a graph has touched it.
//!
//! A replay uses a buffer without borrowing it, so the compiler cannot keep the two apart. Work that
//! is already queued is fenced as usual. The danger is a borrow that may still be in use: a host
//! slice, or leave to queue work on another stream. Each of those is noted as a *loan*, and a replay
//! refuses to start while one could conflict. Only a later borrow that the compiler would not have
//! allowed beside a loan ends it, so nothing rests on a destructor.

use std::sync::Arc;

use gpu_core::sys::Address;
use gpu_core::{GraphError, Result, Stream};

use super::Storage;
use super::uses::{Mode, Uses};
use crate::sync::Mutex;

/// The uses of one buffer, shared with the graphs that touch it.
pub(crate) type Record = Arc<Mutex<Uses>>;

/// Tells the captures under way apart.
pub(crate) type CaptureId = usize;

pub(crate) struct InGraphs {
    address: Address,
    /// The captures under way that have touched it, with `Write` if they wrote or allocated it.
    open: Vec<(CaptureId, Mode)>,
    /// The capture that allocated it, while that is under way.
    pub(super) born_in: Option<CaptureId>,
    /// Borrows that may still be in use, each with its stream, or none for the host.
    loans: Vec<(Option<Stream>, Mode)>,
    /// Another graph of its pool has used its memory since it was last written.
    pub(crate) overwritten: bool,
    holds: usize,
    /// The buffer's memory, if the buffer was dropped while held.
    orphan: Option<Storage>,
}

impl InGraphs {
    pub(super) fn new(address: Address) -> Self {
        let (open, loans) = (Vec::new(), Vec::new());
        Self { address, open, born_in: None, loans, overwritten: false, holds: 0, orphan: None }
    }

    /// Checks a use outside any capture, or in the capture `by`, and ends the loans that it outlives.
    pub(super) fn admit(&mut self, by: Option<CaptureId>, mode: Mode, whole: bool) -> Result<()> {
        let address = self.address;
        let conflicts = |&(id, held): &(CaptureId, Mode)| {
            Some(id) != by && (held == Mode::Write || mode == Mode::Write)
        };
        if self.open.iter().any(conflicts) {
            return Err(GraphError::BufferInCapture { address }.into());
        } else if self.overwritten && mode == Mode::Read && by.is_none() {
            return Err(GraphError::Overwritten { address }.into());
        }
        if whole {
            self.loans.retain(|(_, lent)| mode == Mode::Read && *lent == Mode::Read);
        }
        Ok(())
    }

    /// Notes a borrow for `stream`, or for the host.
    pub(super) fn lend(&mut self, stream: Option<&Stream>, mode: Mode) {
        self.overwritten &= mode == Mode::Read;
        let mut alike = self.loans.iter().filter(|loan| loan.1 == mode);
        // Of two places, one is not the replay's stream, so a third would stop nothing more.
        if alike.clone().count() < 2 && !alike.any(|loan| loan.0.as_ref() == stream) {
            self.loans.push((stream.cloned(), mode));
        }
    }

    pub(super) fn end_loans(&mut self) {
        self.loans.clear();
    }

    /// Notes a use by a capture under way.
    pub(super) fn touch(&mut self, by: CaptureId, mode: Mode) {
        match self.open.iter_mut().find(|open| open.0 == by) {
            Some(open) => open.1 = open.1.max(mode),
            None => self.open.push((by, mode)),
        }
    }

    pub(crate) fn close(&mut self, by: CaptureId) {
        self.open.retain(|open| open.0 != by);
        self.born_in = None;
    }

    /// Fails if a replay on `stream` could meet a loan.
    pub(crate) fn admit_replay(&self, stream: &Stream, mode: Mode) -> Result<()> {
        let conflict = self.loans.iter().find(|(place, lent)| {
            place.as_ref() != Some(stream) && (*lent == Mode::Write || mode == Mode::Write)
        });
        let address = self.address;
        match conflict {
            Some((None, _)) => Err(GraphError::BufferLent { address, place: "the host" }.into()),
            Some(_) => Err(GraphError::BufferLent { address, place: "another stream" }.into()),
            None if self.overwritten && mode == Mode::Read => {
                Err(GraphError::Overwritten { address }.into())
            }
            None => Ok(()),
        }
    }

    pub(super) fn is_held(&self) -> bool {
        self.holds > 0
    }

    /// Takes over the memory of a buffer that is being dropped.
    pub(super) fn adopt(&mut self, storage: Storage) {
        self.end_loans();
        self.orphan = Some(storage);
    }
}

/// Keeps a buffer's memory from being freed, though the buffer is dropped.
pub(crate) struct Hold(Record);

impl Hold {
    pub(crate) fn new(record: Record) -> Result<Self> {
        record.lock()?.graphs.iter_mut().for_each(|graphs| graphs.holds += 1);
        Ok(Self(record))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let orphan = self.0.lock().ok().and_then(|mut uses| {
            let graphs = uses.graphs.as_mut()?;
            graphs.holds -= 1;
            if graphs.is_held() { None } else { graphs.orphan.take() }
        });
        // Its free takes the lock.
        drop(orphan);
    }
}
