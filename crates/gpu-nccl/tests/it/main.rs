//! Collectives on the simulator, where ranks are threads, and on NCCL, where they are processes.

mod arguments;
mod checking;
mod diagnosis;
mod failures;
mod faults;
mod features;
mod foreign_capture;
#[cfg(feature = "cudarc")]
mod interop;
mod job;
mod late_launch;
mod launched;
mod launchers;
mod lifecycle;
mod listener;
mod meeting;
mod operations;
mod registration;
mod shutdown;
mod versions;
