//! The error type.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use gpu_core::sys::DriverError;

use crate::{CoreError, Uuid};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Messages escape the names that they quote.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Error {
    /// A device or the driver failed, or memory ran out.
    #[error(transparent)]
    Core(CoreError),
    /// The system refused a call.
    #[error("cannot {what}: {error}")]
    Io { what: String, error: Arc<io::Error> },
    /// The name cannot be that of a socket.
    #[error("{name:?} cannot be a name for shared memory: {why}")]
    BadName { name: PathBuf, why: &'static str },
    /// A live process has the name.
    #[error("the name {path:?} is in use by a running process")]
    NameInUse { path: PathBuf },
    /// Nothing has the name.
    #[error("nothing is shared under {path:?}")]
    NoSuchName { path: PathBuf },
    /// The socket was left by a process that has ended. The next owner replaces it.
    #[error("the socket {path:?} is stale: its owner has ended")]
    Stale { path: PathBuf },
    /// The other process runs as a user that this one does not trust.
    #[error("the other process runs as user {user}, who is not among this endpoint's users")]
    UntrustedUser { user: u32 },
    /// The owner does not trust this process's user.
    #[error("the owner does not admit user {user}")]
    NotAdmitted { user: u32 },
    /// The other process speaks another version of the protocol.
    #[error(
        "the other process speaks version {theirs} of the protocol, and this one version {ours}"
    )]
    WrongVersion { ours: u32, theirs: u32 },
    /// A channel was asked of published tensors, or the reverse.
    #[error("the name is that of {offered}, and {asked} was asked for")]
    WrongKind { asked: &'static str, offered: &'static str },
    /// The other process sent something that the protocol does not allow.
    #[error("the other process sent a malformed message: {what}")]
    Malformed { what: String },
    /// The owner has no room for another process, in descriptors or in memory.
    #[error("the owner has no room for another process")]
    Full,
    /// The other process is stopped, stuck or still starting.
    #[error("the other process has been silent for {waited:?}")]
    Silent { waited: Duration },
    /// The other process lives, but its stream has not reached a send.
    #[error("the other process's stream had not reached its send after {waited:?}")]
    Late { waited: Duration },
    /// The other process has ended, has closed its end, or has given up on this one.
    #[error("the other process has gone")]
    PeerGone,
    /// None of the given devices is the GPU that holds the memory.
    #[error("the memory is on {uuid}, which is not among the {offered} devices given")]
    NoSuchGpu { uuid: Uuid, offered: usize },
    /// An entry cannot be added to a layout.
    #[error("cannot share {name:?}: {why}")]
    BadEntry { name: String, why: String },
    /// The layout has no entry of this name.
    #[error("there is no tensor {name:?}")]
    NoSuchTensor { name: String },
    /// A tensor was asked for as elements of another type.
    #[error(
        "{name:?} is {bytes} bytes of {dtype:?} in the shape {shape:?}, and not elements of {asked}"
    )]
    WrongType { name: String, dtype: String, shape: Vec<usize>, bytes: usize, asked: &'static str },
    /// A graph could use the memory after it has gone to another process.
    #[error("a graph uses {name:?}, and must be dropped before that is shared")]
    InGraph { name: String },
    /// This side does not hold enough unused blocks.
    #[error("this side has too few free blocks of {name:?}: {free}, against {wanted} asked for")]
    TooFewBlocks { name: String, wanted: usize, free: usize },
    /// A send was refused. Nothing was sent, and the channel still works.
    #[error("cannot send: {why}")]
    BadSend { why: &'static str },
}

impl Error {
    /// Whether the device or the host had no room.
    pub fn is_out_of_memory(&self) -> bool {
        gpu_core::is_out_of_memory(self)
    }

    /// For `map_err`. `what` follows the word "cannot".
    pub(crate) fn io<E: Into<io::Error>>(what: impl Into<String>) -> impl FnOnce(E) -> Self {
        |error| Self::Io { what: what.into(), error: Arc::new(error.into()) }
    }

    pub(crate) fn in_the_way(path: &Path) -> Self {
        Self::BadName { name: path.to_owned(), why: "another file is in the way" }
    }

    pub(crate) fn malformed(what: impl Into<String>) -> Self {
        Self::Malformed { what: what.into() }
    }
}

gpu_core::converts_with_core!(Error);

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Core(error.into())
    }
}
