//! A time by which something must have happened.

use std::time::{Duration, Instant};

/// It keeps the start and the length apart, so that no length can overflow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    pub(crate) fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    pub(crate) fn waited(self) -> Duration {
        self.start.elapsed()
    }

    pub(crate) fn left(self) -> Duration {
        self.allowed.saturating_sub(self.waited())
    }

    pub(crate) fn has_passed(self) -> bool {
        self.left().is_zero()
    }

    /// Rests between two polls, for longer the longer the wait has been.
    pub(crate) fn pause(self) {
        match self.waited() {
            // The shortest sleep would double the cost of a call that NCCL makes on a thread.
            waited if waited < Duration::from_micros(300) => std::thread::yield_now(),
            waited => std::thread::sleep((waited / 16).min(Duration::from_millis(100))),
        }
    }
}
