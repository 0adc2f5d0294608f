//! The allocators and buffers. On the simulator, every test runs under the checker.

mod accounts;
mod adaptors;
mod adopted;
mod buffered;
mod buffers;
mod busy;
mod catalogue;
mod contract;
mod edges;
mod faults;
mod footprint;
mod graph_pools;
mod heap;
mod layers;
mod mixed;
mod pinning;
mod process;
mod programs;
mod raw;
mod raw_busy;
mod raw_capture;
mod reclaim;
mod reentry;
mod sleep;
mod soak;
mod transfer;

const MIB: usize = 1 << 20;
