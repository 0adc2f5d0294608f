//! Collectives on the simulator, where ranks are threads, and on NCCL, where they are processes.

mod arguments;
mod diagnosis;
mod failures;
mod faults;
mod features;
mod job;
mod launched;
mod lifecycle;
mod listener;
mod meeting;
mod operations;
