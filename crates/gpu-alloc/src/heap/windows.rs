//! Second mappings of pages, kept for reuse and bounded in number and size.
//!
//! A window owns no memory. Any stretch of it whose bytes are free in the main range can become a
//! block, so it serves requests of other sizes than the one that it was made for.

use std::sync::Arc;

use gpu_core::Result;
use gpu_core::internal::or_leak;
use gpu_core::sys::Address;
use gpu_event::Event;

use super::HeapStatistics;
use super::lane::{Lane, Placed};
use super::mapper::Mapper;
use super::pages::Page;
use crate::placement::Extent;
use crate::placement::stitch::{self, Piece};

/// The most windows kept for reuse. Each is searched on a miss.
const MOST_IDLE: usize = 256;
/// Idle windows together show at most this many times the largest that the heap has been.
const MOST_TIMES_HELD: u64 = 32;

/// Held by each live block in a window.
pub(super) type WindowUse = Arc<()>;

struct Window {
    base: Address,
    len: u64,
    /// What it shows, as ranges of the main range. Empty once it is not to be reused.
    runs: Vec<Extent>,
    /// The pages still mapped, with their addresses here.
    pages: Vec<(Address, Page)>,
    uses: WindowUse,
    last_used: u64,
    /// Once retired: the events after which no work uses it.
    barrier: Option<Arc<[Arc<Event>]>>,
}

impl Window {
    fn is_idle(&self) -> bool {
        self.barrier.is_none() && Arc::strong_count(&self.uses) == 1
    }
}

pub(super) struct Windows {
    /// Oldest first.
    all: Vec<Window>,
    granule: u64,
    most_bytes: u64,
    clock: u64,
    made: u64,
    /// Kept between searches, to save allocating.
    free: Vec<Piece>,
    pieces: Vec<Piece>,
}

impl Windows {
    pub(super) fn new(granule: u64) -> Self {
        Self {
            all: Vec::new(),
            granule,
            most_bytes: 0,
            clock: 0,
            made: 0,
            free: Vec::new(),
            pieces: Vec::new(),
        }
    }

    /// Serves `len` bytes from the oldest window that shows so many free ones in a row.
    ///
    /// The oldest, so that a new window never changes an answer that an earlier one gave: a program
    /// that repeats itself is then placed the same way again, and needs no more mapping.
    pub(super) fn reuse(&mut self, lane: &mut Lane, len: u64) -> Option<Placed> {
        if self.all.is_empty() || lane.arena.free_bytes() < len {
            return None;
        }
        self.free.clear();
        self.free.extend(lane.arena.free_nodes(self.granule));
        self.free.sort_unstable_by_key(|(extent, _)| extent.start);
        let (offset, window) =
            self.all.iter_mut().filter(|window| window.len >= len).find_map(|window| {
                Some((stitch::find(&window.runs, &self.free, len, &mut self.pieces)?, window))
            })?;
        // In address order, since taking a piece keeps a node's id only for what lies after it.
        self.pieces.sort_unstable_by_key(|(piece, _)| piece.start);
        let nodes =
            self.pieces.iter().map(|&(piece, node)| lane.arena.take_part(node, piece)).collect();
        self.clock += 1;
        window.last_used = self.clock;
        Some(lane.stitch(nodes, window.uses.clone(), window.base + offset))
    }

    /// Maps `pages` side by side, and returns where.
    pub(super) fn open(
        &mut self,
        mapper: &mut Mapper,
        pages: Vec<Page>,
    ) -> Result<(Address, WindowUse)> {
        let len = pages.iter().map(|page| page.len).sum();
        let base = mapper.reserve(len)?;
        mapper.map(base, &pages).inspect_err(|_| {
            // SAFETY: the reservation was just made, and a failed `map` leaves nothing in it.
            or_leak("reserved addresses", || unsafe { mapper.unreserve(base, len) });
        })?;
        let in_a_row = pages.chunk_by(|page, next| page.start + page.len == next.start);
        let runs = in_a_row.map(|run| Extent {
            start: run[0].start,
            len: run.iter().map(|page| page.len).sum(),
            region: 0,
        });
        let mut runs: Vec<_> = runs.collect();
        // One page can end one piece and begin another. Shown twice, it could be lent twice.
        let mut starts: Vec<_> = pages.iter().map(|page| page.start).collect();
        starts.sort_unstable();
        if starts.windows(2).any(|pair| pair[0] == pair[1]) {
            // Only the first and last can be partly used, so the repeat is the last page.
            if let (Some(run), Some(page)) = (runs.last_mut(), pages.last()) {
                run.len -= page.len;
            }
            runs.retain(|run| run.len > 0);
        }
        let addresses =
            pages.iter().scan(base, |next, page| Some(std::mem::replace(next, *next + page.len)));
        let pages = addresses.zip(pages.iter().copied()).collect();
        (self.clock, self.made) = (self.clock + 1, self.made + 1);
        let uses = WindowUse::default();
        let window = Window {
            base,
            len,
            runs,
            pages,
            uses: uses.clone(),
            last_used: self.clock,
            barrier: None,
        };
        self.all.push(window);
        Ok((base, uses))
    }

