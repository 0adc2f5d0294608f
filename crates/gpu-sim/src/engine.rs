//! The lock, and the frame around every driver call.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpu_sys::{DriverError, DriverResult, RawStream, Status};

use crate::call::Call;
use crate::execute::in_callback;
use crate::ledger::Resource;
use crate::queue::StreamId;
use crate::state::{Outcome, State};
use crate::stream::Marker;
use crate::{ReportKind, Sim};

pub(crate) type Locked<'a> = MutexGuard<'a, State>;

/// What a simulator shares with its workers and holds.
pub(crate) struct Engine {
    state: Mutex<State>,
    /// Wakes synchronizing threads.
    pub(crate) progress: Condvar,
    /// Wakes idle workers.
    pub(crate) work: Condvar,
}

impl Engine {
    pub(crate) fn new(state: State) -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(state), progress: Condvar::new(), work: Condvar::new() })
    }

    /// The user's code never runs under this lock, not even its destructors.
    pub(crate) fn lock(&self) -> Locked<'_> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a call. `excuse` runs if it is an injected failure.
    pub(crate) fn enter(
        self: &Arc<Self>,
        call: Call,
        device: u32,
        excuse: impl FnOnce(&mut State),
    ) -> Outcome<Locked<'_>> {
        let mut state = self.lock();
        let injected = state.faults.count(call);
        if in_callback() {
            state.call = call;
            let summary = "work that runs on a stream may not call the driver".to_owned();
            state.report(ReportKind::CallInHostFunction, summary);
            return Err(Status::NOT_PERMITTED);
        }
        if let Some(status) = injected {
            excuse(&mut state);
            return Err(status);
        }
        // The host writes words and closes descriptors without a call.
        if state.words.has_waits() {
            self.advance(&mut state);
        }
        #[cfg(unix)]
        state.release_closed_exports();
        state = self.drift(state, call);
        while call.queues_work()
            && state.devices.get(device as usize).is_some_and(|d| d.draining > 0)
        {
            state = self.sleep(state, Duration::from_secs(3600));
        }
        if let Some(device) = state.devices.get_mut(device as usize) {
            device.active |= call.makes_context();
        }
        state.call = call;
        match state.health(device) {
            Err(status) if call.needs_context() || device as usize >= state.devices.len() => {
                Err(status)
            }
            _ => state.graphs.admit(call).map(|()| state),
        }
    }

    /// A call that does not block.
    pub(crate) fn call<T>(
        self: &Arc<Self>,
        call: Call,
        device: u32,
        body: impl FnOnce(&mut State) -> Outcome<T>,
    ) -> DriverResult<T> {
        self.release(call, device, |_| {}, body)
    }

    /// A call that gives something back. If it is made to fail, `excuse` takes that off the ledger.
    pub(crate) fn release<T>(
        self: &Arc<Self>,
        call: Call,
        device: u32,
        excuse: impl FnOnce(&mut State),
        body: impl FnOnce(&mut State) -> Outcome<T>,
    ) -> DriverResult<T> {
        named(call, || {
            let mut state = self.enter(call, device, excuse)?;
            let outcome = body(&mut state);
            if !call.only_asks() {
                self.advance(&mut state);
            }
            outcome
        })
    }

    /// What the driver does before it gives up pinned memory, if the simulator was built to: waits
    /// for all the work of `device` and lets no more be queued. CUDA does not promise this wait,
    /// so it orders nothing in the checker's eyes.
    pub(crate) fn drain_for_host_free<'a>(
        self: &'a Arc<Self>,
        mut state: Locked<'a>,
        device: u32,
    ) -> Outcome<Locked<'a>> {
        if !state.options.blocking_host_frees {
            return Ok(state);
        }
        state.devices[device as usize].draining += 1;
        let ends = state.device_marker(device).points;
        let (mut state, outcome) = match self.block(state, Some(device), &ends) {
            Ok(state) => (state, Ok(())),
            Err(status) => (self.lock(), Err(status)),
        };
        state.devices[device as usize].draining -= 1;
        self.advance(&mut state);
        outcome.map(|()| state)
    }

    /// A call that blocks until the marker that `target` picks is complete.
    pub(crate) fn synchronize(
        self: &Arc<Self>,
        call: Call,
        device: u32,
        target: impl FnOnce(&mut State) -> Outcome<Marker>,
    ) -> DriverResult<()> {
        named(call, || {
            let mut state = self.enter(call, device, |_| {})?;
            let marker = target(&mut state)?;
            let mut state = self.block(state, Some(device), &marker.points)?;
            state.observe(&marker);
            state.memory.shrink_pools(device);
            Ok(())
        })
    }
}

/// Puts the call's name on its failure.
pub(crate) fn named<T>(call: Call, body: impl FnOnce() -> Outcome<T>) -> DriverResult<T> {
    body().map_err(|status| DriverError::new(call.cuda(), status))
}

impl Sim {
    /// A call that does not block, on the stream that a handle names.
    pub(crate) fn on_stream<T>(
        &self,
        call: Call,
        device: u32,
        stream: RawStream,
        body: impl FnOnce(&mut State, StreamId) -> Outcome<T>,
    ) -> DriverResult<T> {
        self.engine.call(call, device, |state| {
            let stream = state.stream(device, stream)?;
            body(state, stream)
        })
    }
}

/// What an injected failure of a call that frees `resource` does.
pub(crate) fn excuse(resource: Resource) -> impl FnOnce(&mut State) {
    move |state| state.ledger.close(resource)
}
