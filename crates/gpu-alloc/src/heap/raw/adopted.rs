//! Streams that a framework keeps for good, such as those of PyTorch's pool.

use gpu_core::internal::{Cache, Effort, RelaxedMode, not_forked};
use gpu_core::sys::{Address, RawStream};
use gpu_core::{Result, Stream};

use super::{RawHeap, canonical};
use crate::heap::depot::Depot;

impl RawHeap {
    /// As [`attach`](Self::attach), for a stream that may wait for another process. No stream is made to
    /// wait for its memory unless the heap would otherwise run out.
    ///
    /// # Safety
    ///
    /// `stream` must be a stream of the heap's device, and live until it is detached or the heap has gone.
    pub unsafe fn adopt(&self, stream: RawStream) -> Result<()> {
        let mut central = self.heap.lock()?;
        central.slack.share_with_overlap();
        // SAFETY: as the caller promises.
        unsafe { self.adopt_locked(&mut central.depot, stream) }.map(drop)
    }

    /// Says that `reader` may still be using blocks of `owner` when they are freed. The caller orders
    /// `owner` behind that work before it allocates there again, and the heap keeps the memory from every
    /// other stream until the work has run. Both streams are [adopted](Self::adopt).
    ///
    /// # Safety
    ///
    /// As for [`adopt`](Self::adopt), for both streams.
    pub unsafe fn add_reader(&self, owner: RawStream, reader: RawStream) -> Result<()> {
        let depot = &mut self.heap.lock()?.depot;
        // SAFETY: as the caller promises.
        let (owner, reader) =
            unsafe { (self.adopt_locked(depot, owner)?, self.adopt_locked(depot, reader)?) };
        depot.add_reader(owner.index(), reader.index());
        Ok(())
    }

    /// As [`allocate`](Self::allocate), and the heap does not grow past `limit` bytes for it. The driver is
    /// not asked for the id of an [adopted](Self::adopt) stream.
    ///
    /// # Safety
    ///
    /// As for [`allocate`](Self::allocate).
    pub unsafe fn allocate_within(
        &self,
        bytes: usize,
        stream: RawStream,
        limit: Option<usize>,
    ) -> Result<Address> {
        not_forked()?;
        let stream = canonical(stream);
        if self.captures.any_open() {
            // SAFETY: the caller vouches for the stream.
            return unsafe { self.allocate_beside_capture(bytes, stream, limit) };
        }
        let known = self.with_hinted(stream, 0, |lane| {
            (lane.raw.adopted && lane.raw.stream.0 == stream).then_some(lane.raw.stream.1)
        });
        let id = match known {
            Some(id) => id,
            // SAFETY: the caller vouches for the stream.
            None => unsafe { self.id(stream) }?,
        };
        self.allocate_by_id(bytes, (stream, id), limit)
    }

    /// Returns every wholly free page to the driver. Unlike a trim, it also waits for the streams that may
    /// be waiting for another process.
    pub fn release_all(&self) -> Result<()> {
        let _relaxed = self.captures.any_open().then(|| RelaxedMode::new(&self.heap.device));
        self.heap.release_all()
    }

    /// Returns at least `bytes` of the free pages whose work has run, or all of them, and says how many.
    /// It waits for no stream. A heap of slabs returns nothing, since that would wait for the device.
    #[doc(hidden)]
    pub fn release_finished(&self, bytes: usize) -> Result<usize> {
        self.heap.give_back(bytes, Effort::Finished)
    }

    /// # Safety
    ///
    /// As for [`adopt`](Self::adopt).
    unsafe fn adopt_locked(&self, depot: &mut Depot, raw: RawStream) -> Result<Stream> {
        let raw = canonical(raw);
        // SAFETY: the stream is live.
        let stream = self.bind(depot, raw, unsafe { self.id(raw) }?)?;
        stream.set_may_block();
        depot.set_transient(&stream, raw, false);
        // The per-thread handle means another stream on each thread.
        self.heap
            .lanes
            .with(stream.index(), |lane| lane.raw.adopted = raw != RawStream::PER_THREAD);
        Ok(stream)
    }
}
