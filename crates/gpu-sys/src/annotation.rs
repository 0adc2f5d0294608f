//! Facts that a checking driver needs and cannot see.

use crate::{Address, RawStream};

/// Something that happened without a driver call. See [`Driver::annotate`](crate::Driver::annotate).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Annotation {
    /// An allocator gave the range to a user, for work ordered after what `stream` now holds. Its
    /// contents count as uninitialised.
    Allocated {
        /// The first byte.
        address: Address,
        /// The length that the user asked for; never 0.
        bytes: usize,
        /// The device of `stream`.
        device: u32,
        /// The stream in whose order the range became usable.
        stream: RawStream,
    },
    /// The user gave the range back. Every use of it must be ordered before the present end of
    /// `stream`, and none may follow.
    Freed {
        /// The first byte.
        address: Address,
        /// The length that was announced as allocated.
        bytes: usize,
        /// The device of `stream`.
        device: u32,
        /// The stream in whose order the range became free.
        stream: RawStream,
    },
    /// As `Freed`, but queued work on any stream may still use the range. The allocator must wait
    /// for that before it gives the range out again.
    Retired {
        /// The first byte.
        address: Address,
        /// The length that was announced as allocated.
        bytes: usize,
    },
    /// Blocks of a pool have a new holder: the pool itself or a lease, each known by a number.
    Held {
        /// The first byte.
        address: Address,
        /// The length.
        bytes: usize,
        /// Who has them now, or none if they have been released.
        holder: Option<u64>,
    },
    /// The calling thread's next launch or replay may reach what a holder has, from the pool's address.
    Bound {
        /// The address that the kernel is given.
        base: Address,
        /// As in `Held`.
        holder: u64,
        /// Whether it may write as well as read.
        write: bool,
    },
    /// The calling thread is about to touch the range.
    HostAccess {
        /// The first byte.
        address: Address,
        /// The length.
        bytes: usize,
        /// Whether it may write as well as read.
        write: bool,
    },
    /// An allocator is about to replace the page that is mapped at the range, and has waited for all work
    /// on it. Its blocks stay live. Until `PageReplaced`, the allocator may copy any of its bytes.
    ReplacingPage {
        /// The first byte of the mapping.
        address: Address,
        /// The length of the mapping.
        bytes: usize,
    },
    /// The live blocks that start in the range lie on whatever is mapped under them now.
    PageReplaced {
        /// The first byte of the mapping.
        address: Address,
        /// The length of the mapping.
        bytes: usize,
    },
}
