//! The host's own copy.

use gpu_core::sys::Address;

/// How a copy's destination is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreKind {
    /// Through the cache, for bytes that this core may soon read.
    Cached,
    /// Around it. That saves reading each line before overwriting it, and a device fetches a line
    /// from memory about three times as fast as from a core's cache, so staging is always filled so.
    Streaming,
}

impl StoreKind {
    /// The better way to write ordinary memory in a transfer of `total` bytes.
    #[inline]
    pub fn for_total(total: usize) -> Self {
        if total >= 32 << 20 { Self::Streaming } else { Self::Cached }
    }
}

/// Copies `bytes` on this thread.
///
/// # Safety
///
/// Both ranges must be valid host memory, apart, and in no conflicting use.
#[inline]
pub unsafe fn memcpy(to: Address, from: Address, bytes: usize, store: StoreKind) {
    let (to, from) = (to as *mut u8, from as *const u8);
    #[cfg(target_arch = "x86_64")]
    if store == StoreKind::Streaming && bytes >= 1024 && is_x86_feature_detected!("avx2") {
        // SAFETY: as the caller promises, and the processor has the instructions.
        return unsafe { stream(to, from, bytes, *IS_INTEL) };
    }
    let _ = store;
    // SAFETY: as the caller promises.
    unsafe { from.copy_to_nonoverlapping(to, bytes) }
}

/// Intel's processors fetch ahead within each page, so reading several by turns makes this copy,
/// timed alone, a quarter faster. On AMD's it is three times slower.
#[cfg(target_arch = "x86_64")]
static IS_INTEL: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
    #[allow(unused_unsafe, reason = "the function is safe in later versions of Rust")]
    // SAFETY: every x86-64 processor has the instruction.
    let vendor = unsafe { std::arch::x86_64::__cpuid(0) };
    [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes).as_flattened() == b"GenuineIntel"
});

/// # Safety
///
/// As [`memcpy`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn stream(to: *mut u8, from: *const u8, bytes: usize, by_turns: bool) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    const PAGES: usize = 8;

    // Whole cache lines only: part of one would be written to memory on its own.
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let whole = |unit: usize| head + (bytes - head) / unit * unit;
    let (middle, tail) = (if by_turns { whole(PAGES * PAGE) } else { head }, whole(LINE));
    // SAFETY: every access is within `bytes`, and the streaming stores are aligned.
    unsafe {
        let line = |at: usize| {
            let low = _mm256_loadu_si256(from.add(at).cast());
            let high = _mm256_loadu_si256(from.add(at + 32).cast());
            _mm256_stream_si256(to.add(at).cast(), low);
            _mm256_stream_si256(to.add(at + 32).cast(), high);
        };
        from.copy_to_nonoverlapping(to, head);
        for first in (head..middle).step_by(PAGES * PAGE) {
            for at in (first..first + PAGE).step_by(2 * LINE) {
                for page in 0..PAGES {
                    line(at + page * PAGE);
                    line(at + page * PAGE + LINE);
                }
            }
        }
        for at in (middle..tail).step_by(LINE) {
            line(at);
        }
        // Streaming stores are not ordered with the store that says that the piece is done.
        _mm_sfence();
        from.add(tail).copy_to_nonoverlapping(to.add(tail), bytes - tail);
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    #[test]
    fn either_order_of_streaming_copies_exactly_its_bytes() {
        assert!(is_x86_feature_detected!("avx2"), "this test needs AVX2");
        let (mut random, mut from) = (fastrand::Rng::with_seed(1), vec![0; 100_000]);
        random.fill(&mut from);
        for round in 0..200 {
            let (skip, start) = (random.usize(..70), random.usize(..70));
            let (bytes, mut to) =
                (random.usize(..3) * 32768 + random.usize(..300), vec![7; 100_000]);
            let mut expected = to.clone();
            expected[start..][..bytes].copy_from_slice(&from[skip..][..bytes]);
            // SAFETY: both ranges are within their vectors, and the processor has the instructions.
            unsafe {
                super::stream(
                    to[start..].as_mut_ptr(),
                    from[skip..].as_ptr(),
                    bytes,
                    round % 2 == 0,
                )
            };
            assert!(to == expected, "{bytes} bytes from {skip} to {start}");
        }
    }
}
