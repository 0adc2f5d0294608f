//! The thread that forms a communicator, watches it, and takes it down.
//!
//! Every NCCL call that could outlast a deadline is made here, so callers only ever wait for this
//! thread, and can stop doing so.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use gpu_core::internal::not_forked;
use gpu_sys::nccl::Membership;

use crate::deadline::Deadline;
use crate::handles::{Handles, Origin, warn};
use crate::log::{Log, Stage};
use crate::scratch::Scratch;
use crate::shared::{Identity, Shared, nccl};
use crate::{Cause, Communicator, CoreError, Error, OperationKind, Result};

pub(crate) const NAME: &str = "gpu-nccl-watchdog";
const TICK: Duration = Duration::from_millis(20);
/// The longest pause between a timeout and the abort.
const GRACE: Duration = Duration::from_secs(1);
/// How long past its deadline the thread may take to abort what it has half formed.
const MARGIN: Duration = Duration::from_secs(3);

/// A communicator that is forming.
pub(crate) struct Forming {
    result: Receiver<Result<Communicator>>,
    thread: thread::JoinHandle<()>,
    place: Membership,
    deadline: Deadline,
}

impl Forming {
    pub(crate) fn start(who: Identity, origin: Origin) -> Result<Self> {
        not_forked()?;
        let deadline = match origin {
            Origin::Id(_, deadline) => deadline,
            _ => who.options.join_deadline(),
        };
        let ((sender, result), place, name) = (channel(), who.place, NAME);
        let body = move || match Watchdog::form(who, origin) {
            Ok(watchdog) => {
                // If the caller has given up, the drop of the communicator closes it.
                let _ = sender.send(Ok(Communicator::wrap(watchdog.shared.clone())));
                drop(sender);
                watchdog.run();
            }
            Err(error) => _ = sender.send(Err(error)),
        };
        let spawned = thread::Builder::new().name(name.into()).spawn(body);
        let thread = spawned.map_err(|error| CoreError::Thread { name, error: Arc::new(error) })?;
        Ok(Self { result, thread, place, deadline })
    }

    pub(crate) fn finish(self) -> Result<Communicator> {
        // `NCCL_COMM_BLOCKING=1` can keep the thread from seeing its own deadline.
        let Ok(formed) = self.result.recv_timeout(self.deadline.left().saturating_add(MARGIN))
        else {
            let Membership { rank, size, .. } = self.place;
            return Err(Error::JoinTimeout { rank, size, waited: self.deadline.waited() });
        };
        formed.map(|comm| comm.watched_by(self.thread))
    }
}

struct Watchdog {
    shared: Arc<Shared>,
    handles: Handles,
    scratch: Arc<Scratch>,
}

impl Watchdog {
    fn form(who: Identity, origin: Origin) -> Result<Self> {
        // Queries from this thread must not spoil another library's capture.
        warn(who.device.relax_thread().map_err(Error::from));
        let (handles, turn) = (Handles::form(&who, origin)?, Mutex::new(()));
        let scratch = match Scratch::new(&who.device, who.place.size) {
            Ok(scratch) => Arc::new(scratch),
            Err(error) => {
                handles.abort(&turn);
                return Err(error);
            }
        };
        let shared = Arc::new(Shared {
            raw: handles.raw,
            duplicate: handles.guard.is_some(),
            borrowed: handles.owner.is_some(),
            scratch: Arc::downgrade(&scratch),
            captured: false.into(),
            turn,
            log: Mutex::new(Log::new(who.place.size)),
            changed: Condvar::new(),
            who,
        });
        Ok(Self { shared, handles, scratch })
    }

