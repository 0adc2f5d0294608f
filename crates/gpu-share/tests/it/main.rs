//! Sharing between two sides: processes of one simulator, or on CUDA one process or real ones.
#![cfg(target_os = "linux")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each block uses its own test's memory, or opens a connection to this crate or a mock, and \
              no kernel takes an address from what comes through it"
)]

#[macro_use]
mod world;

mod caches;
mod captures;
mod channel;
mod failures;
mod faults;
mod kills;
mod misuse;
mod process;
mod publish;
mod trust;
mod uses;
