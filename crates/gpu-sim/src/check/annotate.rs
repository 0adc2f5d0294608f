//! Checking what allocators and the host tell the simulator.

use gpu_sys::Annotation;

use super::{Actor, Checker, Clock};
use crate::execute::in_callback;
use crate::memory::{Extent, Reach};
use crate::report::Reports;
use crate::state::State;
use crate::{Access, Report, ReportKind};

impl State {
    pub(crate) fn annotate(&mut self, annotation: Annotation) -> Option<()> {
        match annotation {
            Annotation::Allocated { address, bytes, device, stream } => {
                let stream = self.control_stream("allocation", device, stream)?;
                let (actor, end) = (self.actor("allocation", Some(stream)), self.marker(stream));
                let range = Access::write(address, bytes);
                let extent = self.translate(&actor, &[range], Reach::Block)?.pop()?;
                self.checker.as_mut()?.allocated(&extent, &actor, &end.clock, &mut self.reports);
            }
            Annotation::Freed { address, bytes, device, stream } => {
                let stream = self.control_stream("free", device, stream);
                let clock = stream.map(|stream| self.marker(stream).clock).unwrap_or_default();
                let (actor, range) = (self.actor("free", stream), Access::write(address, bytes));
                self.reports.add(self.checker.as_mut()?.freed(range, &actor, &clock));
            }
            Annotation::Retired { address, bytes } => {
                let (actor, range) = (self.actor("free", None), Access::write(address, bytes));
                self.reports.add(self.checker.as_mut()?.blocks.free(range, &actor).err());
            }
            Annotation::Held { address, bytes, holder } => {
                let span = address..Access::write(address, bytes).end();
                self.checker.as_mut()?.holders.hold(span, holder);
            }
            Annotation::Bound { base, holder, write } => {
                self.checker.as_mut()?.holders.bind(base, holder, write);
            }
            Annotation::HostAccess { address, bytes, write } => {
                let access = if write { Access::write } else { Access::read }(address, bytes);
                let actor = self.actor("the host", None);
                let extent = self.translate(&actor, &[access], Reach::Host)?.pop()?;
                self.reports.add(self.checker.as_mut()?.host_access(&extent, &actor));
            }
            Annotation::ReplacingPage { address, bytes } => {
                let page =
                    self.memory.translate(Access::write(address, bytes), Reach::Block).ok()?;
                let checker = self.checker.as_mut()?;
                checker.blocks.lift(&page);
                page.spans().for_each(|span| checker.unwritten.remove(span));
            }
            Annotation::PageReplaced { address, bytes } => {
                let place = |access| self.memory.translate(access, Reach::Block).ok();
                self.checker.as_mut()?.blocks.settle(address..address + bytes as u64, place);
            }
            _ => {}
        }
        Some(())
    }
}

impl Checker {
    fn allocated(&mut self, extent: &Extent, actor: &Actor, clock: &Clock, reports: &mut Reports) {
        let overlap = self.blocks.allocate(extent, actor);
        let early = self.unfinished(extent, ReportKind::EarlyReuse, "handed out", actor, clock);
        reports.add(overlap.or(early));
        extent.spans().for_each(|span| self.unwritten.set(span, ()));
    }

    fn freed(&mut self, range: Access, actor: &Actor, clock: &Clock) -> Option<Report> {
        let extent = match self.blocks.free(range, actor) {
            Ok(extent) => extent,
            Err(report) => return Some(report),
        };
        // Whoever has it next without an annotation may write it from the host, unseen.
        extent.spans().for_each(|span| self.unwritten.remove(span));
        self.unfinished(&extent, ReportKind::FreeInFlight, "freed", actor, clock)
    }

    fn host_access(&mut self, extent: &Extent, actor: &Actor) -> Option<Report> {
        let access = extent.access;
        let in_flight = || {
            let now = Clock::default();
            let old = self.history.conflict(extent.spans(), access.writes, &now, &self.order)?;
            let summary = "the host has not waited for work that uses this memory";
            Some(Report::new(ReportKind::HostAccessInFlight, summary).with(old, &old.actor.site))
        };
        // A host function runs in its stream's order, but the history already holds later work.
        let found = self.blocks.violation(extent).or_else(in_flight).filter(|_| !in_callback());
        let unwritten = self.initialise(extent).filter(|_| !in_callback());
        found.or(unwritten).map(|report| report.with(format_args!("{actor} {access}"), &actor.site))
    }

    /// Reports a use of a block that does not come before the moment when it changes hands.
    fn unfinished(
        &mut self,
        extent: &Extent,
        kind: ReportKind,
        verb: &str,
        actor: &Actor,
        clock: &Clock,
    ) -> Option<Report> {
        let old = self.history.conflict(extent.spans(), true, clock, &self.order)?;
        let Access { address, bytes, .. } = extent.access;
        let summary = format!(
            "the block of {bytes} bytes at {address:#x} is {verb} with no wait for its last user"
        );
        let report = Report::new(kind, summary).with(old, &old.actor.site).with(actor, &actor.site);
        // The races that follow from this would only say it again.
        extent.spans().for_each(|span| self.history.forget(span));
        Some(report)
    }
}
