//! Giving things back where no caller can be told of a failure.

use gpu_core::Result;

/// Tries a second time, since the alternative is a leak. `attempt` must be safe to repeat.
pub(crate) fn twice<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    attempt().or_else(|_| attempt())
}

/// As [`twice`], and logs that `what` has leaked if both fail. Says whether either succeeded.
pub(crate) fn or_leak(what: &'static str, attempt: impl FnMut() -> Result<()>) -> bool {
    twice(attempt).inspect_err(|error| tracing::warn!(%error, "leaking {what}")).is_ok()
}
