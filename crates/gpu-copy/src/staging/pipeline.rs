//! Keeping the threads and the link busy at the same time.

use std::collections::VecDeque;

use gpu_core::sys::Address;

use super::{BACKOFF, Lease, PieceWork};
use crate::Result;
use crate::queue::Queue;
use crate::transfer::Progress;

/// A stretch of a transfer, and the host memory that holds it.
#[derive(Clone, Copy)]
pub(crate) struct Chunk {
    /// From the start of the transfer.
    pub(crate) offset: usize,
    pub(crate) address: Address,
    pub(crate) bytes: usize,
}

impl Chunk {
    pub(crate) fn part(self, start: usize, bytes: usize) -> Self {
        Self { offset: self.offset + start, address: self.address + start as Address, bytes }
    }
}

/// Queues the device's side of a chunk, and is told whether the chunk is pinned.
pub(crate) type Enqueue<'a> = dyn FnMut(Chunk, bool) -> Result<()> + 'a;

/// How a transfer is cut up, and how much of it has been given a lease.
struct Cutter<'a> {
    queue: &'a Queue<'a>,
    total: usize,
    next: usize,
    chunk: usize,
    piece: usize,
}

impl<'a> Cutter<'a> {
    fn new(queue: &'a Queue<'a>, total: usize) -> Self {
        // The link idles during the first chunk and the threads during the last, so a short transfer
        // gets short chunks. Each costs a few microseconds of driver calls, so they are of even size.
        let (most, chunks) = (queue.ring.segment_bytes(), (total / (256 << 10)).clamp(1, 8));
        let chunk = total.div_ceil(chunks).next_multiple_of(4096).clamp(4096, most);
        let piece = (chunk / 16).next_multiple_of(4096).max((most / 4).min(32 << 10));
        // Waking a thread costs more than it saves on this little.
        let piece = if total <= most.min(256 << 10) { chunk } else { piece };
        Self { queue, total, next: 0, chunk, piece }
    }

    /// How many chunks are filled at a time. Three keep the threads from waiting for the slowest piece of one. A long
    /// transfer takes more, so that they also have work while the caller waits for the driver's lock.
    fn ahead(&self) -> usize {
        if self.total / self.chunk >= 32 { 8 } else { 3 }
    }

    /// The next chunk's lease and offset. It waits for one only if the call has no other `held`.
    fn lease(&mut self, held: usize) -> Result<Option<(Lease<'a>, Chunk)>> {
        let Queue { ring, stream, .. } = self.queue;
        let (offset, bytes) = (self.next, self.chunk.min(self.total - self.next));
        let lease = match held {
            _ if bytes == 0 || held >= ring.fair_share() => None,
            0 => Some(ring.lease(bytes, stream)?),
            _ => ring.try_lease(bytes, stream)?,
        };
        Ok(lease.map(|lease| {
            self.next += bytes;
            let chunk = Chunk { offset, address: lease.address(), bytes };
            (lease, chunk)
        }))
    }
}

impl Queue<'_> {
    /// Sends `total` bytes towards the device: the threads run `fill` on each piece of staging memory,
    /// and then `enqueue` gets each chunk, in order. `fill` is not in use once this returns.
    pub(crate) fn stage_up(
        &self,
        total: usize,
        fill: &PieceWork<'_>,
        enqueue: &mut Enqueue<'_>,
    ) -> Result<Progress> {
        self.stage_up_reporting(total, fill, &mut |_| Ok(()), enqueue)
    }

    /// As [`stage_up`](Self::stage_up), and calls `report` with each chunk before it is queued.
    pub(crate) fn stage_up_reporting(
        &self,
        total: usize,
        fill: &PieceWork<'_>,
        report: &mut dyn FnMut(Chunk) -> Result<()>,
        enqueue: &mut Enqueue<'_>,
    ) -> Result<Progress> {
        let (mut cutter, mut backoff) = (Cutter::new(self, total), BACKOFF.start());
        // In each entry the task comes first, so that it is dropped before its memory.
        let (mut filling, mut progress) = (VecDeque::new(), Progress::Done);
        loop {
            while filling.len() < cutter.ahead()
                && let Some((lease, chunk)) = cutter.lease(filling.len())?
            {
                lease.on_host(true);
                // SAFETY: `filling` is a local, which drops it.
                let task = unsafe { self.threads().start(chunk, cutter.piece, fill) };
                filling.push_back((task, lease, chunk));
            }
            let Some((task, lease, chunk)) = filling.front_mut() else { return Ok(progress) };
            if let Some(filled) = task.outcome() {
                filled.and_then(|()| report(*chunk))?;
                let pinned = lease.is_pinned();
                progress = lease.queue(|| enqueue(*chunk, pinned))?;
                filling.pop_front();
            } else if !filling.iter().any(|(task, ..)| task.help()) {
                backoff.pause();
                continue;
            }
            backoff = BACKOFF.start();
        }
    }

    /// Fetches `total` bytes from the device: `enqueue` gets each chunk of staging memory, and once
    /// that has arrived the threads run `drain` on each piece. All is done when this returns.
    pub(crate) fn stage_down(
        &self,
        total: usize,
        enqueue: &mut Enqueue<'_>,
        drain: &PieceWork<'_>,
    ) -> Result<Progress> {
        let (mut cutter, mut backoff) = (Cutter::new(self, total), BACKOFF.start());
        let (mut arriving, mut draining) = (VecDeque::new(), VecDeque::new());
        loop {
            while let Some((mut lease, chunk)) = cutter.lease(arriving.len() + draining.len())? {
                let pinned = lease.is_pinned();
                arriving.push_back((lease.queue(|| enqueue(chunk, pinned))?, lease, chunk));
            }
            let arrived = match arriving.front() {
                None if draining.is_empty() => return Ok(Progress::Done),
                None => false,
                Some((Progress::Queued(event), ..)) if draining.is_empty() => {
                    event.synchronize().map(|()| true)?
                }
                Some((Progress::Queued(event), ..)) => event.is_complete()?,
                Some(_) => true,
            };
            if arrived && let Some((_, lease, chunk)) = arriving.pop_front() {
                lease.on_host(false);
                // SAFETY: `draining` is a local, which drops it, and before its lease.
                draining.push_back((
                    unsafe { self.threads().start(chunk, cutter.piece, drain) },
                    lease,
                ));
            } else if let Some(drained) = draining.front().and_then(|(task, _)| task.outcome()) {
                drained?;
                draining.pop_front();
            } else if !draining.iter().any(|(task, _)| task.help()) {
                backoff.pause();
                continue;
            }
            backoff = BACKOFF.start();
        }
    }
}
