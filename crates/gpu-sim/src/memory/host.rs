//! Real host memory, for pinned and managed allocations.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;

use super::contents::UNWRITTEN;

/// From this size on, memory is mapped without reserving swap, so that it may exceed the machine's.
#[cfg(unix)]
const MAPPED_FROM: usize = 1 << 20;

/// Marking more than this as unwritten would commit memory that may never be used.
const MARKED: usize = 64 << 10;

pub(super) struct HostMemory {
    pointer: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns plain bytes.
unsafe impl Send for HostMemory {}

impl HostMemory {
    pub(super) fn new(bytes: u64) -> Option<Self> {
        let layout = Layout::from_size_align(usize::try_from(bytes).ok()?.max(1), 256).ok()?;
        let pointer = NonNull::new(obtain(layout))?;
        // SAFETY: the range is inside the new allocation.
        unsafe { pointer.write_bytes(UNWRITTEN, layout.size().min(MARKED)) };
        Some(Self { pointer, layout })
    }

    pub(super) fn address(&self) -> u64 {
        self.pointer.as_ptr().expose_provenance() as u64
    }

    /// Gives the contents back to the system where that is worth it, and keeps the addresses.
    pub(super) fn decommit(&self) {
        #[cfg(unix)]
        if self.layout.size() >= MAPPED_FROM {
            let (start, bytes) = (self.pointer.as_ptr().cast(), self.layout.size());
            // SAFETY: `obtain` mapped exactly this range, and it stays mapped.
            unsafe { libc::madvise(start, bytes, libc::MADV_DONTNEED) };
        }
    }
}

/// `layout` is not empty. The bytes are zeros, since safe code may read them before it writes.
/// Null means that there is no memory.
fn obtain(layout: Layout) -> *mut u8 {
    #[cfg(unix)]
    if layout.size() >= MAPPED_FROM {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let null = std::ptr::null_mut();
        // SAFETY: an anonymous mapping at an address of the system's choice touches nothing else.
        let pointer = unsafe { libc::mmap(null, layout.size(), access, flags, -1, 0) };
        return if pointer == libc::MAP_FAILED { null.cast() } else { pointer.cast() };
    }
    // SAFETY: the size is not 0.
    unsafe { alloc_zeroed(layout) }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        #[cfg(unix)]
        if self.layout.size() >= MAPPED_FROM {
            // SAFETY: `obtain` mapped exactly this range.
            unsafe { libc::munmap(self.pointer.as_ptr().cast(), self.layout.size()) };
            return;
        }
        // SAFETY: `obtain` allocated it with this layout.
        unsafe { dealloc(self.pointer.as_ptr(), self.layout) }
    }
}