    /// Whether some idle windows should be retired.
    pub(super) fn is_crowded(&self) -> bool {
        let (count, bytes) = self.measure(Window::is_idle);
        count > MOST_IDLE || bytes > self.most_bytes
    }

    /// Whether a window may be opened: not while as many again as the bounds await unmapping.
    pub(super) fn has_room(&mut self, held: u64) -> bool {
        self.most_bytes = self.most_bytes.max(held * MOST_TIMES_HELD);
        let (count, bytes) = self.measure(|window| Arc::strong_count(&window.uses) == 1);
        count < 2 * MOST_IDLE && bytes < 2 * self.most_bytes
    }

    /// The quarter of the idle windows that has gone unused the longest. They must be chosen before
    /// their barrier is recorded, or it could miss the last work of a block freed in between.
    pub(super) fn stalest(&self) -> Vec<Address> {
        let mut idle: Vec<_> = self.all.iter().filter(|window| window.is_idle()).collect();
        idle.sort_unstable_by_key(|window| (!window.runs.is_empty(), window.last_used));
        idle.iter().take(idle.len().div_ceil(4)).map(|window| window.base).collect()
    }

    /// Stops reusing the windows at `bases`, and has them unmapped once `barrier` is complete.
    pub(super) fn retire(&mut self, bases: &[Address], barrier: Vec<Arc<Event>>) {
        let barrier: Arc<[_]> = barrier.into();
        for window in self.all.iter_mut().filter(|window| bases.contains(&window.base)) {
            window.runs.clear();
            window.barrier = Some(barrier.clone());
        }
    }

    /// Unmaps a few retired windows whose barriers are complete; a few, to bound one call's delay.
    pub(super) fn close_finished(&mut self, mapper: &mut Mapper) -> Result<()> {
        for window in self.all.iter_mut().filter(|window| window.barrier.is_some()).take(2) {
            let mut events = window.barrier.iter().flat_map(|barrier| barrier.iter());
            if events.try_fold(true, |done, event| {
                Ok::<_, gpu_core::Error>(done && event.is_complete()?)
            })? {
                // SAFETY: no block has used the window since before the barrier, which is complete.
                unsafe { window.unmap(mapper, |_| true) }?;
            }
        }
        self.drop_empty(mapper)
    }

    /// Unmaps from every window the pages, by their start in the main range, that are about to be
    /// released. All work on them must have run.
    pub(super) fn forget_pages(
        &mut self,
        mapper: &mut Mapper,
        is_going: impl Fn(Address) -> bool,
    ) -> Result<()> {
        for window in &mut self.all {
            // SAFETY: no work uses these pages, through this or any other address.
            unsafe { window.unmap(mapper, &is_going) }?;
        }
        self.drop_empty(mapper)
    }

    pub(super) fn statistics(&self) -> HeapStatistics {
        let lists =
            self.all.iter().map(|window| size_of_val(&*window.runs) + size_of_val(&*window.pages));
        HeapStatistics {
            windows: self.all.len(),
            windows_made: self.made,
            address_space: self.measure(|_| true).1 as usize,
            metadata: size_of_val(&*self.all) + lists.sum::<usize>(),
            ..HeapStatistics::default()
        }
    }

    fn measure(&self, counts: impl Fn(&Window) -> bool) -> (usize, u64) {
        self.all
            .iter()
            .filter(|window| counts(window))
            .fold((0, 0), |(count, bytes), window| (count + 1, bytes + window.len))
    }

    fn drop_empty(&mut self, mapper: &Mapper) -> Result<()> {
        while let Some(position) = self.all.iter().position(|window| window.pages.is_empty()) {
            // SAFETY: the reservation is this window's, and has nothing mapped.
            unsafe { mapper.unreserve(self.all[position].base, self.all[position].len) }?;
            self.all.remove(position);
        }
        Ok(())
    }
}

impl Window {
    /// Unmaps the chosen pages, after which the window is not reused.
    ///
    /// # Safety
    ///
    /// No queued or future work may use them through this window.
    unsafe fn unmap(&mut self, mapper: &Mapper, chosen: impl Fn(Address) -> bool) -> Result<()> {
        for position in (0..self.pages.len()).rev() {
            let (address, page) = self.pages[position];
            if chosen(page.start) {
                self.runs.clear();
                // SAFETY: as the caller promises.
                unsafe { mapper.unmap(address, page.len) }?;
                self.pages.swap_remove(position);
            }
        }
        Ok(())
    }
}
