//! What a communicator's handles, its work and its watchdog have in common.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use gpu_core::Device;
use gpu_core::internal::not_forked;
use gpu_sys::nccl::{Collectives, Membership, RawComm};

use crate::log::{Log, Stage, Ticket};
use crate::scratch::Scratch;
use crate::{Builder, Cause, Dump, Error, Failure, OperationState, Result, UniqueId, dump};

/// Who a rank is. Fixed before the communicator forms.
pub(crate) struct Identity {
    pub(crate) device: Device,
    pub(crate) place: Membership,
    pub(crate) id: Option<UniqueId>,
    /// Each rank's number in the job.
    pub(crate) members: Vec<u32>,
    pub(crate) options: Builder,
}

pub(crate) struct Shared {
    pub(crate) who: Identity,
    pub(crate) raw: RawComm,
    /// Whether `raw` is a blocking duplicate, which the watchdog can interrupt.
    pub(crate) duplicate: bool,
    pub(crate) borrowed: bool,
    /// The watchdog owns it, because freeing it may block.
    pub(crate) scratch: Weak<Scratch>,
    /// Whether any graph has captured an operation.
    pub(crate) captured: AtomicBool,
    /// The right to use `raw`. It is live for a holder who then finds the log open, because the
    /// watchdog closes the log before it takes this to release the handle.
    pub(crate) turn: Mutex<()>,
    pub(crate) log: Mutex<Log>,
    /// Signals a failure or a new stage.
    pub(crate) changed: Condvar,
}

/// Nothing here leaves its data broken if it panics, so poison means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub(crate) fn nccl(device: &Device) -> Result<&dyn Collectives> {
    Ok(device.driver()?.collectives()?)
}

impl Shared {
    #[inline]
    pub(crate) fn log(&self) -> MutexGuard<'_, Log> {
        lock(&self.log)
    }

    /// Whether the ticket's work has finished, with its result.
    pub(crate) fn is_complete(&self, ticket: &Ticket) -> Result<bool> {
        if ticket.is_complete() {
            return Ok(true);
        }
        not_forked()?;
        match ticket.event.get().map_or(Ok(false), |event| event.is_complete()) {
            Ok(true) => return self.log().complete(ticket).map(|()| true),
            Ok(false) => {}
            Err(error) => _ = self.fail(Cause::Core(error)),
        }
        // Another thread may have seen it finish just before a failure.
        let log = self.log();
        if ticket.is_complete() { Ok(true) } else { log.expect_sound().map(|()| false) }
    }

    /// Notes every operation that has finished by now.
    pub(crate) fn reap(&self) {
        let waiting = self.log().pending.len();
        for _ in 0..waiting {
            let oldest = self.log().pending.front().map(|(_, ticket)| ticket.clone());
            if !oldest.is_some_and(|ticket| self.is_complete(&ticket).unwrap_or(false)) {
                break;
            }
        }
    }

    /// Ends the communicator, unless something already has, and gives the error for that.
    pub(crate) fn fail(&self, cause: Cause) -> Error {
        let mut log = self.log();
        if let Err(earlier) = log.expect_sound() {
            return earlier;
        }
        let failure = Arc::new(Failure { dump: self.dump(&log, Some(&cause)), cause });
        log.failure = Some(failure.clone());
        let sleepers = std::mem::take(&mut log.sleepers);
        drop(log);
        self.changed.notify_all();
        tracing::error!(%failure, "a communicator has failed");
        for (_, waker) in sleepers {
            // This may be the watchdog, which must live to abort whatever an executor does.
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        Error::Failed(failure)
    }

    pub(crate) fn dump(&self, log: &Log, cause: Option<&Cause>) -> Dump {
        if let Some(failure) = &log.failure {
            return failure.dump.clone();
        }
        let state = cause.map_or(OperationState::Queued, |_| OperationState::Aborted);
        Dump {
            version: dump::VERSION,
            name: self.who.options.name.clone(),
            communicator: self.who.id.map(|id| id.fingerprint()).unwrap_or_default(),
            rank: self.who.place.rank,
            size: self.who.place.size,
            failure: cause.map(Cause::to_string),
            collectives: log.collectives,
            sent: log.sent.clone(),
            received: log.received.clone(),
            operations: log.operations(state),
        }
    }

    pub(crate) fn advance(&self, stage: Stage) {
        let mut log = self.log();
        log.stage = log.stage.max(stage);
        self.changed.notify_all();
    }

    /// Blocks until `stage`, and says whether it came within `limit`.
    pub(crate) fn reaches(&self, stage: Stage, limit: Duration) -> bool {
        let waited = self.changed.wait_timeout_while(self.log(), limit, |log| log.stage < stage);
        waited.unwrap_or_else(PoisonError::into_inner).0.stage >= stage
    }
}
