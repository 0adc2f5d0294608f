//! What the crates of this workspace share and programs should not use. It may change in any release.

use gpu_sys::fork;

pub use crate::capture::Attachment;
pub use crate::passive::PassiveStream;
use crate::{Device, Error, Result};

/// Fails in a forked child, which has none of its parent's threads and may have inherited a held lock.
#[inline]
pub fn not_forked() -> Result<()> {
    if fork::is_child() { Err(Error::Forked) } else { Ok(()) }
}

/// Tries a second time, for cleanup whose alternative is a leak. `attempt` must be safe to repeat.
pub fn twice<T, E>(mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    attempt().or_else(|_| attempt())
}

/// As [`twice`], and logs that `what` has leaked if both fail. Says whether either succeeded.
pub fn or_leak(what: &str, attempt: impl FnMut() -> Result<()>) -> bool {
    twice(attempt).inspect_err(|error| tracing::warn!(%error, "leaking {what}")).is_ok()
}

/// Repeats a wait on which the safety of borrowed memory rests. One that fails every time has met a
/// broken context, which runs nothing more and says so at once.
pub fn insist<E>(mut wait: impl FnMut() -> Result<(), E>) -> Result<(), E> {
    const TRIES: usize = 64;
    (1..TRIES).fold(wait(), |outcome, _| outcome.or_else(|_| wait()))
}

/// The last resort for memory that must go back now, and that any device of `device`'s driver may be
/// using.
pub fn synchronize_every_device(device: &Device) {
    if let Ok(driver) = device.driver() {
        (0..driver.device_count()).for_each(|ordinal| _ = insist(|| driver.synchronize(ordinal)));
    }
}
