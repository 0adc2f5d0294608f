//! A buffer that grows and shrinks at one address.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use gpu_alloc::{
    Access, Address, Buffer, Kind, Memory, OnDevice, PagedRange, Pod, Request, View, ViewMut,
};
use gpu_core::internal::within;
use gpu_core::{Device, Stream};

use crate::commitment::Commitment;
use crate::holder::{Identity, Source, guard_of};
use crate::pages::Pages;
use crate::ranges::scaled;
use crate::{Error, Mapper, Result};

/// Mapping a page costs the same whatever its size, but memory comes and goes only in whole pages. So by
/// default a full buffer has about this many, of at most the size below.
const USUAL_PAGES: usize = 256;
const LARGEST_USUAL_PAGE: usize = 32 << 20;

/// Addresses for up to `capacity` elements of `T`, of which only the *committed* ones have memory.
///
/// Its address never changes, so graphs stay valid while it grows. Its pages come from a [`Heap`](crate::Heap)
/// of device or pinned memory, and count as live there. A [`view`](Self::view) of committed elements is an
/// ordinary one, and follows the rules of [`Buffer`] as part of the whole.
///
/// ```
/// use gpu_blocks::{Error, GrowableBuffer};
///
/// # let device = gpu_blocks::Device::with_driver(gpu_sim::Sim::new(), 0)?;
/// # let (heap, stream) = (gpu_blocks::Heap::new(&device)?, device.stream()?);
/// let mut cache = GrowableBuffer::<u8>::new(&heap, 64 << 30)?;
/// cache.commit(..1000)?;
/// let mut start = cache.view_mut(..1000)?;
/// let (graph, ()) = stream.capture(|stream| start.fill_bytes(1, stream))?;
///
/// cache.commit(..1 << 30)?;
/// graph.replay()?;
///
/// cache.release(500..)?;
/// let refusal = graph.replay().map_err(Error::from);
/// assert!(matches!(refusal, Err(Error::NotCommitted { start: 500, end: 1000 })));
/// # Ok::<(), Error>(())
/// ```
///
/// ```compile_fail,E0502
/// # fn f(mut x: gpu_blocks::GrowableBuffer<u8>) -> gpu_blocks::Result<()> {
/// let view = x.view(..8)?;
/// x.release(..)?; // a view keeps its elements committed
/// view.len();
/// # Ok(()) }
/// ```
///
/// # As a kernel's argument
///
/// `&buffer` and `&mut buffer` give a kernel the first address and no range, so that a graph can go on to use
/// what is committed after its capture. The caller of the `unsafe` launch then promises that **the launch, and
/// every replay of a graph that captures it, touches only elements that are committed when it is queued**.
pub struct GrowableBuffer<T, K: Kind = OnDevice> {
    /// All the addresses. Only its committed parts are ever shown.
    pub(crate) whole: Buffer<T, K>,
    pub(crate) commitment: Arc<Commitment<K>>,
    pages: Arc<Pages<K>>,
}

impl<T: Pod, K: Kind> GrowableBuffer<T, K> {
    /// Reserves addresses for `capacity` elements, and commits none.
    ///
    /// `memory` must be a heap of pages, or a budget, a region or an adaptor over one. A page is about a 256th
    /// of the capacity, from 2 to 32 MiB.
    #[track_caller]
    pub fn new(memory: &Memory<K>, capacity: usize) -> Result<Self> {
        let share = Request::array::<T>(capacity)?.bytes() / USUAL_PAGES;
        Self::with_page_bytes(memory, capacity, share.next_power_of_two().min(LARGEST_USUAL_PAGE))
    }

    /// As [`new`](Self::new), with pages of `page_bytes`, rounded up to a size that the driver has. Smaller
    /// pages waste less around each committed range, and larger ones are quicker to commit.
    #[track_caller]
    pub fn with_page_bytes(memory: &Memory<K>, capacity: usize, page_bytes: usize) -> Result<Self> {
        if size_of::<T>() == 0 {
            return Err(Error::EmptyElement);
        }
        let bytes = Request::array::<T>(capacity)?.bytes();
        let range = PagedRange::new(memory, bytes, page_bytes)?;
        // SAFETY: the range has room for them, and the result serves only to make the alias below.
        let addresses = unsafe { range.addresses::<u8>(bytes) }?;
        let identity = Identity::new(addresses.address(), range.stream(), Source::Pages);
        let pages = Pages::new(range);
        let commitment = Commitment::new(identity, size_of::<T>(), &pages);
        // SAFETY: the commitment keeps the pages, and refuses a replay that lacks some. Views are checked
        // against it, and new pages have no earlier uses.
        let whole =
            unsafe { addresses.guarded_alias(pages.range.stream(), guard_of(&commitment)) }?;
        // The driver aligns a range only for its smallest page, and an element may ask for more.
        Ok(Self { whole: whole.into_cast()?, commitment, pages })
    }

