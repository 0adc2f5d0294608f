//! A simulated CUDA driver that finds races, leaks and bad error handling without a GPU.
//!
//! [`Sim`] implements [`Driver`] on host memory. Its streams are asynchronous and its kernels are
//! closures. Each operation is checked when it is enqueued, against what the program has ordered
//! before it, so a missing wait is found in whichever order the work happens to run:
//!
//! ```
//! use gpu_sim::{Driver, MemoryKind, ReportKind, Sim};
//!
//! let sim = Sim::new();
//! let (one, other) = (sim.stream_create(0, 0)?, sim.stream_create(0, 0)?);
//! let memory = sim.allocate(0, MemoryKind::Device, 1024)?;
//! // SAFETY: the handles are live, and simulated device memory survives a race.
//! unsafe {
//!     sim.fill(0, memory, 1, 1024, one)?;
//!     sim.fill(0, memory, 2, 1024, other)?;
//! }
//! assert_eq!(sim.reports()[0].kind(), ReportKind::Race);
//! # Ok::<(), gpu_sim::DriverError>(())
//! ```
//!
//! A [`Schedule`] and [`Sim::hold`] pin the order of work. [`Sim::fail_call`],
//! [`Sim::out_of_memory_at`], [`Sim::poison`] and [`Builder::without`] make the driver fail.
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod builder;
mod call;
mod capture_mode;
mod check;
mod driver;
mod engine;
mod event;
mod execute;
mod fault;
mod graph;
mod kernel;
mod ledger;
mod memory;
mod module;
mod nccl;
mod process;
mod queue;
mod range_map;
mod report;
mod schedule;
mod sim;
mod site;
mod state;
mod stream;
mod submit;
mod transfer;
mod word;

pub use builder::{Builder, Capability};
pub use gpu_sys::{
    Address, Driver, DriverError, DriverResult, LaunchShape, MemoryKind, Properties, RawStream,
    Status,
};
pub use kernel::{Access, Kernel};
pub use module::{Launch, Plan};
pub use report::{Report, ReportKind};
pub use schedule::{Hold, Schedule};
pub use sim::Sim;
