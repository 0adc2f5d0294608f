//! Getting pinned memory from the host quickly and near its device, and filling it.
//!
//! `cuMemHostAlloc` clears and pins small pages on one thread, and holds up every other thread's launches
//! meanwhile. It is about ten times quicker to map huge pages, touch them on several threads, and only then
//! have the driver register them.

#[cfg(target_os = "linux")]
mod anonymous;
mod cores;
mod memcpy;

#[cfg(target_os = "linux")]
pub(crate) use anonymous::{Anonymous, room};
pub use cores::Cores;
pub use memcpy::{StoreKind, memcpy};

/// More threads than this only share the same memory bandwidth.
pub const ENOUGH_THREADS: usize = 12;

/// Nothing says how much of the host's memory is available.
#[cfg(not(target_os = "linux"))]
pub(crate) fn room() -> Option<usize> {
    None
}

/// Other systems have none, and take the driver's pinned memory.
#[cfg(not(target_os = "linux"))]
pub(crate) enum Anonymous {}

#[cfg(not(target_os = "linux"))]
impl Anonymous {
    pub(crate) fn untouched(_: usize) -> Option<Self> {
        None
    }

    pub(crate) fn address(&self) -> gpu_core::sys::Address {
        match *self {}
    }
}
