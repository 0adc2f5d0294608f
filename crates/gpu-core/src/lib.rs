//! Devices, streams and the error type that the other crates share.
//!
//! A [`Device`] is one GPU, in its primary context, so its streams and memory mix with those of
//! other libraries. A [`Stream`] is a queue of work on it. Both are cheap to clone and work from
//! any thread, and no call changes the thread's current context.
//!
//! Two words keep one meaning throughout: to *wait* orders one stream behind another and returns at
//! once, and to *synchronize* blocks the calling thread.
//!
//! ```
//! use gpu_core::Device;
//!
//! # let device = Device::with_driver(gpu_sim::Sim::new(), 0)?;
//! # #[cfg(any())]
//! let device = Device::open(0)?;
//! let (io, compute) = (device.stream()?, device.stream()?);
//! compute.wait_for(&io)?;
//! compute.synchronize()?;
//! assert!(io.is_idle()?);
//! # Ok::<(), gpu_core::Error>(())
//! ```
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod argument;
mod attached;
mod backoff;
mod blocking;
mod byte_size;
mod callback;
mod capture;
mod device;
mod error;
mod foreign;
mod gate;
mod graph;
mod graph_error;
mod handle;
#[doc(hidden)]
pub mod internal;
mod kernel;
mod module;
mod out_of_memory;
mod passive;
mod permit;
mod point;
mod quiesce;
mod range;
mod reclaim;
mod stream;
mod stream_index;
mod timeline;

pub use argument::{Argument, Arguments, ByValue};
pub use byte_size::ByteSize;
pub use capture::Capture;
pub use device::{Device, MemoryInfo, driver_calls};
pub use error::{Error, Result};
pub use gpu_sys as sys;
pub use gpu_sys::{ComputeCapability, Driver, LaunchShape, Properties, RawGraph, RawStream};
pub use graph::Graph;
pub use graph_error::GraphError;
pub use kernel::{Kernel, KernelError};
pub use module::Module;
pub use out_of_memory::{Limit, OutOfMemory, is_out_of_memory};
pub use range::ProfileRange;
pub use stream::Stream;
