//! Letting threads take turns at a context's handles and workspace.
//!
//! One lock covers them all, and its holder may take it again. With a lock for each, a thread that
//! has the workspace and wants a handle would deadlock with one that has them the other way round.

use gpu_core::internal::not_forked;
use parking_lot::{Mutex, MutexGuard, ReentrantMutex, ReentrantMutexGuard};

use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct Turn(ReentrantMutex<()>);

/// One thing that is locked only within a turn.
pub(crate) struct Held<'a, T> {
    pub(crate) value: MutexGuard<'a, T>,
    _turn: ReentrantMutexGuard<'a, ()>,
}

impl Turn {
    /// Waits for this thread's turn, and locks `slot`, which is called `what`.
    pub(crate) fn hold<'a, T>(
        &'a self,
        slot: &'a Mutex<T>,
        what: &'static str,
    ) -> Result<Held<'a, T>> {
        not_forked()?;
        let turn = self.0.lock();
        Ok(Held { value: slot.try_lock().ok_or(Error::Reentered { what })?, _turn: turn })
    }

    pub(crate) fn is_mine(&self) -> bool {
        self.0.is_owned_by_current_thread()
    }
}
