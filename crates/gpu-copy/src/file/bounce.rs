//! Memory between a system call and the rows that it moves.

use std::cell::Cell;

use memmap2::MmapMut;

use super::system::BLOCK;
use crate::{Error, Result};

/// The most that one system call moves through a thread's own buffer, which then stays in its cache.
pub(super) const BOUNCE_BYTES: usize = 256 << 10;

const HUGE_PAGE: usize = 2 << 20;

/// A buffer that grows, and is aligned for direct I/O.
#[derive(Default)]
pub(super) struct Bounce {
    mapping: Option<MmapMut>,
    /// Where the buffer starts in the mapping.
    start: usize,
}

impl Bounce {
    /// Its first `bytes`. They keep their contents unless it has to grow.
    pub(super) fn first(&mut self, bytes: usize) -> Result<&mut [u8]> {
        let mapping = match self.mapping.take() {
            Some(mapping) if mapping.len() - self.start >= bytes => mapping,
            _ => self.map(bytes).map_err(|_| Error::HostOutOfMemory { bytes })?,
        };
        Ok(&mut self.mapping.insert(mapping)[self.start..][..bytes])
    }

    /// A large buffer starts on a huge page. Direct I/O pins each page and gives it to the disk as a segment of its
    /// own, which can halve the rate with small pages.
    fn map(&mut self, bytes: usize) -> std::io::Result<MmapMut> {
        let bytes = bytes.max(BOUNCE_BYTES).next_multiple_of(BLOCK);
        if bytes < HUGE_PAGE {
            self.start = 0;
            return MmapMut::map_anon(bytes);
        }
        let mapping = MmapMut::map_anon(bytes + BLOCK + HUGE_PAGE)?;
        self.start = mapping.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        #[cfg(target_os = "linux")]
        let _ = mapping.advise_range(memmap2::Advice::HugePage, self.start, HUGE_PAGE);
        Ok(mapping)
    }

    /// Lends this thread's buffer to `work`.
    pub(super) fn with<R>(work: impl FnOnce(&mut Self) -> R) -> R {
        thread_local!(static KEPT: Cell<Bounce> = Cell::default());
        let mut bounce = KEPT.try_with(Cell::take).unwrap_or_default();
        let result = work(&mut bounce);
        let _ = KEPT.try_with(|kept| kept.set(bounce));
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_aligned_at_every_size_and_keeps_its_contents_until_it_grows() -> Result<()> {
        let mut bounce = Bounce::default();
        for bytes in [1, BOUNCE_BYTES + 1, HUGE_PAGE, 2 * HUGE_PAGE + 5] {
            let buffer = bounce.first(bytes)?;
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % BLOCK), (bytes, 0));
            buffer.fill(7);
            assert!(bounce.first(bytes)?.iter().all(|&byte| byte == 7));
        }
        Ok(())
    }
}
