//! Who last touched each physical byte.

use std::fmt;
use std::sync::Arc;

use super::order::{Order, Tick};
use super::{Actor, Clock};
use crate::Access;
use crate::range_map::{RangeMap, Span};

/// One access by one queued operation.
pub(super) struct Use {
    pub(super) actor: Arc<Actor>,
    pub(super) access: Access,
    pub(super) tick: Tick,
}

impl fmt::Display for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.actor, self.access)
    }
}

/// The latest use by each stream. Earlier ones come before it, so it stands for them.
#[derive(Clone, Default)]
pub(super) struct Latest(Vec<Arc<Use>>);

impl Latest {
    pub(super) fn add(&mut self, new: &Arc<Use>, order: &Order) {
        self.0.retain(|old| old.tick.stream != new.tick.stream && !order.seen(old.tick));
        self.0.push(Arc::clone(new));
    }

    pub(super) fn unordered(&self, clock: &Clock, order: &Order) -> Option<&Arc<Use>> {
        self.0.iter().find(|old| !order.precedes(old.tick, clock))
    }
}

#[derive(Clone, Default)]
struct Cell {
    write: Option<Arc<Use>>,
    /// Since that write.
    reads: Latest,
}

#[derive(Default)]
pub(super) struct History {
    cells: RangeMap<Cell>,
    /// The number of cells that the last sweep left.
    swept: usize,
}

impl History {
    /// A use of `span` that does not come before `clock`: a write, or with `reads_too` any.
    pub(super) fn conflict(
        &self,
        mut spans: impl Iterator<Item = Span>,
        reads_too: bool,
        clock: &Clock,
        order: &Order,
    ) -> Option<&Arc<Use>> {
        spans.find_map(|span| {
            self.cells.within(span).find_map(|(_, cell)| {
                let write = cell.write.as_ref().filter(|write| !order.precedes(write.tick, clock));
                write.or_else(|| cell.reads.unordered(clock, order).filter(|_| reads_too))
            })
        })
    }

    pub(super) fn record(&mut self, span: Span, new: &Arc<Use>, order: &Order) {
        if new.access.writes {
            self.cells.set(span, Cell { write: Some(Arc::clone(new)), reads: Latest::default() });
        } else {
            self.cells.update(span, |cell| cell.reads.add(new, order));
        }
        // Uses that the host has seen complete can conflict with nothing.
        if self.cells.len() > 2 * self.swept + 256 {
            let pending = |old: &Arc<Use>| !order.seen(old.tick);
            self.cells.retain(|cell| cell.write.iter().chain(&cell.reads.0).any(pending));
            self.swept = self.cells.len();
        }
    }

    pub(super) fn forget(&mut self, span: Span) {
        self.cells.remove(span);
    }
}
