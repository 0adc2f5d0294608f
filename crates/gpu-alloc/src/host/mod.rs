//! Getting pinned memory from the host quickly and near its device, and filling it.
//!
//! `cuMemHostAlloc` clears and pins small pages on one thread, and holds up every other thread's launches
//! meanwhile. It is about ten times quicker to map huge pages, touch them on several threads, and only then
//! have the driver register them.

#[cfg(target_os = "linux")]
mod anonymous;
mod cores;
mod memcpy;
mod room;

#[cfg(target_os = "linux")]
pub(crate) use anonymous::Anonymous;
pub use cores::Cores;
pub use memcpy::{StoreKind, memcpy};
pub(crate) use room::has_room;

/// More threads than this only share the same memory bandwidth.
pub const ENOUGH_THREADS: usize = 12;

/// The most threads that are worth running on the cores `near` a device, or else on any.
pub(crate) fn useful_threads(near: Option<&Cores>) -> usize {
    let anywhere = || std::thread::available_parallelism().map_or(1, usize::from);
    near.map_or_else(anywhere, Cores::count).min(ENOUGH_THREADS)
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
