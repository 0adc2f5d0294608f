//! Naming a stretch of host time for tracing and for NVIDIA's profilers.

use std::ffi::CStr;
use std::marker::PhantomData;

/// A named stretch of this thread's time, which ends when the value is dropped.
///
/// It is a `tracing` span, and with the `nvtx` feature also an NVTX range.
#[derive(Debug)]
#[must_use = "the range ends when this is dropped"]
pub struct ProfileRange {
    _span: tracing::span::EnteredSpan,
    /// NVTX keeps a stack for each thread.
    _this_thread: PhantomData<*const ()>,
}

impl ProfileRange {
    /// Starts a range.
    pub fn enter(name: &CStr) -> Self {
        #[cfg(feature = "nvtx")]
        gpu_sys::nvtx::push(name);
        let span = tracing::debug_span!("range", name = %name.to_string_lossy());
        Self { _span: span.entered(), _this_thread: PhantomData }
    }
}

impl Drop for ProfileRange {
    fn drop(&mut self) {
        #[cfg(feature = "nvtx")]
        gpu_sys::nvtx::pop();
    }
}
