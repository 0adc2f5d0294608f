//! The host memory that the two sides of a channel share: a header, signals and a queue for each.
//!
//! The other process can write any of it at any time. So it is seen only as atomic words, and each value
//! that is read from it is checked before it is used.
//!
//! A signal is 64 bits. The sender's GPU writes the low half, with a count. The receiver's stream waits
//! until all 64 bits reach that count, so its host can end every wait, present and future, by setting the
//! high half. No late write by the sender can undo that, and the low half still tells the truth.

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;

use memmap2::{MmapOptions, MmapRaw};

use crate::wire::memfd;
use crate::{Address, Error, Result};

/// For each direction. That many sends can be queued and not yet run.
pub(super) const SIGNALS: usize = 4096;
/// A message of one block takes this many words, and a longer one fewer for each block.
const WORDS_PER_BLOCK: usize = 6;

/// The places below are in words. Each part starts on a page of the host, which may have 64 KiB.
const SIGNALS_AT: usize = 16 << 10;
const QUEUES_AT: usize = SIGNALS_AT + 2 * 2 * SIGNALS;
/// Each field of a header has its own cache lines.
const FIELD: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Listener = 0,
    Caller = 1,
}

impl Side {
    pub(super) fn other(self) -> Self {
        if self == Self::Listener { Self::Caller } else { Self::Listener }
    }
}

/// What one side sends through, and says of itself.
#[derive(Clone, Copy)]
pub(super) struct Outlet<'a> {
    /// Its watchdog counts here while the process runs.
    pub(super) heartbeat: &'a AtomicU32,
    /// Set before it ends waits by force. Its streams may write any block from then on.
    pub(super) gave_up: &'a AtomicU32,
    /// How many words it has put in the queue, wrapping.
    pub(super) posted: &'a AtomicU32,
    /// How many threads of the other side sleep on `posted`.
    pub(super) sleepers: &'a AtomicU32,
    signals: &'a [AtomicU32],
    /// A ring, whose length is a power of two.
    pub(super) queue: &'a [AtomicU32],
}

impl Outlet<'_> {
    /// The low half of a signal, which has the signal's address.
    pub(super) fn count(&self, signal: usize) -> &AtomicU32 {
        &self.signals[2 * signal]
    }

    /// Its high half.
    pub(super) fn release(&self, signal: usize) -> &AtomicU32 {
        &self.signals[2 * signal + 1]
    }

    pub(super) fn address(&self, signal: usize) -> Address {
        self.count(signal).as_ptr().expose_provenance() as Address
    }
}

#[derive(Debug)]
pub(super) struct Control {
    mapping: MmapRaw,
    queue_words: usize,
}

impl Control {
    /// A block is in one unread message at most, so a queue of this length is never full.
    fn queue_words(blocks: usize) -> usize {
        (WORDS_PER_BLOCK * blocks).next_power_of_two()
    }

    fn bytes(blocks: usize) -> usize {
        size_of::<u32>() * (QUEUES_AT + 2 * Self::queue_words(blocks))
    }

    /// The file for a channel of `blocks`.
    pub(super) fn file(blocks: usize) -> Result<OwnedFd> {
        memfd::zeros(Self::bytes(blocks))
    }

    pub(super) fn map(file: &OwnedFd, blocks: usize) -> Result<Self> {
        let (size, needed) = (memfd::sealed_size(file)?, Self::bytes(blocks));
        if size != needed {
            let what = format!("the control memory has {size} bytes in place of {needed}");
            return Err(Error::malformed(what));
        }
        let mapping = MmapOptions::new().len(size).map_raw(file);
        let mapping = mapping.map_err(Error::io("map the control memory"))?;
        Ok(Self { mapping, queue_words: Self::queue_words(blocks) })
    }

    /// The address and the size of the part that streams use.
    pub(super) fn signals(&self) -> (Address, usize) {
        (self.outlet(Side::Listener).address(0), size_of::<u32>() * (QUEUES_AT - SIGNALS_AT))
    }

    pub(super) fn outlet(&self, side: Side) -> Outlet<'_> {
        let (start, len) = (self.mapping.as_ptr().cast(), self.mapping.len() / size_of::<u32>());
        // SAFETY: the mapping is aligned, cannot shrink and lives as long as `self`, any bytes are valid
        // atomics, and this process uses it in no other way.
        let words: &[AtomicU32] = unsafe { std::slice::from_raw_parts(start, len) };
        let field = |index: usize| &words[(2 * index + side as usize) * FIELD];
        let part = |at: usize, len: usize| &words[at + side as usize * len..][..len];
        Outlet {
            heartbeat: field(0),
            gave_up: field(1),
            posted: field(2),
            sleepers: field(3),
            signals: part(SIGNALS_AT, 2 * SIGNALS),
            queue: part(QUEUES_AT, self.queue_words),
        }
    }
}
