//! A region used by bare addresses, as C callers do.

use gpu_core::Result;
use gpu_core::internal::Permit;

use super::Region;
use crate::RawHeap;

impl Region {
    /// Its heap, by addresses.
    ///
    /// # Safety
    ///
    /// Each allocation must hold a permit from [`admit_raw`](Self::admit_raw), and only the region may
    /// trim. No work on a block may be queued from the start of a sleep until the end of the next wake.
    #[doc(hidden)]
    pub unsafe fn raw_heap(&self) -> RawHeap {
        RawHeap::of_handle(self.sleeper.heap.clone())
    }

    /// Fails while it is asleep, and otherwise keeps it awake for an allocation.
    #[doc(hidden)]
    pub fn admit_raw(&self) -> Result<Permit> {
        self.sleeper.gate.admit(true)
    }

    /// As [`RawHeap::release_all`].
    #[doc(hidden)]
    pub fn release_all(&self) -> Result<()> {
        self.sleeper.trimming(|| self.sleeper.heap.release_all())
    }

    /// Does what follows the free of a buffer, for a raw block.
    #[doc(hidden)]
    pub fn tidy_after_free(&self) {
        self.sleeper.free_host_copy_if_empty();
    }
}
