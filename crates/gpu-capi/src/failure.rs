//! Turning errors and panics into statuses and messages.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_alloc::Error;

use crate::{
    GPURT_FAILED, GPURT_INVALID_ARGUMENT, GPURT_OK, GPURT_OUT_OF_MEMORY, GPURT_UNKNOWN_POINTER,
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Runtime(#[from] Error),
    #[error("there is no device {0}")]
    NoDevice(c_int),
    #[error("`{0}` is null")]
    Null(&'static str),
    #[error("the path is not UTF-8")]
    PathEncoding,
    #[error("a bug in gpurt was caught; standard error has its message")]
    Panic,
}

impl Failure {
    fn status(&self) -> c_int {
        match self {
            Self::Runtime(Error::OutOfMemory(_)) => GPURT_OUT_OF_MEMORY,
            Self::Runtime(Error::WrongAllocator { .. }) => GPURT_UNKNOWN_POINTER,
            Self::Runtime(
                Error::NoSuchDevice { .. } | Error::SizeOverflow { .. } | Error::BadSize { .. },
            )
            | Self::NoDevice(_)
            | Self::Null(_)
            | Self::PathEncoding => GPURT_INVALID_ARGUMENT,
            Self::Runtime(_) | Self::Panic => GPURT_FAILED,
        }
    }
}

thread_local! {
    // Callers also free from thread destructors, when this may be gone: hence `try_with`.
    static LAST: RefCell<Option<(c_int, CString)>> = const { RefCell::new(None) };
}

/// Runs `call`, and on a failure or a panic keeps its message and returns its status.
#[inline(always)]
pub(crate) fn guarded<T>(call: impl FnOnce() -> Result<T, Failure>) -> Result<T, c_int> {
    let result = catch_unwind(AssertUnwindSafe(|| call().map_err(remember)));
    result.unwrap_or_else(|_| Err(remember(Failure::Panic)))
}

pub(crate) fn status(call: impl FnOnce() -> Result<(), Failure>) -> c_int {
    guarded(call).err().unwrap_or(GPURT_OK)
}

#[cold]
#[inline(never)]
fn remember(failure: Failure) -> c_int {
    let message = CString::new(failure.to_string().replace('\0', " ")).unwrap_or_default();
    let _ = LAST.try_with(|last| last.replace(Some((failure.status(), message))));
    failure.status()
}

pub(crate) fn last_message() -> *const c_char {
    let message = LAST.try_with(|last| last.borrow().as_ref().map(|(_, message)| message.as_ptr()));
    message.ok().flatten().unwrap_or(std::ptr::null())
}

pub(crate) fn take_last_status() -> c_int {
    LAST.try_with(RefCell::take).ok().flatten().map_or(GPURT_OK, |(status, _)| status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(status(|| panic!("on purpose")), GPURT_FAILED);
        assert!(!last_message().is_null());
        assert_eq!((take_last_status(), take_last_status()), (GPURT_FAILED, GPURT_OK));
    }
}