    fn run(self) {
        let Self { shared, handles, scratch } = self;
        let outcome = shared.watch();
        warn(shared.save_dump());
        if let Err(Error::Failed(failure)) = outcome {
            // An aborted kernel can feed its neighbours nonsense. Give those that wait for the same
            // operation time to reach their own timeouts, so that they do not take it for a result.
            if matches!(failure.cause, Cause::Timeout { .. }) {
                thread::sleep(GRACE.min(shared.who.options.timeout / 4));
            }
            handles.abort(&shared.turn);
        } else {
            shared.deregister_retired();
            handles.destroy(&shared.turn);
        }
        shared.advance(Stage::Released);

        // Aborted work may still be queued, and name the scratch memory.
        let unfinished = std::mem::take(&mut shared.log().pending);
        let on_scratch = |kind| matches!(kind, OperationKind::Barrier | OperationKind::Split);
        let drained = unfinished
            .into_iter()
            .filter(|(operation, _)| on_scratch(operation.kind))
            .all(|(_, ticket)| ticket.event.get().is_some_and(|event| event.synchronize().is_ok()));
        let retired = std::mem::take(&mut shared.log().retired);
        let idle = if drained { Ok(()) } else { shared.who.device.synchronize() };
        match idle {
            Ok(()) => drop((retired, scratch)),
            // As during a capture: nothing shows that the work has run, so the memory must stay.
            Err(error) => {
                warn(Err(error.into()));
                std::mem::forget((retired, scratch));
            }
        }
        let freeing = std::mem::take(&mut shared.log().freeing);
        freeing.into_iter().for_each(|thread| _ = thread.join());
        shared.advance(Stage::Gone);
    }
}

impl Shared {
    /// Returns when the communicator has failed, or has closed and finished its work.
    fn watch(&self) -> Result<()> {
        // The operation that is oldest, and since when. Its time starts when the one before it ends.
        let mut oldest: Option<(u64, Instant)> = None;
        loop {
            // First, so that work which ran on into a known error is not taken for a success.
            self.poll()?;
            self.reap();
            self.deregister_retired();
            let log = self.log();
            log.expect_sound()?;
            let closing = log.stage == Stage::Closing;
            if closing && log.pending.is_empty() && log.capturing.is_none() && log.replaying == 0 {
                return Ok(());
            }
            let same = oldest.filter(|&(passed, _)| passed == log.passed);
            oldest = log.pending.front().map(|_| same.unwrap_or((log.passed, Instant::now())));
            let queued =
                log.pending.front().zip(oldest).map(|(front, (_, since))| (&front.0, since));
            let timed =
                queued.into_iter().chain(log.capturing.as_ref().map(|(o, since)| (o, *since)));
            let mut timed = timed.map(|(operation, since)| (operation.clone(), since.elapsed()));
            if let Some((operation, waited)) = timed.find(|late| late.1 >= self.who.options.timeout)
            {
                drop(log);
                return Err(self.fail(Cause::Timeout { operation, waited }));
            }
            drop(self.changed.wait_timeout(log, if closing { TICK / 10 } else { TICK }));
        }
    }

    /// Looks for an error in NCCL's background work. A thread that has the turn finds it itself, or
    /// leaves it for the next look.
    fn poll(&self) -> Result<()> {
        let Ok(_turn) = self.turn.try_lock() else { return Ok(()) };
        self.log().expect_sound()?;
        // SAFETY: this thread has the turn, and is the one that releases the handle.
        let polled =
            nccl(&self.who.device).and_then(|nccl| Ok(unsafe { nccl.comm_poll(self.raw) }?));
        polled.map(drop).map_err(|error| self.fail(Cause::from(&error)))
    }

    fn save_dump(&self) -> Result<()> {
        let Some(folder) = &self.who.options.dump_folder else { return Ok(()) };
        let dump = self.dump(&self.log(), None);
        // An adopted communicator has no id, and the handle tells it from this process's others.
        let label = self.who.id.map_or(format!("raw{:x}", self.raw.0), |id| id.fingerprint());
        let path = folder.join(format!("{label}-rank{}.json", dump.rank));
        let written = fs::create_dir_all(folder).and_then(|()| fs::write(&path, dump.to_json()));
        Ok(written.map_err(|error| CoreError::io(path, error))?)
    }
}
