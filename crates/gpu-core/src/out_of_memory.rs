//! The account that comes with a failed allocation.

use std::fmt;

use gpu_sys::MemoryKind;

use crate::ByteSize;

/// A ceiling on memory, and where it was set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limit {
    /// The ceiling.
    pub bytes: usize,
    /// Whether it came from [`Limit::VARIABLE`] rather than from code.
    pub from_environment: bool,
}

impl Limit {
    /// The environment variable that limits each allocator of device memory.
    pub const VARIABLE: &str = "GPURT_MEMORY_LIMIT";

    /// A limit set in code.
    pub const fn new(bytes: usize) -> Self {
        Self { bytes, from_environment: false }
    }

    /// The limit in [`Limit::VARIABLE`], if that is set and not empty.
    pub fn from_environment() -> crate::Result<Option<Self>> {
        let text = std::env::var_os(Self::VARIABLE).filter(|text| !text.is_empty());
        let size = text.map(|text| ByteSize::parse(&text.to_string_lossy(), Self::VARIABLE));
        Ok(size.transpose()?.map(|ByteSize(bytes)| Self { bytes, from_environment: true }))
    }
}

/// What an allocator had when it could not serve a request. All figures are bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The allocator's device.
    pub device: u32,
    /// The kind of memory asked for.
    pub kind: MemoryKind,
    /// The size asked for.
    pub requested: usize,
    /// Given out and not yet freed.
    pub live: usize,
    /// Kept for reuse, in pieces that could not serve the request.
    pub cached: usize,
    /// Freed, with work on it that may still be queued.
    pub pending: usize,
    /// Free on the device, if the driver would say.
    pub free: Option<usize>,
    /// The limit, when that was the cause.
    pub limit: Option<Limit>,
}

impl OutOfMemory {
    /// An account with only the request filled in.
    pub const fn new(device: u32, kind: MemoryKind, requested: usize) -> Self {
        Self { device, kind, requested, live: 0, cached: 0, pending: 0, free: None, limit: None }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [requested, live, cached, pending] =
            [self.requested, self.live, self.cached, self.pending].map(ByteSize);
        write!(f, "out of {} memory on device {}: ", self.kind, self.device)?;
        write!(f, "{requested} requested, {live} live, {cached} cached, {pending} pending")?;
        if let Some(free) = self.free {
            write!(f, ", {} free on the device", ByteSize(free))?;
        }
        let Some(Limit { bytes, from_environment }) = self.limit else { return Ok(()) };
        write!(f, "; the limit of {} is the cause: ", ByteSize(bytes))?;
        if from_environment {
            write!(f, "raise or unset {}", Limit::VARIABLE)
        } else {
            f.write_str("raise the size given to `limit`")
        }
    }
}

impl std::error::Error for OutOfMemory {}
