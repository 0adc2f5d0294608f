//! Everything behind the simulator's one lock.

use std::time::Instant;

use gpu_sys::{Properties, Status};

use crate::builder::Options;
use crate::call::Call;
use crate::check::Checker;
use crate::event::Events;
use crate::fault::Faults;
use crate::graph::Graphs;
use crate::ledger::{Ledger, Resource};
use crate::memory::Memory;
use crate::module::Modules;
use crate::queue::{Queues, Work};
use crate::report::Reports;
use crate::schedule::Scheduler;
use crate::site::Site;
use crate::stream::Streams;
use crate::word::Words;
use crate::{Report, ReportKind};

/// The result of a call, before it is given the call's name.
pub(crate) type Outcome<T> = Result<T, Status>;

pub(crate) struct Device {
    pub(crate) properties: Properties,
    /// The sticky error of its context.
    pub(crate) failure: Option<Status>,
    /// Some call has made its context.
    pub(crate) active: bool,
    /// The threads that are waiting to free pinned memory, and keep others from queuing work.
    pub(crate) draining: usize,
}

pub(crate) struct State {
    pub(crate) options: Options,
    pub(crate) devices: Vec<Device>,
    /// The call that holds the lock, for reports.
    pub(crate) call: Call,
    pub(crate) faults: Faults,
    pub(crate) streams: Streams,
    pub(crate) events: Events,
    pub(crate) graphs: Graphs,
    pub(crate) fabric: crate::nccl::Fabric,
    pub(crate) queues: Queues,
    pub(crate) scheduler: Scheduler,
    pub(crate) memory: Memory,
    pub(crate) words: Words,
    pub(crate) modules: Modules,
    pub(crate) ledger: Ledger,
    pub(crate) checker: Option<Checker>,
    pub(crate) reports: Reports,
}

impl State {
    pub(crate) fn new(options: Options, devices: Vec<Properties>) -> Self {
        Self {
            call: Call::Context,
            faults: Faults::new(),
            streams: Streams::default(),
            events: Events::default(),
            graphs: Graphs::default(),
            fabric: Default::default(),
            queues: Queues::default(),
            scheduler: Scheduler::new(options.schedule),
            memory: Memory::new(&devices[..devices.len() / options.processes as usize]),
            words: Words::default(),
            modules: Modules::default(),
            ledger: Ledger::default(),
            checker: options.checker.then(|| Checker::new(options.unannotated_reuse)),
            reports: Reports::default(),
            devices: devices
                .into_iter()
                .map(|properties| Device { properties, failure: None, active: false, draining: 0 })
                .collect(),
            options,
        }
    }

    /// `device` is valid: every call checks that first.
    pub(crate) fn properties(&self, device: u32) -> &Properties {
        &self.devices[device as usize].properties
    }

    /// Whether `device` exists and its context works.
    pub(crate) fn health(&self, device: u32) -> Outcome<()> {
        self.devices.get(device as usize).ok_or(Status::INVALID_DEVICE)?.failure.map_or(Ok(()), Err)
    }

    pub(crate) fn poison(&mut self, device: u32, status: Status) {
        let Some(entry) = self.devices.get_mut(device as usize) else { return };
        entry.failure.get_or_insert(status);
        // Nothing queued there will touch memory any more, so none of it is in flight.
        let end = self.device_marker(device);
        self.observe(&end);
    }

    pub(crate) fn site(&self) -> Site {
        Site::capture(self.options.checker && self.options.call_sites)
    }

    /// Notes that the program now owns `resource`.
    pub(crate) fn opened(&mut self, resource: Resource, device: u32, bytes: u64) {
        self.ledger.open(resource, device, bytes, self.site());
    }

    /// Reports a bug whose only party is the present call.
    pub(crate) fn report(&mut self, kind: ReportKind, summary: String) {
        self.reports.add(Report::new(kind, summary).with(self.call.method(), &self.site()));
    }

    /// Reports that the present call names something dead, and hands `status` back.
    pub(crate) fn not_live(&mut self, what: &str, handle: u64, status: Status) -> Status {
        self.report(ReportKind::InvalidHandle, format!("{handle:#x} is not a live {what}"));
        status
    }

    /// Finishes every operation that needs no step of the schedule.
    pub(crate) fn settle(&mut self) {
        while let Some(work) = self.queues.pop_automatic().or_else(|| self.pop_word_wait()) {
            match work {
                Work::Stamp(time) => _ = time.set(Instant::now()),
                Work::Free(address) => self.finish_free(address),
                _ => {}
            }
        }
    }
}

/// `Ok` if `condition` holds.
pub(crate) fn require(condition: bool, otherwise: Status) -> Outcome<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}
