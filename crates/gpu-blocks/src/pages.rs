//! Which places of a paged range have a page.
//!
//! A page is allocated with no lock held, since that is slow and may run the program's own adaptors. The lock
//! covers only its mapping. So a commit of pages that are there waits for at most one mapping by another thread.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::{Arc, Mutex, Weak};

use gpu_alloc::{HeapPage, Kind, MemoryKind, OnDevice, PagedRange, Request};
use gpu_core::internal::{RelaxedMode, ignore_poison, twice, within};

use crate::Result;
use crate::holder::locked;
use crate::ranges::scaled;

/// Whoever drops it must first order all work on its pages before the end of the range's stream.
pub(crate) struct Pages<K: Kind> {
    /// By place.
    table: Mutex<BTreeMap<usize, HeapPage>>,
    pub(crate) range: PagedRange<K>,
}

impl<K: Kind> Pages<K> {
    pub(crate) fn new(range: PagedRange<K>) -> Arc<Self> {
        Arc::new(Self { table: Mutex::default(), range })
    }

    pub(crate) fn held(&self) -> Result<usize> {
        Ok(locked(&self.table)?.len() * self.range.page_bytes())
    }

    /// Puts pages under all of `bytes`. A failure takes away those that this call has put there.
    ///
    /// # Safety
    ///
    /// Until it returns, no other thread may begin to use a page that was not there before.
    pub(crate) unsafe fn map_all(&self, bytes: Range<usize>) -> Result<()> {
        let mut new = Vec::new();
        let result = self.map(bytes, &mut new);
        if let Err(error) = &result {
            // SAFETY: as the caller promises. One that cannot be unmapped stays, as if mapped ahead.
            new.iter().for_each(|&place| _ = twice(|| unsafe { self.unmap(place) }));
            // Or the heap would keep all that the device had left, from other processes too.
            if error.is_out_of_memory() && !new.is_empty() {
                _ = self.range.memory().trim_by(new.len() * self.range.page_bytes());
            }
        }
        result
    }

    /// Gives back the pages that touch `bytes`, but for those whose own bytes are `in_use`.
    ///
    /// # Safety
    ///
    /// No queued or future work may use the others.
    pub(crate) unsafe fn unmap_unused(
        &self,
        bytes: Range<usize>,
        in_use: impl Fn(Range<usize>) -> bool,
    ) -> Result<()> {
        let mut places =
            Vec::from_iter(locked(&self.table)?.range(self.places(bytes)).map(|it| *it.0));
        places.retain(|&place| !in_use(scaled(&(place..place + 1), self.range.page_bytes())));
        // SAFETY: as the caller promises.
        places.into_iter().try_for_each(|place| unsafe { self.unmap(place) })
    }

    /// Fills the empty places under `bytes`, and adds each to `new`.
    fn map(&self, bytes: Range<usize>, new: &mut Vec<usize>) -> Result<()> {
        let places = self.places(bytes);
        let empty = places.len() - locked(&self.table)?.range(places.clone()).count();
        let lacking = empty * self.range.page_bytes();
        self.expect_possible(lacking)?;
        for place in places {
            if locked(&self.table)?.contains_key(&place) {
                continue;
            }
            let page = self.range.allocate().map_err(|mut error| {
                if let gpu_core::Error::OutOfMemory(figures) = &mut error {
                    let taken = new.len() * self.range.page_bytes();
                    (figures.requested, figures.live) =
                        (lacking, figures.live.saturating_sub(taken));
                    figures.cached += taken;
                }
                error
            })?;
            // If another thread was quicker, the page is dropped after the lock.
            if let Entry::Vacant(empty) = locked(&self.table)?.entry(place) {
                // SAFETY: the place is empty and within the range. The page leaves the table through `unmap`,
                // or when all of this is dropped.
                unsafe { self.range.map(place, &page) }?;
                empty.insert(page);
                new.push(place);
            }
        }
        Ok(())
    }

    /// Refuses at once what the whole device or host could not hold.
    fn expect_possible(&self, bytes: usize) -> Result<()> {
        let memory = self.range.memory();
        let properties = memory.device().properties();
        let total = match K::KIND {
            MemoryKind::Device => properties.total_memory,
            _ => properties.host_memory,
        };
        match bytes <= total {
            true => Ok(()),
            false => Err(Request::new(bytes)?.out_of_memory(memory, None).into()),
        }
    }

    /// # Safety
    ///
    /// No queued or future work may use the page at `place`.
    unsafe fn unmap(&self, place: usize) -> Result<()> {
        let mut table = locked(&self.table)?;
        // SAFETY: as the caller promises.
        unsafe { self.range.unmap(place) }?;
        let page = table.remove(&place);
        drop(table);
        drop(page);
        Ok(())
    }

    fn places(&self, bytes: Range<usize>) -> Range<usize> {
        let page = self.range.page_bytes();
        if bytes.is_empty() { 0..0 } else { bytes.start / page..bytes.end.div_ceil(page) }
    }
}

impl<K: Kind> Drop for Pages<K> {
    fn drop(&mut self) {
        let stream = self.range.stream();
        let _relaxed = RelaxedMode::if_shared(stream.device());
        // A drop does not block. What stays mapped here, the heap unmaps when it releases the page.
        if matches!(stream.is_idle(), Ok(true)) {
            for &place in ignore_poison(self.table.get_mut()).keys() {
                // SAFETY: all work on the pages came before the end of that stream, and has run.
                _ = unsafe { self.range.unmap(place) };
            }
        }
    }
}

/// Maps the pages of a [`GrowableBuffer`](crate::GrowableBuffer) or a [`BlockPool`](crate::BlockPool) before
/// they are needed. It borrows nothing, so any thread can use it while the owner goes on.
#[derive(Clone)]
pub struct Mapper<K: Kind = OnDevice> {
    pages: Weak<Pages<K>>,
    /// How many elements or blocks there is room for, and the bytes in each.
    capacity: usize,
    unit: usize,
}

impl<K: Kind> Mapper<K> {
    pub(crate) fn new(pages: &Arc<Pages<K>>, capacity: usize, unit: usize) -> Self {
        Self { pages: Arc::downgrade(pages), capacity, unit }
    }

    /// The same in units that are `factor` times larger.
    pub(crate) fn coarser(self, factor: usize) -> Self {
        Self { capacity: self.capacity / factor, unit: self.unit * factor, ..self }
    }

    /// Maps the pages under `range`, in elements of a buffer or blocks of a pool, so that a later `commit` of
    /// it calls no driver function. They count as live from now on, and `release` gives them back.
    ///
    /// After a failure, the pages that were mapped by then stay. It does nothing once the memory has gone.
    pub fn map(&self, range: impl RangeBounds<usize>) -> Result<()> {
        let bytes = scaled(&within(range, self.capacity)?, self.unit);
        self.pages.upgrade().map_or(Ok(()), |pages| pages.map(bytes, &mut Vec::new()))
    }
}

impl<K: Kind> fmt::Debug for Mapper<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mapper({} of {} bytes each)", self.capacity, self.unit)
    }
}
