//! The simulator itself, and collecting its findings.

use std::fmt;
use std::sync::Arc;

use gpu_sys::Properties;

use crate::builder::Options;
use crate::engine::Engine;
use crate::execute::in_callback;
use crate::state::State;
use crate::{Builder, Report};

/// A simulated machine with its driver. Simulators share nothing, so each test can have its own.
///
/// Dropping it discards work that has not started and frees all its memory.
pub struct Sim {
    pub(crate) engine: Arc<Engine>,
    pub(crate) options: Options,
    pub(crate) device_count: u32,
}

impl Sim {
    /// One device like an 80 GiB H100, with work run in the background and the checker on.
    pub fn new() -> Arc<Self> {
        Self::builder().build()
    }

    /// Starts from the choices of [`new`](Self::new).
    pub fn builder<'a>() -> Builder<'a> {
        Builder::new()
    }

    pub(crate) fn start(options: Options, devices: Vec<Properties>) -> Self {
        let device_count = devices.len() as u32;
        Self { engine: Engine::new(State::new(options.clone(), devices)), options, device_count }
    }

    /// The bugs found so far, oldest first, up to 1000.
    pub fn reports(&self) -> Vec<Report> {
        self.engine.lock().reports.to_vec()
    }

    /// Lifts every hold, runs all queued work, and returns [`reports`](Self::reports) followed by
    /// a leak for each resource that is still live. Resources of a broken context are left out,
    /// since they cannot be freed. The simulator stays usable.
    #[must_use = "the reports are the result of the test"]
    pub fn finish(&self) -> Vec<Report> {
        let mut state = self.engine.lock();
        // Work that waited for itself would never end.
        if !in_callback() {
            state.queues.release_all();
            self.engine.advance(&mut state);
            let ends: Vec<_> = state.queues.ends().collect();
            state = self.engine.block(state, None, &ends).unwrap_or_else(|_| self.engine.lock());
        }
        let works = |device| state.health(device).is_ok();
        let mut reports = state.reports.to_vec();
        reports.extend(state.checker.iter().flat_map(|checker| checker.blocks.leaks(works)));
        reports.extend(state.ledger.leaks(works));
        reports
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        // Workers are not joined: one may be blocked in the user's code, or be this very thread.
        let mut state = self.engine.lock();
        state.scheduler.closed = true;
        for device in 0..self.device_count {
            state.poison(device, gpu_sys::Status::DEINITIALIZED);
        }
        // A queued closure may own a hold, which owns the engine.
        state.words = Default::default();
        let queues = (std::mem::take(&mut state.queues), std::mem::take(&mut state.graphs));
        self.engine.work.notify_all();
        drop(state);
        drop(queues);
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim")
            .field("devices", &self.device_count)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
