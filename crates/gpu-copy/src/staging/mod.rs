//! Moving pageable memory at the speed of pinned memory.
//!
//! A transfer is cut into *chunks*, each of which takes a lease on part of the pinned [`Ring`] and
//! one copy on the stream. [`CopyThreads`] fill or empty a chunk in *pieces*, several at a
//! time. Only the calling thread talks to the driver.

mod pipeline;
mod ring;
mod threads;

use std::time::Duration;

use gpu_core::internal::Backoff;

pub(crate) use gpu_alloc::{StoreKind, memcpy};
pub(crate) use pipeline::Chunk;
pub(crate) use ring::{Lease, Ring};
pub(crate) use threads::{CopyThreads, PieceWork};

/// For waits that usually take microseconds, and may take as long as a slow disk.
static BACKOFF: Backoff =
    Backoff::sleeping(1, Duration::from_micros(50), Duration::from_micros(50))
        .spinning_until(Duration::from_micros(20))
        .yielding_until(Duration::from_millis(1));
