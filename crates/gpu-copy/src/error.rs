//! The error type.

use std::sync::Arc;
use std::{fmt, io};

use gpu_core::sys::DriverError;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// One end of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// What is read.
    Source,
    /// What is written.
    Destination,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Source => "source",
            Self::Destination => "destination",
        })
    }
}

/// Why a copy failed. Bad arguments are found before any byte moves; after any other failure the
/// destination may be partly written.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Error {
    /// A device, an allocator or the driver failed.
    #[error(transparent)]
    Core(#[from] gpu_core::Error),
    /// The two ends differ in length.
    #[error("the source has {from} elements and the destination has {to}")]
    LengthMismatch { from: usize, to: usize },
    /// A part of a batch leaves its buffer.
    #[error("part {part} takes {len} elements from {start} of a {side} that has {available}")]
    PartOutOfBounds { part: usize, side: Side, start: usize, len: usize, available: usize },
    /// Two parts of a batch write the same element.
    #[error("parts {first} and {second} both write element {at} of the destination")]
    Overlap { first: usize, second: usize, at: usize },
    /// Rows would overlap.
    #[error("rows of {width} elements do not fit the {side}'s pitch of {pitch}")]
    PitchTooSmall { side: Side, width: usize, pitch: usize },
    /// The last row leaves its buffer.
    #[error("the rows need {needed} elements of a {side} that has {available}")]
    RowsOutOfBounds { side: Side, needed: u128, available: usize },
    /// A file ends before the range does.
    #[error("cannot read {bytes} bytes at offset {offset} of a file of {file_bytes} bytes")]
    ShortFile { offset: u64, bytes: usize, file_bytes: u64 },
    /// A file could not be read.
    #[error("cannot read the file at offset {offset}: {error}")]
    Read { offset: u64, error: Arc<io::Error> },
    /// The host has no room for a result.
    #[error("cannot allocate {bytes} bytes of host memory")]
    HostOutOfMemory { bytes: usize },
    /// A job given to [`Workers`](crate::Workers) panicked.
    #[error("the job panicked: {message}")]
    Panicked { message: Box<str> },
    /// Another error, from a [labelled](crate::Copier::labelled) copy.
    #[error("{label}: {error}")]
    Labelled { label: Arc<str>, error: Box<Error> },
}

impl Error {
    /// The error without its label, for matching.
    pub fn unlabelled(&self) -> &Self {
        match self {
            Self::Labelled { error, .. } => error.unlabelled(),
            error => error,
        }
    }

    /// Whether a device or the host had no room.
    pub fn is_out_of_memory(&self) -> bool {
        match self.unlabelled() {
            Self::Core(error) => error.is_out_of_memory(),
            error => matches!(error, Self::HostOutOfMemory { .. }),
        }
    }

    pub(crate) fn not_capturable(what: &'static str) -> Self {
        Self::Core(gpu_core::GraphError::NotCapturable { what }.into())
    }

    pub(crate) fn with_label(self, label: Option<&Arc<str>>) -> Self {
        match label {
            Some(label) => Self::Labelled { label: label.clone(), error: Box::new(self) },
            None => self,
        }
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Core(error.into())
    }
}
