//! What the crates of this workspace share and programs should not use. It may change in any release.

use std::any::Any;
use std::ops::{Bound, Range, RangeBounds};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{LockResult, Mutex, MutexGuard, PoisonError};

use gpu_sys::fork;

pub use crate::backoff::{Backoff, Polling};
pub use crate::capture::Attachment;
pub use crate::foreign::{AfterCaptures, OneCheck, RelaxedMode};
pub use crate::gate::Underway;
pub use crate::module::unload_module;
pub use crate::out_of_memory::no_room_if;
pub use crate::passive::PassiveStream;
pub use crate::permit::{Permit, Permits, Queuing};
pub use crate::quiesce::{insist, is_context_lost, synchronize_every_device};
pub use crate::reclaim::{Cache, Effort, NoReclaim, Reclaim, destroy_pool, trim_pool};
pub use crate::timeline::{Position, Timeline};
use crate::{Error, Result};

/// Fails in a forked child, which has none of its parent's threads and may have inherited a held lock.
#[inline]
pub fn not_forked() -> Result<()> {
    if fork::is_child() { Err(Error::Forked) } else { Ok(()) }
}

/// Locks `mutex` even if a thread has panicked under it. It is for state that no panic can leave half
/// changed.
#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    ignore_poison(mutex.lock())
}

/// As [`lock`], for the result of any other call that reports poison, such as a condition's wait.
#[inline]
pub fn ignore_poison<T>(result: LockResult<T>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}

/// The two ends of `range`, which must lie within `len`.
#[inline]
pub fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&start) => start.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= len => Ok(start..end),
        _ => Err(Error::OutOfBounds {
            start: start.unwrap_or(usize::MAX),
            end: end.unwrap_or(usize::MAX),
            len,
        }),
    }
}

/// The text of a panic that has been caught.
pub fn panic_message(panic: Box<dyn Any + Send>) -> Box<str> {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message").into();
    // The payload's own drop could panic, and end the thread that caught it.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(panic))) {
        std::mem::forget(second);
    }
    text
}

/// Tries a second time, for cleanup whose alternative is a leak. `attempt` must be safe to repeat.
pub fn twice<T, E>(mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    attempt().or_else(|_| attempt())
}

/// As [`twice`], and logs that `what` has leaked if both fail. Says whether either succeeded.
pub fn or_leak(what: &str, attempt: impl FnMut() -> Result<()>) -> bool {
    twice(attempt).inspect_err(|error| tracing::warn!(%error, "leaking {what}")).is_ok()
}

/// Converts both ways between [`Error`] and a crate's own error, which has a variant `Core` for it.
#[doc(hidden)]
#[macro_export]
macro_rules! converts_with_core {
    ($own:ident) => {
        /// Gives back the original, if the error is one of this crate's that was converted.
        impl From<$crate::Error> for $own {
            fn from(error: $crate::Error) -> Self {
                error.downcast_ref::<Self>().cloned().unwrap_or(Self::Core(error))
            }
        }

        impl From<$own> for $crate::Error {
            fn from(error: $own) -> Self {
                match error {
                    $own::Core(error) => error,
                    error => Self::other(error),
                }
            }
        }
    };
}
