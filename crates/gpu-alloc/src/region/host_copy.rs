//! The host memory in which a region's contents sleep.
//!
//! It comes in pieces, which are laid end to end and known by offsets. A copy for one trip is ordinary memory.
//! One that will serve many wakes is pinned, so that those take no work from the processor. Pinning takes
//! longer than the copy, so several threads prepare later pieces while the device fills the first.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, mpsc};
use std::thread;

use gpu_core::internal::{RelaxedMode, lock, or_leak};
use gpu_core::sys::{Address, MemoryKind};
use gpu_core::{Device, Error, OutOfMemory, Result};

use super::threads::spawn;
use crate::allocator::is_exhausted;
use crate::host::{Anonymous, has_room};
use crate::source::DirectAllocation;

/// The driver pins one piece at a time. Meanwhile the other threads touch theirs.
const PINNING_THREADS: u64 = 2;
/// Likewise it unpins one at a time, and the other threads give theirs to the system.
const FREEING_THREADS: usize = 8;

pub(super) struct HostCopy {
    device: Device,
    /// In the order of their offsets.
    pieces: Vec<Piece>,
}

struct Piece {
    offsets: Range<u64>,
    memory: PieceMemory,
}

/// Dropping either kind frees nothing, since a forked child has neither.
enum PieceMemory {
    Pinned(DirectAllocation),
    Pageable(ManuallyDrop<Anonymous>),
}

/// What a [`HostCopy`] should grow to.
pub(super) struct Growth {
    /// The offset to reach.
    pub(super) end: u64,
    /// The size of each new piece.
    pub(super) step: u64,
    pub(super) pinned: bool,
}

/// Some of a [`HostCopy`], within one piece.
pub(super) struct Part {
    /// Its distance from the start of the offsets that were asked for.
    pub(super) offset: u64,
    pub(super) address: Address,
    pub(super) len: usize,
    pub(super) pinned: bool,
}

/// A [`HostCopy`] to which pieces are still being added.
pub(super) struct Growing<'a> {
    copy: &'a mut HostCopy,
    arrivals: &'a mpsc::Receiver<NewPiece>,
    /// Makes the next piece on this thread, if there is one left.
    make_here: &'a dyn Fn() -> Option<NewPiece>,
}

/// A new piece with its length.
type NewPiece = Result<(PieceMemory, u64)>;

impl HostCopy {
    pub(super) fn new(device: &Device) -> Self {
        Self { device: device.clone(), pieces: Vec::new() }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.pieces.iter().map(Piece::len).sum()
    }

    pub(super) fn has_pinned(&self) -> bool {
        self.pieces.iter().any(|piece| matches!(piece.memory, PieceMemory::Pinned(_)))
    }

    /// The offset after the last piece.
    pub(super) fn end(&self) -> u64 {
        self.pieces.last().map_or(0, |piece| piece.offsets.end)
    }

    /// Lays the pieces end to end from 0, for new contents.
    pub(super) fn rewind(&mut self) {
        let mut end = 0;
        for piece in &mut self.pieces {
            piece.offsets = end..end + piece.len();
            end = piece.offsets.end;
        }
    }

    /// Where `offsets` lie.
    pub(super) fn parts(&self, offsets: Range<u64>) -> impl Iterator<Item = Part> {
        let Range { start, end } = offsets;
        let first = self.pieces.partition_point(|piece| piece.offsets.end <= start);
        let inside = self.pieces[first..].iter().take_while(move |piece| piece.offsets.start < end);
        inside.map(move |Piece { offsets, memory }| {
            let (from, to) = (offsets.start.max(start), offsets.end.min(end));
            let (base, pinned) = match memory {
                PieceMemory::Pinned(memory) => (memory.address(), true),
                PieceMemory::Pageable(memory) => (memory.address(), false),
            };
            let (address, len) = (base + (from - offsets.start), (to - from) as usize);
            Part { offset: from - start, address, len, pinned }
        })
    }

