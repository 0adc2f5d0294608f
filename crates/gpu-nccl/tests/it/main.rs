//! Collectives on the simulator, where ranks are threads, and on NCCL, where they are processes.

mod arguments;
mod diagnosis;
mod failures;
mod faults;
mod features;
#[cfg(feature = "cudarc")]
mod interop;
mod job;
mod launched;
mod lifecycle;
mod listener;
mod meeting;
mod operations;
