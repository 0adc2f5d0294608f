//! The error type.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpu_sys::DriverError;
use gpu_sys::nccl::NcclError;

use crate::{CoreError, Dump, Operation, OperationKind, RendezvousError};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. After any but [`Failed`](Self::Failed) and the two about shutting down, the
/// communicator is as it was.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Error {
    /// A device, stream or buffer failed, or a wait with its own limit ran out.
    #[error(transparent)]
    Core(CoreError),
    /// NCCL is missing or too old, or refused to form a communicator or register a buffer.
    #[error(transparent)]
    Nccl(#[from] NcclError),
    /// The ranks did not meet.
    #[error(transparent)]
    Rendezvous(#[from] RendezvousError),
    /// NCCL did not form the communicator in time. It does not say which ranks it lacked.
    #[error("rank {rank} of {size} waited {waited:.1?} for ranks that did not join by the same id")]
    JoinTimeout { rank: u32, size: u32, waited: Duration },
    /// The communicator has failed for good. Operations that had not finished have no result.
    #[error(transparent)]
    Failed(Arc<Failure>),
    /// The communicator has been shut down.
    #[error("the communicator has been shut down")]
    Closed,
    /// NCCL has not yet let go. It does so in the background, once it can.
    #[error("NCCL still held the communicator after {waited:.1?}: is a graph that uses it alive?")]
    ShutdownTimeout { waited: Duration },
    /// A rank is not one of the communicator's, or of the job's.
    #[error("there is no rank {rank} among {size}")]
    NoSuchRank { rank: u32, size: u32 },
    /// A buffer or a list is not as long as the operation needs.
    #[error("{operation}: the length of {what} is {found}, and must be {expected}")]
    Length { operation: OperationKind, what: &'static str, expected: usize, found: usize },
    /// A buffer cannot be cut into one equal part for each rank.
    #[error("{operation}: {len} elements do not divide among {size} ranks")]
    Indivisible { operation: OperationKind, len: usize, size: u32 },
    /// Another argument is not valid.
    #[error("{reason}")]
    Invalid { reason: &'static str },
    /// Text is not a dump that this version can read.
    #[error("not a dump of collectives: {reason}")]
    BadDump { reason: Box<str> },
}

impl Error {
    /// Whether this is [`CoreError::OutOfMemory`].
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Core(error) if error.is_out_of_memory())
    }
}

impl From<CoreError> for Error {
    fn from(error: CoreError) -> Self {
        // A graph's replay carries this crate's errors inside the other's.
        let own = match &error {
            CoreError::Attachment(inner) => inner.downcast_ref::<Self>().cloned(),
            _ => None,
        };
        own.unwrap_or(Self::Core(error))
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Core(error.into())
    }
}

/// What broke a communicator.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Cause {
    /// The oldest unfinished operation outlasted the timeout.
    #[error("{operation} had not finished after {waited:.1?}")]
    Timeout { operation: Operation, waited: Duration },
    /// NCCL reported an error, often that another rank has gone.
    #[error(transparent)]
    Nccl(NcclError),
    /// The device failed.
    #[error(transparent)]
    Core(CoreError),
    /// The program aborted it, or panicked, or another communicator of the same group failed.
    #[error("it was aborted")]
    Aborted,
}

impl From<&Error> for Cause {
    fn from(error: &Error) -> Self {
        match error {
            Error::Core(error) => Self::Core(error.clone()),
            Error::Nccl(error) => Self::Nccl(error.clone()),
            _ => Self::Aborted,
        }
    }
}

/// The end of a communicator: why, and what it was doing.
#[derive(Clone)]
#[non_exhaustive]
pub struct Failure {
    /// The first thing that went wrong on this rank.
    pub cause: Cause,
    /// The rank's recent operations, as they stood then.
    pub dump: Dump,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Dump { name, rank, size, .. } = &self.dump;
        write!(f, "communicator {name:?} failed on rank {rank} of {size}: {}", self.cause)?;
        match (&self.cause, self.dump.unfinished().next()) {
            (Cause::Timeout { .. }, _) | (_, None) => Ok(()),
            (_, Some(operation)) => write!(f, ", with {operation} unfinished"),
        }
    }
}

/// Short, because this is what a failed `main` prints.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failure {}
