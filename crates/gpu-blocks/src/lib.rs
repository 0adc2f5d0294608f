//! GPU memory for inference servers: a pool of blocks with separate lives, and buffers that grow in place.
//!
//! Both keep one address for life, so the graphs that were captured on them need no second capture.
//!
//! ```
//! use gpu_blocks::{BlockPool, Device, GrowableBuffer, Heap};
//!
//! # let device = Device::with_driver(gpu_sim::Sim::new(), 0)?;
//! # #[cfg(any())]
//! let device = Device::open(0)?;
//! let (heap, pinned, io) = (Heap::new(&device)?, Heap::pinned(&device)?, device.stream()?);
//!
//! // Addresses for 4096 blocks of 1024 elements, and memory for the first 64.
//! let mut cache = BlockPool::growable(GrowableBuffer::<u16>::new(&heap, 4096 * 1024)?, 1024)?;
//! cache.commit(..64)?;
//! let host = BlockPool::new(&pinned, 256, 1024)?;
//!
//! let (mut blocks, mut slots) = (cache.take(&[3, 17, 40])?, host.take(&[0, 1, 2])?);
//! blocks.scatter(&[7; 3 * 1024], &io)?;
//! blocks.copy_to(&mut slots, &io)?.synchronize()?; // replays on the other blocks go on meanwhile
//! blocks.give_back();
//! assert_eq!(slots.view(2)?.as_slice()?, [7; 1024]);
//! # Ok::<(), gpu_blocks::Error>(())
//! ```
//!
//! | Type | What it is |
//! |---|---|
//! | [`GrowableBuffer`] | Addresses for a largest size, of which any ranges can be committed and released |
//! | [`Mapper`] | Maps its pages ahead, on another thread |
//! | [`BlockPool`] | Equal blocks in one address range, which kernels find through a block table |
//! | [`Lease`] | Some of those blocks, taken out as an owned value |
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod argument;
mod commitment;
mod copies;
mod error;
mod growable;
mod holder;
mod lease;
mod ledger;
mod marks;
mod pages;
mod places;
mod pool;
mod ranges;

pub use error::{Error, Result};
pub use gpu_alloc::{
    Access, Address, Buffer, Heap, Kind, Memory, OnDevice, Pinned, Pod, View, ViewMut,
};
pub use gpu_copy::{Destination, Error as CopyError, Source, Transfer};
pub use gpu_core::{Device, Error as CoreError, Stream, is_out_of_memory};
pub use growable::GrowableBuffer;
pub use lease::Lease;
pub use pages::Mapper;
pub use pool::BlockPool;
