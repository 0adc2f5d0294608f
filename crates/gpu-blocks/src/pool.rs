//! Equal blocks in one address range.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use gpu_alloc::{Access, Address, Buffer, Kind, Memory, OnDevice, Pod};
use gpu_core::internal::within;
use gpu_core::{Device, Stream};

use crate::holder::{Holder, Identity, Source, guard_of};
use crate::ledger::{Backing, Ledger};
use crate::ranges::scaled;
use crate::{Error, GrowableBuffer, Lease, Mapper, Result};

/// Equal blocks in one address range, each of which is in the pool or out on a [`Lease`].
///
/// Block `n` starts `n * block_len` elements past the pool's address. Kernels are given that address, and find
/// their blocks in a table of yours. Anything else that touches a block [takes](Self::take) it out first, and
/// launches and replays neither wait for that work nor are refused for it. The pool does not choose blocks:
/// which request has which is for your scheduler to say.
///
/// Its memory is freed once the pool, its leases and its graphs have all been dropped, behind their work.
///
/// # As a kernel's argument
///
/// `&pool` reads and `&mut pool` writes, under the rules of a [`Buffer`]. The caller of the `unsafe` launch
/// promises, besides what any launch does, that **the kernel touches only blocks that are in the pool while the
/// call that queues it runs**. In a capture that call is each later `replay`. A block is in the pool if it is
/// committed and no lease has it.
///
/// Nothing more is asked. A block may be taken or released as soon as that call has returned, and one that was
/// given back may be used at once: the pool orders both. The simulator checks the promise, for a kernel whose
/// plan reads the table and calls `Kernel::reach`.
pub struct BlockPool<T, K: Kind = OnDevice> {
    /// All the addresses. No element of it is ever shown.
    whole: Buffer<T, K>,
    ledger: Arc<Ledger>,
    block_len: usize,
    growable: Option<GrowableBuffer<T, K>>,
}

impl<T: Pod, K: Kind> BlockPool<T, K> {
    /// Allocates `blocks` blocks of `block_len` elements from any allocator. They hold whatever was there.
    #[track_caller]
    pub fn new(memory: &Memory<K>, blocks: usize, block_len: usize) -> Result<Self> {
        let (len, stream) = (blocks.saturating_mul(block_len), memory.device().stream()?);
        expect_blocks::<T>(len, block_len)?;
        Self::over_on(memory.alloc(len, &stream)?, block_len, &stream)
    }

    /// Cuts `buffer` into blocks, which keep its values.
    ///
    /// The buffer must make whole blocks, no graph may have used it, and its region, if it has one, must be
    /// awake. Any failure frees it.
    pub fn over(buffer: Buffer<T, K>, block_len: usize) -> Result<Self> {
        let stream = buffer.device().stream()?;
        Self::over_on(buffer, block_len, &stream)
    }

    /// As [`over`](Self::over), for a pool that can [grow](Self::commit) and [shrink](Self::release). It starts
    /// with the blocks that `buffer` has wholly committed, and blocks until the work on those has run.
    pub fn growable(buffer: GrowableBuffer<T, K>, block_len: usize) -> Result<Self> {
        expect_blocks::<T>(buffer.capacity(), block_len)?;
        let (identity, backing) =
            (buffer.commitment.identity().sibling(), buffer.commitment.clone());
        // SAFETY: the commitment keeps the pages, and frees them in its stream's order. The pool owns the
        // buffer and does not show it, and a block is in the pool only while the buffer has it committed.
        let pool =
            unsafe { Self::assemble(&buffer.whole, block_len, identity, Box::new(backing)) }?;
        // SAFETY: the buffer is owned here, and no graph has used it.
        unsafe { buffer.commitment.finish_uses() }?;
        for part in buffer.committed()? {
            pool.ledger.commit(part.start.div_ceil(block_len)..part.end / block_len)?;
        }
        Ok(Self { growable: Some(buffer), ..pool })
    }

    fn over_on(mut buffer: Buffer<T, K>, block_len: usize, stream: &Stream) -> Result<Self> {
        expect_blocks::<T>(buffer.len(), block_len)?;
        // The stream becomes its home, behind all its uses so far.
        buffer.write_on(stream)?;
        let source = if buffer.is_borrowed() { Source::Borrowed } else { Source::Buffer };
        let identity = Identity::new(buffer.address(), stream, source);
        let buffer = Arc::new(buffer.into_cast::<u8>()?);
        // SAFETY: the buffer is freed in its home's order, and nothing uses it again. Its blocks come to the
        // pool behind its earlier uses.
        let pool =
            unsafe { Self::assemble(&buffer, block_len, identity, Box::new(buffer.clone())) }?;
        pool.ledger.commit(0..pool.capacity()).map(|()| pool)
    }

