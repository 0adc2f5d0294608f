//! The library under `gpurt run`. It has no Rust interface: use the command, or the crate `gpu-run`.
//!
//! It exports some of the CUDA driver's own functions, and is loaded before the driver. Each of these
//! *hooks* serves the call or passes it on unchanged. The heap and the copier call the real driver
//! directly, so their calls never come back here.
//!
//! | Module | Job |
//! |---|---|
//! | `real`, `settings`, `report` | The real driver; the environment; the log, the figures and the messages |
//! | `served`, `devices` | One device's heap and blocks; which contexts have one, and for how long |
//! | `graphs`, `results` | The program's captures and how long their graphs live; the blocks that a launch leaves |
//! | `memory`, `pools`, `pointers`, `copies` | What the hooks do |
//! | `exports` | The list of hooks, and `cuGetProcAddress` |
//!
//! In a forked child every hook passes its call on before it takes a lock.
#![cfg(target_os = "linux")]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod copies;
mod devices;
mod exports;
mod graphs;
mod memory;
mod pointers;
mod pools;
mod real;
mod report;
mod results;
mod served;
mod settings;
