//! The conformance suite, which runs on the simulator and on CUDA, and the simulator's own tests.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each block is a script of driver calls on handles and memory that its test made and \
              keeps until the work has run; the deliberate bugs run only on the simulator"
)]

mod checker;
mod conformance;
mod faults;
#[cfg(target_os = "linux")]
mod host_pages;
mod kernels;
mod model;
#[cfg(target_os = "linux")]
mod processes;
mod quirks;
mod rig;
mod scale;
mod schedules;
