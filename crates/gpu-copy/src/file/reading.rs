//! Filling memory from a file.

use std::fs::File;
use std::ops::Range;
use std::slice;

use gpu_alloc::ENOUGH_THREADS;
use gpu_core::sys::Address;

use super::Tally;
use super::bounce::{BOUNCE_BYTES, Bounce};
use super::cache::Residency;
use super::disk::Disk;
use super::layout::{Layout, Span, steps};
use super::prefix::Prefix;
use super::system::Io;
use crate::Result;
use crate::queue::{Move, Queue};
use crate::route::Crossing;
use crate::staging::{Chunk, CopyThreads, PieceWork, StoreKind, memcpy};
use crate::transfer::Progress;

/// How much is read into host memory between two reports of progress.
const STEP: usize = 32 << 20;

/// Copying this much out of the page cache costs about as much as another system call in a sandbox.
const GAP: usize = 32 << 10;

/// Up to this many copies a chunk are made one by one. So a model's few small tensors do not load the
/// gather kernel, which takes longer than they do.
const FEW: usize = 16;

/// What a layout's addresses are, and who fills them.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    Host(&'a CopyThreads),
    Device(&'a Queue<'a>),
}

/// Fills the memory of `layout` from `file`, and reads what is not cached as `cold` says.
///
/// # Safety
///
/// The layout's rows must not overlap in memory, and must lie in destinations that are linked for
/// `target` and stay borrowed.
pub(super) unsafe fn read(
    (file, cold): (&File, Io),
    layout: &Layout,
    target: Target<'_>,
    tally: &mut Tally<'_>,
) -> Result<Progress> {
    if layout.total() == 0 {
        return Ok(Progress::Done);
    }
    let (reading, disk) = (Reading { layout, target }, Disk::new((file, cold), layout));
    let Residency { cached, cold } = Residency::of((file, disk.io), layout);
    tracing::debug!(?cached, ?cold, "reading a file");

    let (mut progress, mut prefix) = (Progress::Done, Prefix::default());
    let finished = &mut |range| match prefix.finish(range) {
        0 => Ok(()),
        more => tally.add(more),
    };
    for range in cached {
        progress = reading.run(range, &|piece| reading.read_cached(&disk, piece), finished)?;
    }
    if !cold.is_empty() {
        disk.read_cold(&cold, &mut |span, bytes| {
            let fill = |piece: Chunk| {
                reading.place(piece.offset..piece.offset + piece.bytes, span, bytes, piece);
                Ok(())
            };
            reading.run(span.transfer.clone(), &fill, finished).map(|later| progress = later)
        })?;
    }
    Ok(progress)
}

/// Made only by [`read`], whose caller vouches for the layout's memory.
struct Reading<'a> {
    layout: &'a Layout,
    target: Target<'a>,
}

impl Reading<'_> {
    /// Has `fill` produce `range` of the transfer in pieces, and sends them on to the device if they
    /// are for one. A piece's offset is from the start of the transfer.
    fn run(
        &self,
        range: Range<usize>,
        fill: &PieceWork<'_>,
        finished: &mut dyn FnMut(Range<usize>) -> Result<()>,
    ) -> Result<Progress> {
        let queue = match self.target {
            Target::Device(queue) => queue,
            Target::Host(threads) => {
                for step in steps(range, STEP) {
                    threads
                        .run(Chunk { offset: step.start, address: 0, bytes: step.len() }, fill)?;
                    finished(step)?;
                }
                return Ok(Progress::Done);
            }
        };
        let shifted = |chunk: Chunk| Chunk { offset: range.start + chunk.offset, ..chunk };
        queue.stage_up_reporting(
            range.len(),
            &|piece| fill(shifted(piece)),
            &mut |chunk| finished(shifted(chunk).offset..shifted(chunk).offset + chunk.bytes),
            &mut |chunk, pinned| {
                // SAFETY: each move is from the chunk's lease to a linked destination, and no two
                // write the same byte.
                unsafe { enqueue(queue, self.layout, shifted(chunk), pinned, Crossing::FromHost) }
            },
        )
    }

    fn read_cached(&self, disk: &Disk<'_>, piece: Chunk) -> Result<()> {
        let range = piece.offset..piece.offset + piece.bytes;
        self.layout.spans(range, GAP, BOUNCE_BYTES).try_for_each(|span| {
            if let Some(to) = self.in_place(&span, piece) {
                // SAFETY: it is initialised host memory of a destination or of the piece's lease, and this thread's alone.
                let into = unsafe { slice::from_raw_parts_mut(to as *mut u8, span.bytes) };
                return disk.read(into, span.offset, span.bytes);
            }
            Bounce::with(|bounce| {
                let bytes = bounce.first(span.bytes)?;
                disk.read(bytes, span.offset, span.bytes)?;
                self.place(span.transfer.clone(), &span, bytes, piece);
                Ok(())
            })
        })
    }

    /// Where the system can put `span` itself, which saves a copy.
    ///
    /// It writes through the cache, and a device fetches slowly from the caches of a few cores. So a few threads read into
    /// small buffers that stay there, and write the ring around the cache.
    fn in_place(&self, span: &Span, piece: Chunk) -> Option<Address> {
        let destination = self.layout.address_of(span)?;
        match self.target {
            Target::Host(_) => Some(destination),
            Target::Device(queue) => (queue.threads().count() >= ENOUGH_THREADS)
                .then(|| piece.address + (span.transfer.start - piece.offset) as Address),
        }
    }

    /// Copies `range` of the transfer, which lies within both `span` and `piece`, out of the span's
    /// `bytes`.
    fn place(&self, range: Range<usize>, span: &Span, bytes: &[u8], piece: Chunk) {
        for row in self.layout.rows(range) {
            let from = &bytes[(row.offset - span.offset) as usize..][..row.bytes];
            let (to, store) = match self.target {
                Target::Host(_) => (row.address, StoreKind::for_total(self.layout.total())),
                Target::Device(_) => {
                    (piece.address + (row.at - piece.offset) as Address, StoreKind::Streaming)
                }
            };
            // SAFETY: the row is within a destination on the host, or within the piece's lease. Only
            // this thread has the piece.
            unsafe { memcpy(to, from.as_ptr() as Address, row.bytes, store) };
        }
    }
}

/// Queues the copies between a chunk of staging memory and the layout's memory.
///
/// # Safety
///
/// As [`Queue::scatter`], for those moves.
pub(super) unsafe fn enqueue(
    queue: &Queue<'_>,
    layout: &Layout,
    chunk: Chunk,
    pinned: bool,
    crossing: Crossing,
) -> Result<()> {
    let rows = layout.runs_in_memory(chunk.offset..chunk.offset + chunk.bytes);
    let moves = Vec::from_iter(rows.map(|row| {
        let staged = chunk.address + (row.at - chunk.offset) as Address;
        match crossing {
            Crossing::ToHost => Move::new(staged, row.address, row.bytes),
            _ => Move::new(row.address, staged, row.bytes),
        }
    }));
    // SAFETY: as the caller promises.
    unsafe {
        match moves.len() {
            ..=FEW => moves.into_iter().try_for_each(|one| queue.copy(one)),
            _ => queue.scatter(&moves, pinned.then_some(crossing)),
        }
    }
}