    /// A pool with no blocks yet, at the addresses of `buffer`, which must make whole blocks.
    ///
    /// # Safety
    ///
    /// `backing` must keep the memory of each block that is put in the pool, and free it in the order of the
    /// identity's stream. Nothing else may use a block from then on.
    unsafe fn assemble(
        buffer: &Buffer<impl Pod, K>,
        block_len: usize,
        identity: Identity,
        backing: Backing,
    ) -> Result<Self> {
        if buffer.is_in_graph()? {
            return Err(Error::BufferInGraph { address: buffer.address() });
        }
        let stream = identity.stream.clone();
        let ledger = Ledger::new(identity, block_len * size_of::<T>(), backing);
        // SAFETY: the ledger keeps the memory, and orders each launch against the leases before and after it.
        // Only kernels use the alias, which by their callers' promise keep to the blocks in the pool.
        let whole = unsafe { buffer.guarded_alias(&stream, guard_of(&ledger)) }?;
        Ok(Self { whole: whole.into_cast()?, ledger, block_len, growable: None })
    }

    /// Takes `blocks` out of the pool, in this order. It does not block, and a failure takes none.
    ///
    /// Work on the lease comes after the launches and replays that are queued by now, and after the work of
    /// earlier leases of these blocks.
    pub fn take(&self, blocks: &[u32]) -> Result<Lease<T, K>> {
        Lease::new(&self.whole, &self.ledger, self.block_len, blocks)
    }

    /// Whether `block` is in the pool: it is committed, and no lease has it.
    pub fn contains(&self, block: u32) -> Result<bool> {
        self.ledger.contains(block as usize)
    }

    /// Grows the pool by the blocks in `range` that are not committed yet, as [`GrowableBuffer::commit`] does.
    /// Graphs can use them from their next replay.
    pub fn commit(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let range = within(range, self.capacity())?;
        let buffer = self.growable.as_mut().ok_or(Error::NotGrowable)?;
        buffer.commit(scaled(&range, self.block_len))?;
        self.ledger.commit(range)
    }

    /// Shrinks the pool by the blocks in `range`, as [`GrowableBuffer::release`] does. None of them may be out on
    /// a lease. It blocks for the work that a lease of them would wait for.
    pub fn release(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let range = within(range, self.capacity())?;
        let buffer = self.growable.as_mut().ok_or(Error::NotGrowable)?;
        self.ledger.release(&range)?;
        buffer.release(scaled(&range, self.block_len))
    }

    /// A handle with which another thread can map the pages of blocks ahead of their commit.
    pub fn mapper(&self) -> Result<Mapper<K>> {
        Ok(self.growable.as_ref().ok_or(Error::NotGrowable)?.mapper().coarser(self.block_len))
    }

    /// What passing `&pool` to a kernel does, for a library's call, which must keep the same promise from now
    /// until it is queued. The access has the pool's address, and a length of 0.
    pub fn read_on(&self, stream: &Stream) -> Result<Access<'_>> {
        Ok(self.whole.read_base_on(stream)?)
    }

    /// As [`read_on`](Self::read_on), for `&mut pool`.
    pub fn write_on(&mut self, stream: &Stream) -> Result<Access<'_>> {
        Ok(self.whole.write_base_on(stream)?)
    }

    /// As [`Buffer::hand_off`], after a launch on a stream other than its graphs'. Leases never need it.
    pub fn hand_off(&mut self) -> Result<()> {
        Ok(self.whole.hand_off()?)
    }

    /// The committed blocks, in the pool or not, in order. No two of the ranges touch.
    pub fn committed(&self) -> Result<Vec<Range<usize>>> {
        self.ledger.committed()
    }

    /// The most blocks that it can have.
    pub fn capacity(&self) -> usize {
        self.whole.len() / self.block_len
    }

    /// The elements in a block.
    pub fn block_len(&self) -> usize {
        self.block_len
    }

    /// Where block 0 starts, for display and comparison. This orders nothing.
    pub fn address(&self) -> Address {
        self.whole.address()
    }

    /// The device that the memory is on, or was obtained through.
    pub fn device(&self) -> &Device {
        self.whole.device()
    }
}

/// Fails unless `len` elements make whole blocks, each with a size and a number.
fn expect_blocks<T>(len: usize, block_len: usize) -> Result<()> {
    let has_size = block_len.checked_mul(size_of::<T>()).is_some_and(|bytes| bytes > 0);
    if size_of::<T>() == 0 {
        Err(Error::EmptyElement)
    } else if has_size && len.is_multiple_of(block_len) && u32::try_from(len / block_len).is_ok() {
        Ok(())
    } else {
        Err(Error::BadBlocks { len, block_len })
    }
}

impl<T: Pod, K: Kind> fmt::Debug for BlockPool<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BlockPool(blocks of {} in {:?})", self.block_len, self.whole)
    }
}
