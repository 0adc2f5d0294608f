//! Making a device current for libraries, which work in the calling thread's context.

use std::cell::RefCell;
use std::marker::PhantomData;

use gpu_core::internal::twice;
use gpu_core::{Device, Result};

thread_local! {
    /// What this thread has pushed, and whether each is still wanted. Guards may be dropped in any
    /// order, but the driver's stack is popped only from the top.
    static PUSHED: RefCell<Vec<(Device, bool)>> = const { RefCell::new(Vec::new()) };
}

/// Keeps a device's context on this thread's stack.
pub(super) struct Current {
    device: Device,
    /// None while the thread is ending, when only nested scopes are left.
    position: Option<usize>,
    thread: PhantomData<*const ()>,
}

impl Current {
    pub(super) fn enter(device: &Device) -> Result<Self> {
        device.driver()?.context_push(device.ordinal())?;
        let position = PUSHED.try_with(|pushed| {
            let mut pushed = pushed.borrow_mut();
            pushed.push((device.clone(), true));
            pushed.len() - 1
        });
        Ok(Self { device: device.clone(), position: position.ok(), thread: PhantomData })
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        let unwound = self.position.and_then(|position| {
            let unwind = |pushed: &RefCell<Vec<(Device, bool)>>| {
                let mut pushed = pushed.borrow_mut();
                pushed[position].1 = false;
                while let Some((device, _)) = pushed.pop_if(|top| !top.1) {
                    pop(&device);
                }
            };
            PUSHED.try_with(unwind).ok()
        });
        unwound.unwrap_or_else(|| pop(&self.device));
    }
}

fn pop(device: &Device) {
    let attempt = || -> Result<()> {
        // SAFETY: the caller has found this device's push at the top of the stack.
        Ok(unsafe { device.driver()?.context_pop(device.ordinal()) }?)
    };
    if let Err(error) = twice(attempt) {
        tracing::warn!(%error, "leaving a device current");
    }
}
