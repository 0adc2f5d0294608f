//! The error type.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpu_sys::{Address, DriverError, LoadError};

use crate::{GraphError, KernelError, OutOfMemory};

/// The result of a call into these crates.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
// With a one-byte tag, a `Result` is copied in odd pieces, which costs a warm allocation 10 ns.
#[repr(u64)]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Error {
    /// A library is missing or unusable.
    #[error(transparent)]
    Load(Box<LoadError>),
    /// The driver refused a call.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// An allocation found no room. Nothing has changed, and it may succeed after a free.
    #[error(transparent)]
    OutOfMemory(Box<OutOfMemory>),
    /// A graph capture or replay was refused.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// A part of a graph, such as a communicator, refused a replay with an error of its own.
    #[error(transparent)]
    Attachment(Arc<dyn std::error::Error + Send + Sync>),
    /// Device code could not be loaded or launched.
    #[error(transparent)]
    Kernel(Box<KernelError>),
    /// A stream's callback panicked.
    #[error("a callback panicked: {message}")]
    CallbackPanicked { message: Box<str> },
    /// The call would wait for the calling thread itself.
    #[error("the call would never return: {what}")]
    WouldDeadlock { what: &'static str },
    /// The ordinal is too high.
    #[error("there is no device {ordinal}: the driver sees {count}")]
    NoSuchDevice { ordinal: u32, count: u32 },
    /// Something bound to one device was used on another.
    #[error("the {what} belongs to device {expected}, and was used on device {found}")]
    WrongDevice { what: &'static str, expected: u32, found: u32 },
    /// Things from two drivers, such as CUDA and a simulator, were mixed.
    #[error("the {what} was used with a stream or event of another driver")]
    WrongDriver { what: &'static str },
    /// Another library's stream or memory cannot be used here.
    #[error("cannot borrow {what}")]
    CannotBorrow { what: &'static str },
    /// A block was returned to an allocator that did not give it out.
    #[error("the block at {address:#x} is not a live block of this allocator")]
    WrongAllocator { address: Address },
    /// An allocator was taken for one of another kind of memory.
    #[error("an allocator of {found} memory cannot serve {expected} memory")]
    WrongKind { expected: gpu_sys::MemoryKind, found: gpu_sys::MemoryKind },
    /// The device or its driver lacks an ability.
    #[error("device {device} does not support {feature}")]
    Unsupported { device: u32, feature: &'static str },
    /// A size does not fit in the address space.
    #[error("{len} elements of {element_size} bytes are more than an address space holds")]
    SizeOverflow { len: usize, element_size: usize },
    /// An alignment is not one that can be served.
    #[error("an alignment of {align} is not a power of two of at most {max}")]
    BadAlignment { align: usize, max: usize },
    /// A range does not lie within its buffer.
    #[error("the range {start}..{end} does not lie within {len} elements")]
    OutOfBounds { start: usize, end: usize, len: usize },
    /// Memory cannot be seen as elements of another type.
    #[error("{bytes} bytes at {address:#x} are not whole, aligned elements of {element}")]
    BadCast { address: Address, bytes: usize, element: &'static str },
    /// Time was asked of an event that has none to give.
    #[error("no elapsed time: {reason}")]
    NotTimed { reason: &'static str },
    /// Work did not finish in the time allowed. It is still queued.
    #[error("work on device {device} had not finished after {waited:?}")]
    Timeout { device: u32, waited: Duration },
    /// Text is not a size.
    #[error("{setting} is {text:?}, which is not a size such as 4096, 512MiB or 1.5GB")]
    BadSize { setting: &'static str, text: Box<str> },
    /// A file could not be used.
    #[error("{}: {error}", path.display())]
    Io { path: Arc<PathBuf>, error: Arc<std::io::Error> },
    /// The operating system refused a thread.
    #[error("cannot start the {name} thread: {error}")]
    Thread { name: &'static str, error: Arc<std::io::Error> },
    /// The process was forked after the GPU was first used.
    #[error("a forked child cannot use its parent's GPU: fork first, or spawn a new program")]
    Forked,
}

impl Error {
    /// Whether this is [`Error::OutOfMemory`].
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory(_))
    }

    /// An [`Error::Io`].
    pub fn io(path: impl Into<PathBuf>, error: std::io::Error) -> Self {
        Self::Io { path: Arc::new(path.into()), error: Arc::new(error) }
    }
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        Self::Load(Box::new(error))
    }
}

impl From<OutOfMemory> for Error {
    fn from(error: OutOfMemory) -> Self {
        Self::OutOfMemory(Box::new(error))
    }
}

impl From<KernelError> for Error {
    fn from(error: KernelError) -> Self {
        Self::Kernel(Box::new(error))
    }
}
