//! Buffers that NCCL knows in advance.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use gpu_alloc::{AsView, AsViewMut, Buffer, OnDevice, Pod, View, ViewMut};
use gpu_core::internal::{lock, not_forked};
use gpu_sys::Address;
use gpu_sys::nccl::RawRegistration;

use super::expect_registering;
use crate::state::{DroppedRegistration, RankState, Stage, allocation_at, nccl};
use crate::{Communicator, Error, Result};

/// A buffer that is registered with a communicator. It is used as any other.
///
/// After a drop, the memory is freed once the operations queued so far have finished. If a graph
/// has captured any of the communicator's, it is freed with the communicator.
pub struct Registered<T: Pod + Send + Sync> {
    /// Taken only by the drop.
    buffer: std::mem::ManuallyDrop<Buffer<T>>,
    state: Arc<RankState>,
    /// None if NCCL was not told of it.
    handle: Option<RawRegistration>,
}

impl Communicator {
    /// Registers a buffer, which lets NCCL skip a copy on links that can reach it directly. Every
    /// rank should register the buffers of the same operations. It needs NCCL 2.19.
    ///
    /// A buffer on mapped pages, such as a [`Heap`](crate::Heap)'s, is accepted but not passed on to
    /// NCCL, which cannot share those pages and in some versions corrupts memory or hangs by trying.
    /// Take it from [`registered_memory`](Self::registered_memory) to get the gain.
    ///
    /// On an error the buffer is freed.
    pub fn register<T: Pod + Send + Sync>(&self, buffer: Buffer<T>) -> Result<Registered<T>> {
        not_forked()?;
        let (state, device) = (self.state(), self.device());
        buffer.device().expect_same(device, "buffer")?;
        if buffer.is_empty() {
            return Err(Error::Invalid { reason: "an empty buffer cannot be registered" });
        }
        expect_registering(state)?;
        // The rule must not depend on where a buffer lies, since all ranks must register or none.
        let at_risk = buffer.may_be_remapped()?
            || self.size() > 1
                && allocation_at(device, buffer.address())?.is_some_and(|at| at.mapped);
        // SAFETY: the memory lives until the registration is undone, or the communicator has gone.
        let register = || unsafe { register(state, buffer.address(), buffer.bytes()) };
        let handle = (!at_risk).then(register).transpose()?;
        Ok(Registered { buffer: std::mem::ManuallyDrop::new(buffer), state: state.clone(), handle })
    }
}

/// # Safety
///
/// The memory must live until the registration is undone, or the communicator has gone.
pub(super) unsafe fn register(
    state: &RankState,
    address: Address,
    bytes: usize,
) -> Result<RawRegistration> {
    let (_locked, device) = (lock(&state.handle_lock), &state.identity.device);
    state.log().expect_open()?;
    // SAFETY: this thread holds the handle lock and found the communicator open.
    Ok(unsafe { nccl(device)?.comm_register(device.ordinal(), state.raw, address, bytes) }?)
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
        if self.handle.is_some() && not_forked().is_ok() {
            let mut log = self.state.log();
            if log.stage < Stage::Released {
                let after = log.finished_count + log.pending.len() as u64;
                log.dropped.push(DroppedRegistration {
                    handle: self.handle,
                    after,
                    _buffer: buffer,
                });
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
