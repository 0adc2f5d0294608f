//! Turning errors and panics into statuses and messages.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_alloc::{Error, GraphError};
use gpu_safetensors::Error as WeightsError;
use gpu_sys::Status;

use crate::{
    GPURT_ASLEEP, GPURT_FAILED, GPURT_INVALID_ARGUMENT, GPURT_NO_SUCH_FILE, GPURT_OK,
    GPURT_OUT_OF_MEMORY, GPURT_PAUSED, GPURT_UNKNOWN_POINTER,
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Runtime(#[from] Error),
    #[error("gpurt cannot allocate or trim during a CUDA graph capture: do so before it begins")]
    Capturing,
    #[error("{0}; the memory fraction is the cause")]
    OverFraction(Error),
    #[error("CUDA out of memory. {0}")]
    TorchOutOfMemory(Box<Failure>),
    #[error("tensors cannot be allocated during a pause")]
    Paused,
    #[error(
        "a region cannot sleep or wake during a CUDA graph capture, or while a MemPool is open"
    )]
    RegionInCapture,
    #[error("there is no pause to end")]
    NotPaused,
    #[error(
        "CUDA graphs and memory pools do not work under gpurt's plug-in: see the warning of \
         gpurt.torch.install() for why the full allocator is not in use"
    )]
    PrivatePool,
    #[error("cannot open PyTorch's library {0}")]
    Library(Box<str>),
    #[error("this build of PyTorch is not supported: it lacks the symbol {0}")]
    Symbol(Box<str>),
    #[error("there is no device {0}")]
    NoDevice(c_int),
    #[error("`{0}` is null")]
    Null(&'static str),
    #[error("the path is not UTF-8")]
    PathEncoding,
    #[error(transparent)]
    Weights(Box<WeightsError>),
    #[error("{0}")]
    Argument(String),
    #[error("{1}")]
    Sharing(c_int, String),
    #[error("a bug in gpurt was caught; standard error has its message")]
    Panic,
}

impl From<WeightsError> for Failure {
    fn from(error: WeightsError) -> Self {
        Self::Weights(Box::new(error))
    }
}

const IN_CAPTURE: [Status; 2] =
    [Status::STREAM_CAPTURE_UNSUPPORTED, Status::STREAM_CAPTURE_INVALIDATED];

impl Failure {
    pub(crate) fn status(&self) -> c_int {
        match self {
            Self::Runtime(error) if error.is_out_of_memory() => GPURT_OUT_OF_MEMORY,
            Self::OverFraction(_) | Self::TorchOutOfMemory(_) => GPURT_OUT_OF_MEMORY,
            Self::Paused => GPURT_PAUSED,
            Self::Sharing(status, _) => *status,
            Self::Runtime(Error::Asleep { .. }) => GPURT_ASLEEP,
            Self::Weights(error) => match &**error {
                error if error.is_out_of_memory() => GPURT_OUT_OF_MEMORY,
                WeightsError::Io { error, .. } if error.kind() == ErrorKind::NotFound => {
                    GPURT_NO_SUCH_FILE
                }
                WeightsError::Core(_) | WeightsError::Io { .. } | WeightsError::Copy { .. } => {
                    GPURT_FAILED
                }
                _ => GPURT_INVALID_ARGUMENT,
            },
            Self::Runtime(Error::WrongAllocator { .. }) => GPURT_UNKNOWN_POINTER,
            Self::Runtime(
                Error::NoSuchDevice { .. }
                | Error::SizeOverflow { .. }
                | Error::BadSize { .. }
                | Error::Graph(GraphError::Escaped | GraphError::ForeignCapture { .. }),
            )
            | Self::NoDevice(_)
            | Self::Null(_)
            | Self::Capturing
            | Self::PrivatePool
            | Self::RegionInCapture
            | Self::NotPaused
            | Self::Argument(_)
            | Self::PathEncoding => GPURT_INVALID_ARGUMENT,
            Self::Runtime(_) | Self::Library(_) | Self::Symbol(_) | Self::Panic => GPURT_FAILED,
        }
    }
}

/// # Safety
///
/// `path` must be null or a terminated string that outlives the result.
pub(crate) unsafe fn utf8_path<'a>(path: *const c_char) -> Result<&'a str, Failure> {
    if path.is_null() {
        return Err(Failure::Null("path"));
    }
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(path) }.to_str().map_err(|_| Failure::PathEncoding)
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
    let failure = match failure {
        // The driver gives no id for a capturing stream, so refusing one costs the warm path nothing.
        Failure::Runtime(Error::Driver(error)) if IN_CAPTURE.contains(&error.status) => {
            Failure::Capturing
        }
        other => other,
    };
    let message = CString::new(failure.to_string().replace('\0', " ")).unwrap_or_default();
    let _ = LAST.try_with(|last| last.replace(Some((failure.status(), message))));
    failure.status()
}

/// The status and message of this thread's last failure.
pub(crate) fn last() -> Option<(c_int, *const c_char)> {
    let view = |(status, message): &(c_int, CString)| (*status, message.as_ptr());
    LAST.try_with(|last| last.borrow().as_ref().map(view)).ok().flatten()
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
        assert!(last().is_some());
        assert_eq!((take_last_status(), take_last_status()), (GPURT_FAILED, GPURT_OK));
    }
}
