//! The host's own copy.

use gpu_core::sys::Address;

/// How a copy's destination is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Store {
    /// Through the cache, for bytes that this core may soon read.
    Cached,
    /// Around it. That saves reading each line before overwriting it, and a device fetches a line
    /// from memory about three times as fast as from a core's cache, so staging is always filled so.
    Streaming,
}

impl Store {
    /// The better way to write ordinary memory in a transfer of `total` bytes.
    pub(crate) fn for_total(total: usize) -> Self {
        if total >= 32 << 20 { Self::Streaming } else { Self::Cached }
    }
}

/// # Safety
///
/// Both ranges must be valid host memory, apart, and in no conflicting use.
#[inline]
pub(crate) unsafe fn memcpy(to: Address, from: Address, bytes: usize, store: Store) {
    let (to, from) = (to as *mut u8, from as *const u8);
    #[cfg(target_arch = "x86_64")]
    if store == Store::Streaming && bytes >= 1024 && is_x86_feature_detected!("avx2") {
        // SAFETY: as the caller promises, and the processor has the instructions.
        return unsafe { stream(to, from, bytes) };
    }
    let _ = store;
    // SAFETY: as the caller promises.
    unsafe { from.copy_to_nonoverlapping(to, bytes) }
}

/// # Safety
///
/// As [`memcpy`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream(to: *mut u8, from: *const u8, bytes: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    // Whole cache lines only: part of one would be written to memory on its own.
    let head = (to.addr().wrapping_neg() % 64).min(bytes);
    let tail = head + (bytes - head) / 64 * 64;
    // SAFETY: every access is within `bytes`, and the streaming stores are aligned.
    unsafe {
        from.copy_to_nonoverlapping(to, head);
        for at in (head..tail).step_by(64) {
            let low = _mm256_loadu_si256(from.add(at).cast());
            let high = _mm256_loadu_si256(from.add(at + 32).cast());
            _mm256_stream_si256(to.add(at).cast(), low);
            _mm256_stream_si256(to.add(at + 32).cast(), high);
        }
        // Streaming stores are not ordered with the store that says that the piece is done.
        _mm_sfence();
        from.add(tail).copy_to_nonoverlapping(to.add(tail), bytes - tail);
    }
}