    /// Gives the elements in `range` memory. Those that had some keep their values, and the others hold
    /// whatever was there. They can be used at once, on any stream.
    ///
    /// It does not wait for the GPU, unless the heap must give up other pages to make room, or an adaptor
    /// queues work on the new ones. A failure leaves the buffer as it was.
    pub fn commit(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let range = within(range, self.capacity())?;
        if range.is_empty() {
            return Ok(());
        }
        // SAFETY: only a commit lets a page be used, and `self` is borrowed exclusively. Once mapped, the
        // pages stay until a release has struck their elements off.
        unsafe {
            self.pages.map_all(scaled(&range, size_of::<T>()))?;
            self.commitment.enter(range);
        }
        Ok(())
    }

    /// Takes the memory from the elements in `range`, and gives the heap each page there that has no committed
    /// element left. It first blocks until the streams that have used the buffer have run what they hold.
    ///
    /// From then on, a graph that was captured with a view of those elements gives [`Error::NotCommitted`],
    /// until they are committed again. If the wait fails, nothing has changed. After any other failure the
    /// elements are released, and repeating the call gives back the rest of their pages.
    pub fn release(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let range = within(range, self.capacity())?;
        if range.is_empty() {
            return Ok(());
        }
        self.commitment.strike_off(range.clone())?;
        let in_use = |page| self.commitment.touches(page);
        // SAFETY: no work uses an element that is not committed, and `self` is borrowed exclusively.
        unsafe { self.pages.unmap_unused(scaled(&range, size_of::<T>()), in_use) }
    }

    /// A handle with which another thread can map pages ahead of their commit.
    pub fn mapper(&self) -> Mapper<K> {
        Mapper::new(&self.pages, self.capacity(), size_of::<T>())
    }

    /// Borrows the elements in `range`, which must be committed.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T, K>> {
        Ok(self.whole.view(self.checked(range)?)?)
    }

    /// Borrows the elements in `range` exclusively. They must be committed.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T, K>> {
        let range = self.checked(range)?;
        Ok(self.whole.view_mut(range)?)
    }

    /// What passing `&buffer` to a kernel does, for a library's call. The access has the first address, and a
    /// length of 0.
    pub fn read_on(&self, stream: &Stream) -> Result<Access<'_>> {
        Ok(self.whole.read_base_on(stream)?)
    }

    /// As [`read_on`](Self::read_on), for `&mut buffer`.
    pub fn write_on(&mut self, stream: &Stream) -> Result<Access<'_>> {
        Ok(self.whole.write_base_on(stream)?)
    }

    /// As [`Buffer::hand_off`].
    pub fn hand_off(&mut self) -> Result<()> {
        Ok(self.whole.hand_off()?)
    }

    /// The committed elements, in order. No two of the ranges touch.
    pub fn committed(&self) -> Result<Vec<Range<usize>>> {
        self.commitment.committed()
    }

    /// The bytes of its pages, with those that are mapped ahead.
    pub fn held(&self) -> Result<usize> {
        self.pages.held()
    }

    /// The most elements that it can have.
    pub fn capacity(&self) -> usize {
        self.whole.len()
    }

    /// The unit in which it takes and gives back memory.
    pub fn page_bytes(&self) -> usize {
        self.pages.range.page_bytes()
    }

    /// Where it starts, for display and comparison. This orders nothing.
    pub fn address(&self) -> Address {
        self.whole.address()
    }

    /// The device that the memory is on, or was obtained through.
    pub fn device(&self) -> &Device {
        self.whole.device()
    }

    fn checked(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
        let range = within(range, self.capacity())?;
        self.commitment.expect_committed(&range).map(|()| range)
    }
}

impl<T: Pod, K: Kind> fmt::Debug for GrowableBuffer<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GrowableBuffer").field(&self.whole).finish()
    }
}
