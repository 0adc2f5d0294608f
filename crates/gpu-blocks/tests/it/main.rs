//! The growable buffer and the block pool, on the simulator and on CUDA.

mod checker;
mod faults;
mod growable;
mod interop;
mod kit;
mod misuse;
mod ordering;
mod pool;
mod programs;
mod reentry;
mod regions;
mod serve;
