//! The error type.

use std::fmt;

use gpu_core::internal::no_room_if;

use crate::status;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Error {
    /// A failure of the layers below, such as a missing library or no memory. An error of a copy
    /// or a collective is here too, and [`CoreError::downcast_ref`](crate::CoreError::downcast_ref) gives it back.
    Core(gpu_core::Error),
    /// The thread asked for a handle or the workspace while it already held it.
    Reentered { what: &'static str },
    /// A library refused a call. The status is that library's own, and the message names it.
    ///
    /// Make one for a call of your own, with `library` as `"cuBLAS"`, `"cuBLASLt"`, `"cuDNN"`,
    /// `"cuSOLVER"` or `"cuSPARSE"`.
    Library { library: &'static str, call: &'static str, status: u32 },
    /// A library was found, but cannot serve.
    UnusableLibrary { library: &'static str, reason: Box<str> },
    /// The context was given no communicator.
    NoCommunicator,
    /// A graph pool was used with another context's stream.
    WrongPool,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Core(error) => error.fmt(f),
            Self::Reentered { what } => write!(
                f,
                "this thread already holds the context's {what}: pass its guard down instead"
            ),
            Self::Library { library, call, status } => {
                write!(f, "{call} failed with {library} status {status}")?;
                status::name(library, *status).map_or(Ok(()), |name| write!(f, " ({name})"))
            }
            Self::UnusableLibrary { library, reason } => {
                write!(f, "the {library} library is not usable: {reason}")
            }
            Self::NoCommunicator => {
                f.write_str("the context has no communicator: give its builder one")
            }
            Self::WrongPool => {
                f.write_str("the graph pool belongs to another stream than the context's")
            }
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Core(error) => error.source(),
            Self::Library { library, status, .. } => {
                no_room_if(status::is_out_of_memory(library, *status))
            }
            _ => None,
        }
    }
}

impl Error {
    /// Whether an allocator, the driver or a library found no room. It may succeed after a free.
    pub fn is_out_of_memory(&self) -> bool {
        gpu_core::is_out_of_memory(self)
    }
}

gpu_core::converts_with_core!(Error);

/// Converts both ways with another crate's error, so that a closure given to a context may return it.
macro_rules! converts_with {
    ($feature:literal, $other:ty) => {
        #[cfg(feature = $feature)]
        impl From<$other> for Error {
            fn from(error: $other) -> Self {
                gpu_core::Error::from(error).into()
            }
        }

        #[cfg(feature = $feature)]
        impl From<Error> for $other {
            fn from(error: Error) -> Self {
                gpu_core::Error::from(error).into()
            }
        }
    };
}

converts_with!("copy", gpu_copy::Error);
converts_with!("nccl", gpu_nccl::Error);
