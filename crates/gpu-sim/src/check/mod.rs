//! The checker. It judges each operation when it is enqueued, by what the program has ordered and
//! not by what has happened to run.
//!
//! A new kind of work needs nothing here: it lists its accesses and goes through [`Checker::work`].

mod annotate;
mod blocks;
mod history;
mod holders;
mod order;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use gpu_sys::Address;

use crate::memory::{Extent, on_host};
use crate::queue::StreamId;
use crate::range_map::{RangeMap, Span};
use crate::report::Reports;
use crate::site::Site;
use crate::{Report, ReportKind};
use blocks::Blocks;
use history::{History, Latest, Use};
use holders::Holders;
pub(crate) use order::Clock;
use order::Order;

/// An operation, as a report names it.
#[derive(Clone)]
pub(crate) struct Actor {
    pub(crate) name: Cow<'static, str>,
    pub(crate) stream: Option<StreamId>,
    pub(crate) site: Site,
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.stream.map_or(Ok(()), |stream| write!(f, " on {stream}"))
    }
}

pub(crate) struct Checker {
    pub(crate) order: Order,
    pub(crate) blocks: Blocks,
    pub(crate) holders: Holders,
    history: History,
    /// Physical bytes that nothing has written since they were allocated.
    unwritten: RangeMap<()>,
    /// Who went through each allocation or mapping. The history cannot say: it is by physical
    /// position, and an unmap endangers only the work that uses one of a page's addresses.
    users: BTreeMap<Address, Latest>,
}

impl Checker {
    pub(crate) fn new(unannotated_reuse: bool) -> Self {
        Self {
            order: Order::default(),
            blocks: Blocks::new(unannotated_reuse),
            holders: Holders::default(),
            history: History::default(),
            unwritten: RangeMap::default(),
            users: BTreeMap::new(),
        }
    }

    /// Checks and records an operation. `false` means that it must not be carried out.
    pub(crate) fn work(
        &mut self,
        stream: StreamId,
        actor: Actor,
        extents: &[Extent],
        reports: &mut Reports,
    ) -> bool {
        let actor = Arc::new(actor);
        let blame = |report: Report, extent: &Extent| {
            report.with(format_args!("{actor} {}", extent.access), &actor.site)
        };
        let invalid = extents.iter().find_map(|e| Some(blame(self.blocks.violation(e)?, e)));
        if invalid.is_some() {
            reports.add(invalid);
            return false;
        }
        let (tick, clock) = self.order.tick(stream);
        let mut found = extents.iter().find_map(|e| Some(blame(self.race(e, &clock)?, e)));
        // Reads first, so that an operation's own writes do not initialise its input.
        let reads = extents.iter().filter(|extent| extent.access.reads);
        for extent in reads.chain(extents.iter().filter(|extent| !extent.access.reads)) {
            found = found.or(self.initialise(extent).map(|report| blame(report, extent)));
            self.record(extent, Use { actor: Arc::clone(&actor), access: extent.access, tick });
        }
        reports.add(found);
        true
    }

    /// A stream-ordered allocation. Uses must come after it as after a write, but it writes nothing.
    pub(crate) fn claim(&mut self, stream: StreamId, actor: Actor, extent: &Extent) {
        let (tick, _) = self.order.tick(stream);
        self.record(extent, Use { actor: Arc::new(actor), access: extent.access, tick });
    }

    /// The region at `address` goes away at `clock`. Reports a use that does not come before.
    pub(crate) fn region_ends(
        &mut self,
        address: Address,
        kind: ReportKind,
        actor: &Actor,
        clock: &Clock,
    ) -> Option<Report> {
        let users = self.users.remove(&address)?;
        let old = users.unordered(clock, &self.order)?;
        let summary = format!("the memory at {address:#x} goes with no wait for its last user");
        Some(Report::new(kind, summary).with(old, &old.actor.site).with(actor, &actor.site))
    }

    /// The driver has handed out physical memory.
    pub(crate) fn fresh(&mut self, span: Span) {
        self.forget(span.clone());
        // The host can write its own memory without anyone being told.
        if !on_host(span.start) {
            self.unwritten.set(span, ());
        }
    }

    /// The driver has taken physical memory back.
    pub(crate) fn forget(&mut self, span: Span) {
        self.history.forget(span.clone());
        self.blocks.forget(span.clone());
        self.unwritten.remove(span);
    }

    fn race(&self, extent: &Extent, clock: &Clock) -> Option<Report> {
        let old =
            self.history.conflict(extent.spans(), extent.access.writes, clock, &self.order)?;
        let summary = "nothing orders these two uses of the same memory";
        Some(Report::new(ReportKind::Race, summary).with(old, &old.actor.site))
    }

    /// Reports a read of unwritten bytes. Either way they count as written from now on, so that
    /// one bug gives one report.
    fn initialise(&mut self, extent: &Extent) -> Option<Report> {
        let unwritten = extent.spans().flat_map(|span| self.unwritten.within(span));
        let bytes: u64 = unwritten.map(|(span, ())| span.end - span.start).sum();
        if bytes == 0 {
            return None;
        }
        extent.spans().for_each(|span| self.unwritten.remove(span));
        extent.access.reads.then(|| {
            let summary = format!("{bytes} of the bytes read have never been written");
            Report::new(ReportKind::UninitializedRead, summary)
        })
    }

    fn record(&mut self, extent: &Extent, new: Use) {
        let new = Arc::new(new);
        extent.spans().for_each(|span| self.history.record(span, &new, &self.order));
        for region in extent.regions() {
            self.users.entry(region).or_default().add(&new, &self.order);
        }
    }
}