    /// Runs `work` while it grows.
    pub(super) fn grow_during(
        &mut self,
        Growth { end, step, pinned }: Growth,
        work: impl FnOnce(&mut Growing<'_>) -> Result<()>,
    ) -> Result<()> {
        let (device, lacking) = (self.device.clone(), end.saturating_sub(self.end()));
        let no_room = || OutOfMemory::new(device.ordinal(), MemoryKind::Pinned, lacking as usize);
        // Piece by piece, the host would be drained before the lack showed.
        if lacking > 0 && has_room(lacking) == Some(false) {
            return Err(no_room().into());
        }
        let claimed = AtomicU64::new(0);
        let make = || {
            let left = lacking.checked_sub(claimed.fetch_add(step, Relaxed));
            let len = left.filter(|&left| left > 0)?.min(step);
            if let Some(memory) = (!pinned).then(|| Anonymous::untouched(len as usize)).flatten() {
                return Some(Ok((PieceMemory::Pageable(ManuallyDrop::new(memory)), len)));
            }
            Some(match DirectAllocation::new(&device, MemoryKind::Pinned, len as usize) {
                Err(error) if is_exhausted(&error) => Err(no_room().into()),
                memory => memory.map(|memory| (PieceMemory::Pinned(memory), len)),
            })
        };
        thread::scope(|scope| {
            let (sender, arrivals) = mpsc::channel();
            for _ in 1..if pinned { lacking.div_ceil(step).min(PINNING_THREADS + 1) } else { 0 } {
                let (sender, make) = (sender.clone(), &make);
                spawn(scope, &device, move || {
                    std::iter::from_fn(make).for_each(|piece| drop(sender.send(piece)));
                });
            }
            drop(sender);
            let result = work(&mut Growing { copy: self, arrivals: &arrivals, make_here: &make });
            claimed.fetch_max(lacking, Relaxed);
            arrivals.into_iter().flatten().for_each(|piece| self.push(piece));
            result
        })
    }

    /// Frees the pieces that hold none of `used`.
    ///
    /// # Safety
    ///
    /// No queued work may use any piece.
    pub(super) unsafe fn free_all_but(&mut self, used: impl Iterator<Item = Range<u64>>) {
        let mut kept = vec![false; self.pieces.len()];
        for Range { start, end } in used {
            let first = self.pieces.partition_point(|piece| piece.offsets.end <= start);
            let last = self.pieces.partition_point(|piece| piece.offsets.start < end);
            kept[first..last.max(first)].fill(true);
        }
        let mut kept = kept.into_iter();
        let unused: Vec<_> = self.pieces.extract_if(.., |_| kept.next() == Some(false)).collect();
        if !unused.is_empty() {
            let device = self.device.clone();
            // Unpinning waits for the whole device. This fails only in a forked child, which frees nothing.
            // SAFETY: as the caller promises.
            let _ = self.device.between_captures(move || unsafe { free(&device, unused) });
        }
    }

    fn push(&mut self, (memory, len): (PieceMemory, u64)) {
        self.pieces.push(Piece { offsets: self.end()..self.end() + len, memory });
    }
}

impl Drop for HostCopy {
    fn drop(&mut self) {
        // SAFETY: each sleep and wake ends with a wait for its copies, whatever else has failed.
        unsafe { self.free_all_but(std::iter::empty()) };
    }
}

impl Growing<'_> {
    /// Blocks until the copy reaches the offset `end`.
    pub(super) fn reaching(&mut self, end: u64) -> Result<&HostCopy> {
        while self.copy.end() < end {
            // With no other thread at work, the channel is closed.
            let next = self.arrivals.recv().ok().or_else(self.make_here);
            let lost = Error::WouldDeadlock { what: "a thread that pins memory has ended early" };
            self.copy.push(next.ok_or(lost)??);
        }
        Ok(self.copy)
    }
}

impl Piece {
    fn len(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }
}

/// # Safety
///
/// The pieces must be of `device`, and no queued work may use them.
unsafe fn free(device: &Device, pieces: Vec<Piece>) {
    let (threads, pieces) = (pieces.len().min(FREEING_THREADS), Mutex::new(pieces));
    let (next, _relaxed) = (|| lock(&pieces).pop(), RelaxedMode::new(device));
    let work = || {
        while let Some(piece) = next() {
            match piece.memory {
                PieceMemory::Pageable(memory) => drop(ManuallyDrop::into_inner(memory)),
                PieceMemory::Pinned(mut memory) => {
                    // SAFETY: as the caller promises, and the piece is dropped after a success.
                    or_leak("a region's host copy", || unsafe { memory.free(device) });
                }
            }
        }
    };
    thread::scope(|scope| {
        (1..threads).for_each(|_| spawn(scope, device, work));
        work();
    });
}
