//! The error type.

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Error {
    /// A failure of the layers below, such as a missing library or no memory.
    #[error(transparent)]
    Core(#[from] gpu_core::Error),
    /// The thread asked for a handle or the workspace while it already held it.
    #[error("this thread already holds the context's {what}: pass its guard down instead")]
    Reentered { what: &'static str },
    /// A library refused a call. The status is that library's own.
    #[error("{call} failed with {library} status {status}")]
    Library { library: &'static str, call: &'static str, status: u32 },
    /// A library was found, but cannot serve.
    #[error("the {library} library is not usable: {reason}")]
    UnusableLibrary { library: &'static str, reason: Box<str> },
    /// The context was given no communicator.
    #[error("the context has no communicator: give its builder one")]
    NoCommunicator,
    /// A graph pool was used with another context's stream.
    #[error("the graph pool belongs to another stream than the context's")]
    WrongPool,
}

impl Error {
    /// Whether an allocation found no room. It may succeed after a free.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Core(error) if error.is_out_of_memory())
    }
}
