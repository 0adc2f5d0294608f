//! Keeping waits for a whole device away from the captures on it, which they would spoil.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use gpu_sys::Driver;

use crate::blocking::BlockingStreams;
use crate::foreign::{Deferred, Watched};
use crate::internal::lock;
use crate::reclaim::Caches;
use crate::{Device, GraphError, Result};

/// How long a capture lets running jobs finish. They may be waiting for work that needs this thread.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Gate {
    state: Mutex<State>,
    quiet: Condvar,
    pub(crate) watched: Watched,
    pub(crate) deferred: Deferred,
    pub(crate) blocking: BlockingStreams,
    pub(crate) caches: Caches,
}

#[derive(Default)]
struct State {
    captures: usize,
    jobs: usize,
    /// The jobs that wait for those captures.
    waiting: Vec<Box<dyn FnOnce() + Send>>,
}

impl Gate {
    pub(crate) fn new(driver: &Arc<dyn Driver>) -> Self {
        let (state, quiet, deferred, blocking, caches) = Default::default();
        Self { state, quiet, watched: Watched::new(driver), deferred, blocking, caches }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Counts a job as running, or gives the lock back if a capture is under way.
    fn admit(&self) -> Result<Running<'_>, MutexGuard<'_, State>> {
        let mut state = self.lock();
        if state.captures > 0 {
            return Err(state);
        }
        state.jobs += 1;
        Ok(Running(self))
    }

    fn run(&self, job: Box<dyn FnOnce() + Send>) {
        match self.admit() {
            Ok(_running) => job(),
            Err(mut state) => state.waiting.push(job),
        }
    }
}

struct Running<'a>(&'a Gate);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.lock().jobs -= 1;
        self.0.quiet.notify_all();
    }
}

impl Device {
    /// Runs `job` now, or else on the thread that ends the last capture under way on this device.
    /// It is for cleanup that waits for the whole device, as destroying a library's handle does.
    ///
    /// If another library is capturing a stream that these crates have used, `job` is run by a later
    /// call that finds that capture over, such as a [`Stream::synchronize`](crate::Stream::synchronize).
    pub fn between_captures(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let device = self.clone();
        let checked = move || {
            if !device.has_foreign_capture() {
                return job();
            }
            // By then one of our own captures may be under way again.
            let later = device.clone();
            device.defer(None, Box::new(move || _ = later.between_captures(job)));
        };
        self.gate().map(|gate| gate.run(Box::new(checked)))
    }

    /// Runs `call`, which covers the whole device, and holds back captures that begin meanwhile. It
    /// fails instead while any thread is in [`Stream::capture`](crate::Stream::capture) here, or
    /// another library is capturing a stream that is watched.
    #[doc(hidden)]
    pub fn unless_capturing<T>(
        &self,
        what: &'static str,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let _running = self.gate()?.admit().map_err(|_| GraphError::DeviceCapturing { what })?;
        if self.has_foreign_capture() {
            return Err(GraphError::DeviceCapturing { what }.into());
        }
        call()
    }
}

/// Counts one capture as under way.
pub struct Underway(Arc<Gate>);

impl std::fmt::Debug for Underway {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Underway")
    }
}

impl Underway {
    /// Until the result is dropped, calls that cover the whole of `device` are refused or put off.
    pub fn on(device: &Device) -> Result<Self> {
        let gate = device.gate()?.clone();
        let mut state = gate.lock();
        state.captures += 1;
        drop(gate.quiet.wait_timeout_while(state, PATIENCE, |state| state.jobs > 0));
        Ok(Self(gate))
    }
}

impl Drop for Underway {
    fn drop(&mut self) {
        if !gpu_sys::fork::is_child() {
            let mut state = self.0.lock();
            state.captures -= 1;
            let waiting = std::mem::take(&mut state.waiting);
            drop(state);
            for job in waiting {
                // The job is another thread's, and its panic must not cost this one its graph.
                if catch_unwind(AssertUnwindSafe(|| self.0.run(job))).is_err() {
                    tracing::warn!("a job that waited for a capture has panicked");
                }
            }
        }
    }
}
