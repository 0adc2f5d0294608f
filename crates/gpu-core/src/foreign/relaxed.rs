//! Letting cleanup wait and free beside a foreign capture in global or thread-local mode.
//!
//! Such a capture is invalidated by a synchronize or a free for *any* stream, unless the calling
//! thread is in relaxed mode. A drop cannot be refused, so it goes into that mode for its calls.

use std::marker::PhantomData;

use gpu_sys::CaptureMode;

use crate::internal::twice;
use crate::{Device, Result};

/// Keeps this thread in relaxed capture mode until it is dropped.
#[derive(Debug)]
#[must_use = "the thread's mode is put back when this is dropped"]
pub struct RelaxedMode<'a> {
    device: &'a Device,
    before: CaptureMode,
    thread: PhantomData<*const ()>,
}

impl<'a> RelaxedMode<'a> {
    /// Relaxes the thread if `device` or another of its driver has ever shared a stream with other code.
    /// A program that shares none makes no driver call for this.
    pub fn if_shared(device: &'a Device) -> Option<Self> {
        device.gate().ok()?.watched.has_had_any().then(|| Self::new(device))?
    }

    /// None where the driver has no capture modes, or has failed.
    pub fn new(device: &'a Device) -> Option<Self> {
        let before = exchange(device, CaptureMode::Relaxed).ok()?;
        Some(Self { device, before, thread: PhantomData })
    }
}

impl Drop for RelaxedMode<'_> {
    fn drop(&mut self) {
        if let Err(error) = exchange(self.device, self.before) {
            tracing::warn!(%error, "a thread stays in relaxed capture mode");
        }
    }
}

fn exchange(device: &Device, mode: CaptureMode) -> Result<CaptureMode> {
    twice(|| Ok(device.driver()?.exchange_capture_mode(device.ordinal(), mode)?))
}
