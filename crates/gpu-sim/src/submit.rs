//! Enqueuing work that touches memory: translate its addresses, check it, queue it.

use std::borrow::Cow;

use gpu_sys::{Address, Location, MemoryKind, Status};

use crate::Access;
use crate::check::{Actor, Checker};
use crate::execute::{Action, Body, HostCall, Task, Verdict};
use crate::memory::{Extent, Reach};
use crate::queue::{StreamId, Work};
use crate::state::{Outcome, State, require};

impl State {
    /// A copy of pageable memory is as asynchronous as any other. CUDA may block or stage it but
    /// promises neither, and a program that is right here is right either way.
    pub(crate) fn copy(
        &mut self,
        stream: StreamId,
        to: Address,
        from: Address,
        bytes: usize,
    ) -> Outcome<()> {
        let accesses = [Access::read(from, bytes), Access::write(to, bytes)];
        self.transfer(stream, "copy", &accesses, Reach::Copy, Action::Copy)
    }

    pub(crate) fn fill(
        &mut self,
        stream: StreamId,
        to: Address,
        value: u8,
        bytes: usize,
    ) -> Outcome<()> {
        self.transfer(stream, "fill", &[Access::write(to, bytes)], Reach::Fill, Action::Fill(value))
    }

    pub(crate) fn launch(&mut self, stream: StreamId, name: &str, accesses: &[Access], body: Body) {
        self.checker.iter_mut().for_each(|checker| checker.holders.note_launch());
        let actor = self.actor(format!("kernel `{name}`"), Some(stream));
        let action = Action::Kernel(body, actor.name.to_string(), actor.site.clone());
        self.device_code(stream, actor, accesses, action);
    }

    /// Work whose bad addresses show only when it runs.
    pub(crate) fn device_code(
        &mut self,
        stream: StreamId,
        actor: Actor,
        accesses: &[Access],
        action: Action,
    ) {
        let pageable = self.properties(stream.device).pageable_memory_access;
        let reach = Reach::Kernel { device: stream.device, pageable };
        match self.translate(&actor, accesses, reach) {
            Some(extents) => self.submit(stream, actor, extents, action),
            None => self.push_task(stream, action, Vec::new(), Verdict::Fault),
        }
    }

    pub(crate) fn host_function(&mut self, stream: StreamId, call: HostCall) {
        let action = Action::Host(call, self.marker(stream).clock);
        self.push_task(stream, action, Vec::new(), Verdict::Run);
    }

    /// Checks a hint about managed memory. Following it would change no result.
    pub(crate) fn hint(&self, address: Address, bytes: usize, at: Option<Location>) -> Outcome<()> {
        let managed = self.memory.kind_of(address, bytes as u64) == Some(MemoryKind::Managed);
        require(managed && bytes > 0, Status::INVALID_VALUE)?;
        let Some(Location::Device(device)) = at else { return Ok(()) };
        let device = self.devices.get(device as usize).ok_or(Status::INVALID_DEVICE)?;
        require(device.properties.concurrent_managed_access, Status::INVALID_DEVICE)
    }

    pub(crate) fn prefetch(&mut self, stream: StreamId) -> Outcome<()> {
        // Wherever the memory is to go.
        require(self.properties(stream.device).concurrent_managed_access, Status::INVALID_DEVICE)?;
        self.push_task(stream, Action::Nothing, Vec::new(), Verdict::Run);
        Ok(())
    }

    /// The present call, as a report would name it.
    pub(crate) fn actor(
        &self,
        name: impl Into<Cow<'static, str>>,
        stream: Option<StreamId>,
    ) -> Actor {
        Actor { name: name.into(), stream, site: self.site() }
    }

    /// Finds the memory behind each access, or reports the first that has none.
    pub(crate) fn translate(
        &mut self,
        actor: &Actor,
        accesses: &[Access],
        reach: Reach,
    ) -> Option<Vec<Extent>> {
        let one = |&access| {
            let found = self.memory.translate(access, reach);
            found.map_err(|report| report.with(format_args!("{actor} {access}"), &actor.site))
        };
        let extents: Result<_, _> = accesses.iter().map(one).collect();
        extents.map_err(|report| self.reports.add(report)).ok()
    }

    /// Work whose addresses the driver checks in the call.
    pub(crate) fn transfer(
        &mut self,
        stream: StreamId,
        name: &'static str,
        accesses: &[Access],
        reach: Reach,
        action: Action,
    ) -> Outcome<()> {
        if accesses.iter().any(|access| access.bytes > 0) {
            let actor = self.actor(name, Some(stream));
            let extents = self.translate(&actor, accesses, reach).ok_or(Status::INVALID_VALUE)?;
            if matches!(action, Action::Copy)
                && let Err(report) = extents
                    .chunks(2)
                    .try_for_each(|pair| self.memory.check_route(&pair[0], &pair[1]))
            {
                self.reports.add(report.with(&actor, &actor.site));
                return Err(Status::INVALID_VALUE);
            }
            self.submit(stream, actor, extents, action);
        }
        Ok(())
    }

    fn submit(&mut self, stream: StreamId, actor: Actor, extents: Vec<Extent>, action: Action) {
        self.order_defaults(stream);
        let check = |c: &mut Checker| c.work(stream, actor, &extents, &mut self.reports);
        let valid = self.checker.as_mut().is_none_or(check);
        self.push_task(stream, action, extents, if valid { Verdict::Run } else { Verdict::Skip });
    }

    pub(crate) fn push_task(
        &mut self,
        stream: StreamId,
        action: Action,
        extents: Vec<Extent>,
        verdict: Verdict,
    ) {
        let regions = extents.iter().flat_map(Extent::regions).collect();
        self.enqueue(stream, Work::Task(Task { action, extents, verdict }), regions);
    }
}
