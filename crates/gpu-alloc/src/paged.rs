//! Reserved addresses at which a heap's pages are mapped a second time. `gpu-blocks` builds on it.
//!
//! Each page is a block of the heap, allocated through the program's chain of adaptors. So it counts against
//! limits and budgets, shows in statistics, is opened to the heap's peers, and sleeps with its region. The second mapping is in the
//! heap's [`Space`], and the heap removes any that is left when it releases the page.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use gpu_core::sys::Address;
use gpu_core::{Error, Result, Stream};

use crate::buffer::Storage;
use crate::graph::PageBlock;
use crate::heap::HeapHandle;
use crate::vm::{Mapping, Reservation, Space};
use crate::{Buffer, Kind, Memory, Request};

/// Addresses with room for a whole number of equal pages.
pub struct PagedRange<K: Kind> {
    memory: Memory<K>,
    space: Arc<Space>,
    addresses: Arc<Reservation>,
    /// For one page, from where the program made the range.
    request: Request,
    /// The pages are allocated and freed on it.
    stream: Stream,
}

/// One page of a [`PagedRange`]. A drop frees it in the order of the range's stream.
pub struct HeapPage {
    /// The heap's own mapping of it.
    first: Mapping,
    _block: PageBlock,
}

impl<K: Kind> PagedRange<K> {
    /// Reserves at least `bytes`. The size of a page is `page_bytes`, rounded up to one that the driver has.
    #[track_caller]
    pub fn new(memory: &Memory<K>, bytes: usize, page_bytes: usize) -> Result<Self> {
        let device = memory.device();
        let heap = memory.find::<HeapHandle>().ok_or(Error::NotInChain { what: "heap" })?;
        let feature = "growth in place on this heap, which is made of slabs and not of pages";
        let space =
            heap.space()?.ok_or(Error::Unsupported { device: device.ordinal(), feature })?;
        let page = Request::new(page_bytes)?.bytes().max(1);
        let request = Request::new(page.next_multiple_of(space.granule() as usize))?.of_one_page();
        let len = Request::new(bytes)?.bytes().max(1).next_multiple_of(request.bytes());
        let (addresses, stream) = (space.reserve(len as u64)?, device.stream()?);
        let request = memory.vouch(request);
        Ok(Self { memory: memory.clone(), space, addresses, request, stream })
    }

    /// The size of each page.
    pub fn page_bytes(&self) -> usize {
        self.request.bytes()
    }

    /// The allocator that the pages come from.
    pub fn memory(&self) -> &Memory<K> {
        &self.memory
    }

    /// The stream in whose order pages are freed.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A buffer of the first `len` elements, whatever is mapped under them.
    ///
    /// # Safety
    ///
    /// They must lie within the range. Only its guarded aliases may be used, and only where a page is mapped.
    pub unsafe fn addresses<T: Pod>(&self, len: usize) -> Result<Buffer<T, K>> {
        let bytes = len * size_of::<T>();
        let storage = Storage::internal(self.addresses.start(), bytes, &self.stream, ());
        self.memory.enrol(&storage).map(|()| Buffer::new(storage, len))
    }

    /// Takes a new page from the heap. No work is queued on it.
    pub fn allocate(&self) -> Result<HeapPage> {
        let (_awake, allocator) = (self.memory.admit()?, self.memory.allocator());
        let new = || -> Result<_> {
            let grown = PageBlock::new(&allocator, &self.space, &self.request, &self.stream)?;
            Ok(grown.and_then(|(_block, pages)| {
                let [first] = pages.try_into().ok()?;
                Some(HeapPage { _block, first })
            }))
        };
        let mut page = new()?;
        if page.is_none() {
            // The heap has room, but on pages that work still uses, or that it shares with other blocks.
            self.memory.trim_by(self.page_bytes())?;
            page = new()?;
        }
        let page = page.ok_or_else(|| self.request.out_of_memory(&self.memory, None))?;
        // A block is ready only in its stream's order. An adaptor may have queued work on this one, or
        // another thread may have made the page, used it and freed it meanwhile.
        if !self.stream.is_idle_relaxed()? {
            self.stream.quiesce()?;
        }
        Ok(page)
    }

    /// Maps `page` at place `index`. A failure leaves nothing mapped there.
    ///
    /// # Safety
    ///
    /// The place must be an empty one of this range, and the page one of its own with no other place. All
    /// work on it must be ordered before the end of [`stream`](Self::stream) when it is dropped, and if it is
    /// dropped without [`unmap`](Self::unmap), the place must never be used again.
    pub unsafe fn map(&self, index: usize, page: &HeapPage) -> Result<()> {
        let _awake = self.memory.admit()?;
        self.space.map(&self.addresses, self.place(index), std::slice::from_ref(&page.first.page))
    }

    /// Empties the place `index`. A failure leaves it as it was.
    ///
    /// # Safety
    ///
    /// No queued or future work may use that mapping.
    pub unsafe fn unmap(&self, index: usize) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.space.unmap(self.place(index)) }
    }

    fn place(&self, index: usize) -> Address {
        self.addresses.start() + (index * self.page_bytes()) as Address
    }
}

impl<K: Kind> fmt::Debug for PagedRange<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PagedRange({:#x?})", self.addresses.range())
    }
}

impl fmt::Debug for HeapPage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HeapPage({:#x?})", self.first.range())
    }
}
