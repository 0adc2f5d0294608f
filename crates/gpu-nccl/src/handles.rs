//! NCCL's handles: forming them within a deadline, and letting them go.
//!
//! NCCL has two modes, and neither will do. A blocking call can wait for ever for another rank, and
//! a handle may not be aborted while a thread is inside it. A non-blocking handle can always be
//! aborted, but recent versions start a thread for each of its operations.
//!
//! So where every rank agrees to it, a non-blocking handle is formed, and from it a blocking
//! duplicate that shares its connections. Operations use the duplicate. The first stays idle as its
//! *guard*: aborting it is always allowed, and releases any thread or kernel in the duplicate.

use std::any::Any;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use gpu_core::Device;
use gpu_sys::nccl::{Membership, Progress, RawComm};

use crate::deadline::Deadline;
use crate::shared::{Identity, lock, nccl};
use crate::{Error, Result, UniqueId};

/// Where the handle comes from.
pub(crate) enum Origin {
    Id(UniqueId, Deadline),
    Owned(RawComm),
    Borrowed(RawComm, Box<dyn Any + Send + Sync>),
}

pub(crate) struct Handles {
    device: Device,
    pub(crate) raw: RawComm,
    pub(crate) guard: Option<RawComm>,
    pub(crate) owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Handles {
    /// Runs on the watchdog's thread, because an unfinished call may point into its thread's data.
    pub(crate) fn form(who: &Identity, origin: Origin) -> Result<Self> {
        let plain = |raw, owner| Self { device: who.device.clone(), raw, guard: None, owner };
        let (id, deadline) = match origin {
            Origin::Id(id, deadline) => (id, deadline),
            Origin::Owned(raw) => return Ok(plain(raw, None)),
            Origin::Borrowed(raw, owner) => return Ok(plain(raw, Some(owner))),
        };
        let nccl = nccl(&who.device)?;
        let first = nccl.comm_init(id.as_bytes(), who.place)?;
        let finish = || loop {
            // SAFETY: only this thread knows the handle.
            if unsafe { nccl.comm_poll(first) }? == Progress::Done {
                return Ok(());
            } else if deadline.has_passed() {
                let Membership { rank, size, .. } = who.place;
                return Err(Error::JoinTimeout { rank, size, waited: deadline.waited() });
            }
            deadline.pause();
        };
        let child = AtomicUsize::new(0);
        let formed = finish().and_then(|()| {
            if who.options.uniform == Some(true) {
                // SAFETY: the handle is live and done, and `child` outlives its poll or its abort.
                unsafe { nccl.comm_duplicate(first, who.place, &child) }?;
                finish()?;
            }
            Ok(())
        });
        let child = || Some(child.load(Ordering::Acquire)).filter(|&raw| raw != 0).map(RawComm);
        if let Err(error) = formed {
            // The child is read only after the first abort, which stops the thread that writes it.
            for raw in std::iter::once(first).chain(std::iter::once_with(child).flatten()) {
                // SAFETY: only this thread knows the handle, and this is its last use.
                warn(unsafe { nccl.comm_abort(who.place.device, raw) }.map_err(Error::from));
            }
            return Err(error);
        }
        Ok(match child() {
            Some(raw) => Self { guard: Some(first), ..plain(raw, None) },
            None => plain(first, None),
        })
    }

    /// Ends them at once. `turn` is what a thread holds while it is inside `raw`.
    pub(crate) fn abort(self, turn: &Mutex<()>) {
        let abort = |raw| -> Result<()> {
            // SAFETY: nobody else uses the guard, and `raw` is used only with the turn.
            Ok(unsafe { nccl(&self.device)?.comm_abort(self.device.ordinal(), raw) }?)
        };
        self.guard.into_iter().for_each(|guard| warn(abort(guard)));
        // Whoever takes the turn after this finds the log closed.
        drop(lock(turn));
        if self.owner.is_none() {
            warn(abort(self.raw));
        }
    }

    /// Ends them in good order, so that data still on its way out arrives.
    pub(crate) fn destroy(self, turn: &Mutex<()>) {
        let destroy = |raw| -> Result<()> {
            // SAFETY: as in an abort.
            Ok(unsafe { nccl(&self.device)?.comm_destroy(self.device.ordinal(), raw) }?)
        };
        drop(lock(turn));
        if self.owner.is_none() {
            [self.raw].into_iter().chain(self.guard).for_each(|raw| warn(destroy(raw)));
        }
    }
}

/// For a step of cleaning up, which nobody can retry.
pub(crate) fn warn(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "leaking part of a communicator");
    }
}
