//! What every use of a region's memory passes: the check that it is awake.

use std::sync::Arc;
use std::time::Duration;

use gpu_core::internal::{Backoff, Permit, Permits};
use gpu_core::{Error, Result};

use crate::sync::Mutex;

/// How long a sleep waits for other threads to queue the work that they have declared.
const PATIENCE: Duration = Duration::from_secs(2);
const BACKOFF: Backoff = Backoff::sleeping(8, Duration::from_micros(20), Duration::from_millis(2));

/// Open while its region is awake.
#[derive(Debug)]
pub(crate) struct Gate {
    pub(crate) name: Arc<str>,
    state: Mutex<State>,
    permits: Permits,
}

#[derive(Debug, Default)]
struct State {
    closed: bool,
    /// A write or an allocation has been let through since a sleep last asked.
    written: bool,
}

impl Gate {
    pub(super) fn new(name: &str) -> Arc<Self> {
        Arc::new(Self { name: name.into(), state: Mutex::default(), permits: Permits::default() })
    }

    /// Lets one use through. The region stays awake until the permit is dropped.
    pub(crate) fn admit(&self, writes: bool) -> Result<Permit> {
        let mut state = self.state.lock()?;
        if state.closed {
            return Err(Error::Asleep { region: self.name.clone() });
        }
        state.written |= writes;
        Ok(self.permits.issue())
    }

    pub(super) fn set_closed(&self, closed: bool) -> Result<()> {
        self.state.lock().map(|mut state| state.closed = closed)
    }

    /// A forked child can use none of the memory either.
    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().map_or(true, |state| state.closed)
    }

    pub(super) fn is_written(&self) -> Result<bool> {
        Ok(self.state.lock()?.written)
    }

    pub(super) fn take_written(&self) -> Result<bool> {
        Ok(std::mem::take(&mut self.state.lock()?.written))
    }

    pub(super) fn has_open_uses(&self) -> bool {
        self.permits.outstanding() > 0
    }

    /// Blocks until the uses that were let through before it closed have queued their work. The wait is
    /// bounded, since a permit may be the caller's own, or forgotten.
    pub(super) fn drain(&self) -> Result<()> {
        let mut polling = BACKOFF.start();
        loop {
            match self.permits.outstanding() {
                0 => return Ok(()),
                uses if polling.waited() >= PATIENCE => {
                    return Err(Error::RegionInUse { region: self.name.clone(), uses });
                }
                _ => polling.pause(),
            }
        }
    }
}
