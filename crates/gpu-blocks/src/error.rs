//! The error type.

use std::fmt;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// A replay gives a [`CoreError`](crate::CoreError), and `?` or `from` turns that back into one of these.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Error {
    /// A device, an allocator or the driver failed.
    Core(gpu_core::Error),
    /// A copy of blocks failed.
    Copy(gpu_copy::Error),
    /// A view or a replay needs elements of a growable buffer that have no memory.
    NotCommitted { start: usize, end: usize },
    /// A block's number is too high.
    NoSuchBlock { block: u32, blocks: usize },
    /// A block has no memory.
    BlockNotCommitted { block: u32 },
    /// A block is out on a lease.
    BlockTaken { block: u32 },
    /// A block stands twice in the list of those to take.
    BlockRepeated { block: u32 },
    /// A lease has fewer blocks than a position needs.
    NoSuchPosition { position: usize, blocks: usize },
    /// A graph uses a lease that has ended.
    GivenBack { first_block: u32 },
    /// Two leases of a copy have blocks of different lengths.
    BlockLengthMismatch { from: usize, to: usize },
    /// Memory cannot be cut into such blocks.
    BadBlocks { len: usize, block_len: usize },
    /// The elements have no size.
    EmptyElement,
    /// A pool over an ordinary buffer was asked to grow or shrink.
    NotGrowable,
    /// A pool was to be made over a buffer that a graph has used.
    BufferInGraph { address: u64 },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Core(error) => error.fmt(f),
            Self::Copy(error) => error.fmt(f),
            Self::NotCommitted { start, end } => {
                write!(f, "the elements {start}..{end} are not committed: call `commit` first")
            }
            Self::NoSuchBlock { block, blocks } => {
                write!(f, "there is no block {block}: the pool has room for {blocks}")
            }
            Self::BlockNotCommitted { block } => {
                write!(f, "block {block} is not committed: call `commit` first")
            }
            Self::BlockTaken { block } => write!(f, "block {block} is out on a lease: give that back first"),
            Self::BlockRepeated { block } => write!(f, "block {block} is listed twice"),
            Self::NoSuchPosition { position, blocks } => write!(
                f,
                "a lease of {blocks} has no position {position}: its blocks are counted by their place in \
                 its list, and not by their numbers"
            ),
            Self::GivenBack { first_block } => write!(
                f,
                "the graph uses a lease, of block {first_block} and any others, that has been given back"
            ),
            Self::BlockLengthMismatch { from, to } => {
                write!(f, "blocks of {from} elements cannot be copied to blocks of {to}")
            }
            Self::BadBlocks { len, block_len } => match len.checked_div(*block_len) {
                None => f.write_str("a block cannot have 0 elements"),
                Some(blocks) if u32::try_from(blocks).is_err() => {
                    write!(f, "{blocks} blocks are more than the {} that a pool can number", u32::MAX)
                }
                Some(_) if len % block_len == 0 => {
                    write!(f, "a block of {block_len} elements is too large")
                }
                Some(_) => write!(f, "{len} elements do not make whole blocks of {block_len}"),
            },
            Self::EmptyElement => f.write_str("elements of 0 bytes have no addresses"),
            Self::NotGrowable => f.write_str(
                "the pool lies on an ordinary buffer: make it with `BlockPool::growable` to change its size",
            ),
            Self::BufferInGraph { address } => write!(
                f,
                "a graph has used the buffer at {address:#x}, and its replays would not respect \
                 leases: make the pool before the capture"
            ),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Core(error) => error.source(),
            Self::Copy(error) => error.source(),
            _ => None,
        }
    }
}

impl Error {
    /// Whether a device, the host or a limit had no room.
    pub fn is_out_of_memory(&self) -> bool {
        gpu_core::is_out_of_memory(self)
    }
}

impl From<gpu_copy::Error> for Error {
    fn from(error: gpu_copy::Error) -> Self {
        match error {
            gpu_copy::Error::Core(error) => error.into(),
            error => Self::Copy(error),
        }
    }
}

impl From<Error> for gpu_copy::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Copy(error) => error,
            error => gpu_core::Error::from(error).into(),
        }
    }
}

gpu_core::converts_with_core!(Error);
