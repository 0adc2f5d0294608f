//! Buffers that NCCL knows in advance.

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use gpu_alloc::{AsView, AsViewMut, Buffer, OnDevice, Pod, View, ViewMut};
use gpu_core::internal::not_forked;
use gpu_sys::nccl::RawRegistration;

use crate::handles::warn;
use crate::log::Stage;
use crate::shared::{Shared, lock, nccl};
use crate::{Communicator, Error, Result};

/// A buffer that is registered with a communicator. It is used as any other.
///
/// After a drop, the memory is freed once the operations queued so far have finished. If a graph
/// has captured any of the communicator's, it is freed with the communicator.
pub struct Registered<T: Pod + Send + Sync> {
    /// Taken only by the drop.
    buffer: std::mem::ManuallyDrop<Buffer<T>>,
    shared: Arc<Shared>,
    handle: RawRegistration,
}

/// A registration that waits to be undone.
pub(crate) struct Retired {
    handle: RawRegistration,
    /// How many operations must have finished first.
    after: u64,
    _buffer: Box<dyn Any + Send>,
}

impl Communicator {
    /// Registers a buffer, which lets NCCL skip a copy on links that can reach it directly. Every
    /// rank should register the buffers of the same operations. It needs NCCL 2.19.
    ///
    /// On an error the buffer is freed.
    pub fn register<T: Pod + Send + Sync>(&self, buffer: Buffer<T>) -> Result<Registered<T>> {
        not_forked()?;
        let (shared, device) = (self.shared(), self.device());
        buffer.device().expect_same(device, "buffer")?;
        if buffer.is_empty() {
            return Err(Error::Invalid { reason: "an empty buffer cannot be registered" });
        } else if shared.borrowed {
            // Its owner could go on using a registration whose memory we had freed.
            return Err(Error::Invalid {
                reason: "a borrowed communicator cannot register buffers",
            });
        }
        let _turn = lock(&shared.turn);
        shared.log().expect_open()?;
        // SAFETY: this thread has the turn and found the communicator open. The memory lives until
        // the registration is undone, or the communicator has gone.
        let handle = unsafe {
            nccl(device)?.comm_register(
                device.ordinal(),
                self.raw(),
                buffer.address(),
                buffer.bytes(),
            )
        }?;
        Ok(Registered {
            buffer: std::mem::ManuallyDrop::new(buffer),
            shared: shared.clone(),
            handle,
        })
    }
}

impl Shared {
    /// Undoes the registrations that nothing uses any more. For the watchdog.
    pub(crate) fn deregister_retired(&self) {
        if self.log().retired.is_empty() {
            return;
        }
        let Ok(turn) = self.turn.try_lock() else { return };
        let mut log = self.log();
        if self.captured.load(SeqCst) || log.failure.is_some() {
            return;
        }
        let passed = log.passed;
        let due: Vec<_> = log.retired.extract_if(.., |retired| retired.after <= passed).collect();
        drop(log);
        let device = &self.who.device;
        for Retired { handle, .. } in &due {
            let undo = || {
                // SAFETY: the watchdog has the turn and has not released the handle.
                Ok(unsafe { nccl(device)?.comm_deregister(device.ordinal(), self.raw, *handle) }?)
            };
            warn(undo());
        }
        drop(turn);
        if due.is_empty() {
            return;
        }
        // A free may wait for a stream that only the watchdog can release.
        let device = device.clone();
        let freeing = thread::Builder::new().name("gpu-nccl-free".into()).spawn(move || {
            warn(device.relax_thread().map_err(Error::from));
            drop(due);
        });
        let mut log = self.log();
        log.freeing.retain(|thread| !thread.is_finished());
        log.freeing.extend(freeing);
    }
}

impl<T: Pod + Send + Sync> Registered<T> {
    /// As [`Buffer::hand_off`].
    pub fn hand_off(&mut self) -> Result<()> {
        Ok(self.buffer.hand_off()?)
    }
}

impl<T: Pod + Send + Sync> Drop for Registered<T> {
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let buffer = Box::new(unsafe { std::mem::ManuallyDrop::take(&mut self.buffer) });
        if not_forked().is_ok() {
            let mut log = self.shared.log();
            if log.stage < Stage::Released {
                let after = log.passed + log.pending.len() as u64;
                log.retired.push(Retired { handle: self.handle, after, _buffer: buffer });
            }
        }
    }
}

impl<T: Pod + Send + Sync> Deref for Registered<T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.buffer
    }
}

impl<T: Pod + Send + Sync> AsView<T> for Registered<T> {
    type Kind = OnDevice;

    fn as_view(&self) -> View<'_, T> {
        self.buffer.as_view()
    }
}

/// There is no `DerefMut`, which would let the buffer be swapped for another.
impl<T: Pod + Send + Sync> AsViewMut<T> for Registered<T> {
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        self.buffer.as_view_mut()
    }
}

impl<T: Pod + Send + Sync> fmt::Debug for Registered<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registered").field(&*self.buffer).finish()
    }
}
