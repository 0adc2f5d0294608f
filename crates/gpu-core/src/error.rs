//! The error type.

use std::any::Any;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use gpu_sys::{Address, DriverError, LoadError, Status};

use crate::out_of_memory::{is_out_of_memory, no_room_if};
use crate::{GraphError, KernelError, OutOfMemory};

/// The result of a call into these crates.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// `?` converts the error of each crate above this one into it, so a function that uses several of
/// them can return this type. Converting it back gives the original error.
#[derive(Clone, Debug)]
#[non_exhaustive]
// With a one-byte tag, a `Result` is copied in odd pieces, which costs a warm allocation 10 ns.
#[repr(u64)]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Error {
    /// A library is missing or unusable.
    Load(Box<LoadError>),
    /// The driver refused a call.
    Driver(DriverError),
    /// An allocation found no room. Nothing has changed, and it may succeed after a free.
    OutOfMemory(Box<OutOfMemory>),
    /// A graph capture or replay was refused.
    Graph(GraphError),
    /// A part of a graph, such as a communicator, refused a replay with an error of its own.
    Attachment(Arc<dyn std::error::Error + Send + Sync>),
    /// Device code could not be loaded or launched.
    Kernel(Box<KernelError>),
    /// A stream's callback panicked.
    CallbackPanicked { message: Box<str> },
    /// The call would wait for the calling thread itself.
    WouldDeadlock { what: &'static str },
    /// The ordinal is too high.
    NoSuchDevice { ordinal: u32, count: u32 },
    /// Something bound to one device was used on another.
    WrongDevice { what: &'static str, expected: u32, found: u32 },
    /// Things from two drivers, such as CUDA and a simulator, were mixed.
    WrongDriver { what: &'static str },
    /// Another library's stream or memory cannot be used here.
    CannotBorrow { what: &'static str },
    /// A block was returned to an allocator that did not give it out.
    WrongAllocator { address: Address },
    /// An allocator was taken for one of another kind of memory.
    WrongKind { expected: gpu_sys::MemoryKind, found: gpu_sys::MemoryKind },
    /// The device or its driver lacks an ability.
    Unsupported { device: u32, feature: &'static str },
    /// A size does not fit in the address space.
    SizeOverflow { len: usize, element_size: usize },
    /// An alignment is not one that can be served.
    BadAlignment { align: usize, max: usize },
    /// A range does not lie within its buffer.
    OutOfBounds { start: usize, end: usize, len: usize },
    /// Memory cannot be seen as elements of another type.
    BadCast { address: Address, bytes: usize, element: &'static str },
    /// Time was asked of an event that has none to give.
    NotTimed { reason: &'static str },
    /// Work did not finish in the time allowed. It is still queued.
    Timeout { device: u32, waited: Duration },
    /// Text is not a size.
    BadSize { setting: &'static str, text: Box<str> },
    /// A file could not be used.
    Io { path: Arc<PathBuf>, error: Arc<std::io::Error> },
    /// The operating system refused a thread.
    Thread { name: &'static str, error: Arc<std::io::Error> },
    /// The process was forked after the GPU was first used.
    Forked,
    /// An error of a crate above this one, or of the program. [`Error::downcast_ref`] gives it back.
    Other(Arc<dyn std::error::Error + Send + Sync>),
    /// A chain of allocators was asked for a part that it does not have.
    NotInChain { what: &'static str },
    /// An environment variable has a value that it cannot take.
    BadSetting { message: Box<str> },
    /// A buffer was to be cut into chunks of no elements.
    EmptyChunks,
    /// A region's memory was used, or allocated from, while the region was asleep.
    Asleep { region: Arc<str> },
    /// A region could not sleep, because uses of it had been declared whose work may not be queued yet.
    RegionInUse { region: Arc<str>, uses: usize },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load(error) => error.fmt(f),
            Self::Driver(error) => error.fmt(f),
            Self::EmptyChunks => f.write_str("a buffer cannot be cut into chunks of 0 elements"),
            Self::Asleep { region } => write!(f, "the region {region:?} is asleep: wake it first"),
            Self::RegionInUse { region, uses } => write!(
                f,
                "the region {region:?} cannot sleep while its memory has open uses ({uses}): let \
                 each `Access`, batch and copy end first"
            ),
            Self::OutOfMemory(error) => error.fmt(f),
            Self::Graph(error) => error.fmt(f),
            Self::Attachment(error) => error.fmt(f),
            Self::Kernel(error) => error.fmt(f),
            Self::CallbackPanicked { message } => write!(f, "a callback panicked: {message}"),
            Self::WouldDeadlock { what } => write!(f, "the call would never return: {what}"),
            Self::NoSuchDevice { ordinal, count } => {
                write!(f, "there is no device {ordinal}: the driver sees {count}")
            }
            Self::WrongDevice { what, expected, found } => {
                write!(f, "the {what} belongs to device {expected}, and was used on device {found}")
            }
            Self::WrongDriver { what } => {
                write!(f, "the {what} was used with a stream or event of another driver")
            }
            Self::CannotBorrow { what } => write!(f, "cannot borrow {what}"),
            Self::WrongAllocator { address } => {
                write!(f, "the block at {address:#x} is not a live block of this allocator")
            }
            Self::WrongKind { expected, found } => {
                write!(f, "an allocator of {found} memory cannot serve {expected} memory")
            }
            Self::Unsupported { device, feature } => {
                write!(f, "device {device} does not support {feature}")
            }
            Self::SizeOverflow { len, element_size } => write!(
                f,
                "{len} elements of {element_size} bytes are more than an address space holds"
            ),
            Self::BadAlignment { align, max } => {
                write!(f, "an alignment of {align} is not a power of two of at most {max}")
            }
            Self::OutOfBounds { start, end, len } => {
                write!(f, "the range {start}..{end} does not lie within {len} elements")
            }
            Self::BadCast { address, bytes, element } => write!(
                f,
                "{bytes} bytes at {address:#x} are not whole, aligned elements of {element}"
            ),
            Self::NotTimed { reason } => write!(f, "no elapsed time: {reason}"),
            Self::Timeout { device, waited } => {
                write!(f, "work on device {device} had not finished after {waited:?}")
            }
            Self::BadSize { setting, text } => write!(
                f,
                "{setting} is {text:?}, which is not a size such as 4096, 512MiB or 1.5GB"
            ),
            Self::Io { path, error } => write!(f, "{}: {error}", path.display()),
            Self::Thread { name, error } => write!(f, "cannot start the {name} thread: {error}"),
            Self::Forked => f.write_str(
                "a forked child cannot use its parent's GPU: fork first, or spawn a new program",
            ),
            Self::Other(error) => error.fmt(f),
            Self::BadSetting { message } => f.write_str(message),
            Self::NotInChain { what } => write!(f, "this chain of allocators has no {what}"),
        }
    }
}

// Written out, because a derived `source` would give the `Arc` or `Box` around the cause, and a
// downcast to the cause's own type would then fail.
impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::OutOfMemory(error) => Some(&**error),
            Self::Driver(error) => no_room_if(error.status == Status::OUT_OF_MEMORY),
            Self::Attachment(error) | Self::Other(error) => {
                error.source().or_else(|| no_room_if(is_out_of_memory(&**error)))
            }
            Self::Io { error, .. } | Self::Thread { error, .. } => Some(&**error),
            _ => None,
        }
    }
}

impl Error {
    /// Whether an allocator, the driver, a library or the host found no room. Only an allocator's
    /// failure is an [`Error::OutOfMemory`], which has the figures.
    pub fn is_out_of_memory(&self) -> bool {
        is_out_of_memory(self)
    }

    /// Carries any error, such as cudarc's, as an [`Error::Other`] with the same message. An error
    /// of this type is returned as it is.
    pub fn other(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        let own = (&error as &dyn Any).downcast_ref::<Self>().cloned();
        own.unwrap_or_else(|| Self::Other(Arc::new(error)))
    }

    /// The error that an [`Error::Other`] or an [`Error::Attachment`] carries, if it is an `E`.
    ///
    /// ```
    /// let error = gpu_core::Error::other(std::fmt::Error);
    /// assert_eq!(error.downcast_ref(), Some(&std::fmt::Error));
    /// ```
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        match self {
            Self::Attachment(error) | Self::Other(error) => error.downcast_ref(),
            _ => None,
        }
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

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl From<GraphError> for Error {
    fn from(error: GraphError) -> Self {
        Self::Graph(error)
    }
}

#[cfg(feature = "_nccl")]
impl From<gpu_sys::nccl::NcclError> for Error {
    fn from(error: gpu_sys::nccl::NcclError) -> Self {
        Self::other(error)
    }
}
