//! What both kinds of backing say when they are asked for more.

use gpu_core::sys::Status;
use gpu_core::{Error, Limit};

/// The answer to a request for more memory.
pub(in crate::heap) enum Growth<T> {
    Grown(T),
    /// There is no more: because of this limit, or else because the driver has none.
    Refused(Option<Limit>),
}

/// The bytes that a heap holding `held` may still take under `limit`, which is rounded up to `step`.
pub(super) fn headroom(held: u64, limit: Option<Limit>, step: u64) -> u64 {
    let ceiling = limit.and_then(|limit| (limit.bytes as u64).checked_next_multiple_of(step));
    ceiling.unwrap_or(u64::MAX).saturating_sub(held)
}

/// Whether a virtual-memory call failed for lack of memory. Under WSL, granting access to pages that
/// do not fit says "not ready".
pub(crate) fn is_refusal(error: &Error) -> bool {
    matches!(error, Error::Driver(error) if matches!(error.status, Status::OUT_OF_MEMORY | Status::NOT_READY))
}
