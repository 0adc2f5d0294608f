//! Stream-ordered GPU allocators that compose, and typed buffers that cannot race.
//!
//! Start with a [`Heap`], add what you need, and allocate [`Buffer`]s:
//!
//! ```
//! use gpu_alloc::{Device, Heap};
//!
//! # let device = Device::with_driver(gpu_sim::Sim::new(), 0)?;
//! # #[cfg(any())]
//! let device = Device::open(0)?;
//! let (io, compute) = (device.stream()?, device.stream()?);
//! let memory = Heap::new(&device)?.limit(8 << 30).counted();
//!
//! let mut x = memory.zeroed::<f32>(1 << 20, &io)?;
//! x.view_mut(..1024)?.fill_bytes(0xff, &compute)?; // `compute` waits for `io` by itself
//! drop(x);                                         // freed in `compute`'s order
//!
//! assert_eq!(memory.statistics()?.peak_live, 4 << 20);
//! assert!(memory.alloc::<u8>(9 << 30, &io).is_err_and(|error| error.is_out_of_memory()));
//! # Ok::<(), gpu_alloc::Error>(())
//! ```
//!
//! | Part | What it does |
//! |---|---|
//! | [`Heap`] | The default: splits, merges and stitches memory, and is warm without the driver |
//! | [`Buffered`] | Keeps freed blocks whole, over any other allocator |
//! | [`Direct`] | One driver allocation a block: device, pinned or managed |
//! | [`DriverPool`] | The driver's stream-ordered pool |
//! | [`Region`] | A heap that sleeps: it gives its pages back and keeps its addresses |
//! | [`limit`](Memory::limit), [`retry`](Memory::retry) | Bound the footprint; wait or make room when it is full |
//! | [`counted`](Memory::counted), [`logged`](Memory::logged), [`tracked`](Memory::tracked) | Peaks; a trace to replay; leaks with their call sites |
//!
//! Each of these is a [`Memory`], or dereferences to one. To write your own, implement
//! [`Allocator`] or [`Adaptor`].
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod adaptor;
mod allocator;
mod block;
mod budget;
mod buffer;
mod buffered;
mod graph;
mod heap;
mod host;
#[cfg(feature = "cudarc")]
mod interop;
mod kind;
mod memory;
mod paged;
mod peers;
mod placement;
mod region;
mod snapshot;
mod source;
mod sync;
mod vm;

#[doc(hidden)]
pub use adaptor::RawLog;
pub use adaptor::{Adaptor, Counted, LiveBlock, Logged, Statistics, Tracked};
pub use allocator::{Allocator, Request, Usage};
pub use block::{Block, Issuer, Rejected};
pub use budget::Budget;
pub use buffer::{Access, AsView, AsViewMut, Buffer, ChunksMut, View, ViewMut};
#[doc(hidden)]
pub use buffer::{Guard, Use};
pub use buffered::Buffered;
pub use bytemuck::Pod;
#[cfg(feature = "cudarc")]
pub use cudarc;
pub use gpu_core::sys::{Address, Advice, Location, MemoryKind, RawPool, RawStream};
pub use gpu_core::{
    ByteSize, Device, Error, Graph, GraphError, Limit, OutOfMemory, Result, Stream,
    is_out_of_memory,
};
pub use graph::{GraphMemory, GraphPool};
pub use heap::{
    Heap, HeapBuilder, HeapStatistics, RawCapture, RawHeap, RawHoldings, RawSpan, SpanState,
};
#[doc(hidden)]
pub use host::{Cores, ENOUGH_THREADS, StoreKind, memcpy};
#[cfg(feature = "cudarc")]
pub use interop::{CudarcRead, CudarcSlice, CudarcStream, CudarcWrite};
pub use kind::{HostVisible, Kind, Managed, OnDevice, Pinned};
pub use memory::Memory;
#[doc(hidden)]
pub use paged::{HeapPage, PagedRange};
#[doc(hidden)]
pub use peers::open_mappings;
pub use peers::{allow_peer_access, has_peer_access};
pub use region::{Contents, Region};
pub use snapshot::Snapshot;
#[doc(hidden)]
pub use source::DirectAllocation;
pub use source::{Direct, DriverPool};
#[doc(hidden)]
pub use vm::memset_ranges;
