//! Growing by pages under reserved addresses.
//!
//! A page keeps its place in the main range for as long as it exists, so work queued on it stays
//! valid whatever windows come and go.

use std::collections::BTreeMap;
use std::time::Instant;

use gpu_core::internal::or_leak;
use gpu_core::sys::{Address, RawPage};
use gpu_core::{Device, Error, Limit, Result};

use super::HeapStatistics;
use super::backing::{Full, headroom};
use super::lane::{Lanes, Placed};
use super::mapper::Mapper;

use super::windows::Windows;
use crate::allocator::is_exhausted;
use crate::placement::{Arena, Extent, Holes, stitch};

/// Addresses are reserved for this many times the device's memory, to leave room for holes.
const RESERVE_FACTOR: u64 = 4;

/// Larger pages than this save little more time.
const LARGEST_PAGE: u64 = 16 << 20;

/// Physical memory at `start` in the main range.
#[derive(Clone, Copy)]
pub(super) struct Page {
    pub(super) start: Address,
    pub(super) len: u64,
    pub(super) raw: RawPage,
}

pub(super) struct Pages {
    mapper: Mapper,
    granule: u64,
    total_memory: u64,
    pages: BTreeMap<Address, Page>,
    held: u64,
    holes: Holes,
    reservations: Vec<(Address, u64)>,
    pub(super) windows: Windows,
}

impl Pages {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let granule =
            device.driver()?.page_granularity(device.ordinal())?.max(crate::Request::MIN_ALIGN)
                as u64;
        Ok(Self {
            mapper: Mapper::new(device),
            granule,
            total_memory: device.properties().total_memory as u64,
            pages: BTreeMap::new(),
            held: 0,
            holes: Holes::default(),
            reservations: Vec::new(),
            windows: Windows::new(granule),
        })
    }

    pub(super) fn held(&self) -> u64 {
        self.held
    }

    /// The least to map for `arena` to have `len` free bytes in a row, if the holes allow it.
    pub(super) fn growth(&self, arena: &Arena, len: u64, apart: bool) -> Option<Extent> {
        self.holes.growth(arena, len, self.granule, apart)
    }

    /// Somewhere to map `len` bytes that need not lie beside anything.
    pub(super) fn any_growth(&self, len: u64) -> Option<Extent> {
        self.holes.first(len.next_multiple_of(self.granule))
    }

    /// Maps `range`, or if there is none `size` bytes of new addresses, for a request of `request`.
    pub(super) fn grow(
        &mut self,
        range: Option<Extent>,
        size: u64,
        request: u64,
        limit: Option<Limit>,
    ) -> Result<Result<Extent, Full>> {
        let size = size.next_multiple_of(self.granule);
        if size > headroom(self.held, limit, self.granule) {
            return Ok(Err(Full(limit)));
        } else if self.held + size > self.total_memory {
            return Ok(Err(Full(None)));
        }
        let _span = tracing::debug_span!("grow", size, held = self.held).entered();
        let start = Instant::now();
        let result = range
            .map_or_else(|| self.reserve(size), Ok)
            .and_then(|range| self.populate(range, request));
        self.mapper.time += start.elapsed();
        match result {
            Err(error) if is_exhausted(&error) => Ok(Err(Full(None))),
            result => result.map(Ok),
        }
    }

    /// The size of new pages. Mapping one costs the same whatever its size, so large ones are
    /// quick; but a page can be stitched or released only while all of it is free, so they stay
    /// small beside both the request and the heap.
    fn page_size(&self, request: u64) -> u64 {
        let size = (request / 2).min((self.held + request) / 96).min(LARGEST_PAGE);
        (size / self.granule).max(1) * self.granule
    }

    fn populate(&mut self, range: Extent, request: u64) -> Result<Extent> {
        let size = self.page_size(request);
        let mut pages = Vec::new();
        let created = (range.start..range.end()).step_by(size as usize).try_for_each(|start| {
            let len = size.min(range.end() - start);
            pages.push(Page { start, len, raw: self.mapper.create(len)? });
            Ok(())
        });
        if let Err(error) = created.and_then(|()| self.mapper.map(range.start, &pages)) {
            pages.iter().for_each(|page| self.mapper.release(page.raw));
            return Err::<_, Error>(error);
        }
        self.pages.extend(pages.into_iter().map(|page| (page.start, page)));
        self.holes.remove(range);
        self.held += range.len;
        Ok(range)
    }

    /// Reserves more addresses, and returns the first `len` bytes of them.
    fn reserve(&mut self, len: u64) -> Result<Extent> {
        // The last granule stays unused, so that no range runs on into the next reservation.
        let least = len + self.granule;
        let mut size = self.total_memory.saturating_mul(RESERVE_FACTOR);
        loop {
            size = size.next_multiple_of(self.granule).max(least);
            match self.mapper.reserve(size) {
                Ok(start) => {
                    self.reservations.push((start, size));
                    self.holes.insert(start, size - self.granule);
                    return Ok(Extent { start, len, region: 0 });
                }
                // Some devices have few addresses.
                Err(error) if is_exhausted(&error) && size > least => size /= 2,
                Err(error) => return Err(error),
            }
        }
    }

    /// The pages that overlap `extent`.
    fn under(&self, extent: Extent) -> impl DoubleEndedIterator<Item = Page> {
        let first =
            self.pages.range(..=extent.start).next_back().map_or(extent.start, |(&start, _)| start);
        self.pages.range(first..extent.end()).map(|(_, &page)| page)
    }

    /// The pages that lie wholly in `extent`.
    fn within(&self, extent: Extent) -> impl DoubleEndedIterator<Item = Page> {
        let starting_inside = self.pages.range(extent.start..extent.end()).map(|(_, &page)| page);
        starting_inside.filter(move |page| page.start + page.len <= extent.end())
    }

    /// Serves `len` bytes from a lane's scattered free memory through a new window, or says how many
    /// bytes of whole pages are missing for that.
    pub(super) fn stitch(
        &mut self,
        lanes: &Lanes,
        lane: usize,
        len: u64,
    ) -> Result<Result<Placed, u64>> {
        let whole_pages = |extent: Extent| {
            let first = self.under(extent).next()?;
            let last = self.under(extent).next_back()?;
            let start =
                if first.start == extent.start { first.start } else { first.start + first.len };
            let end = if last.start + last.len == extent.end() { extent.end() } else { last.start };
            (start <= end).then(|| extent.between(start, end))
        };
        let claimed = lanes.with(lane, |lane| {
            let free: Vec<_> = lane.arena.free_nodes(self.granule).collect();
            let pieces = stitch::choose(&free, len, whole_pages)?;
            Ok(pieces
                .into_iter()
                .map(|(piece, node)| (piece, lane.arena.take_part(node, piece)))
                .unzip())
        });
        let (pieces, nodes): (Vec<_>, Vec<_>) = match claimed {
            Ok(claimed) => claimed,
            Err(missing) => return Ok(Err(missing)),
        };
        let pages: Vec<_> = pieces.iter().flat_map(|&piece| self.under(piece)).collect();
        let offset = pieces[0].start - pages[0].start;
        let _span = tracing::debug_span!("stitch", len, pieces = pieces.len()).entered();
        let start = Instant::now();
        let opened = self.windows.open(&mut self.mapper, pages);
        self.mapper.time += start.elapsed();
        lanes.with(lane, |lane| match opened {
            Ok((base, window)) => Ok(Ok(lane.stitch(nodes, window, base + offset))),
            Err(error) => {
                nodes.into_iter().for_each(|node| lane.arena.free(node));
                // With no addresses or page tables for a window, only plain growth is left.
                if is_exhausted(&error) { Ok(Err(u64::MAX)) } else { Err(error) }
            }
        })
    }

    /// Unmaps the retired windows that no work can still use. Says whether another may be opened.
    pub(super) fn tidy_windows(&mut self) -> Result<bool> {
        let start = Instant::now();
        let result = self.windows.close_finished(&mut self.mapper);
        self.mapper.time += start.elapsed();
        result.map(|()| self.windows.has_room(self.held))
    }

    pub(super) fn release(&mut self, spare: &mut Arena, bytes: u64) -> Result<()> {
        let free = spare.free_nodes(self.granule);
        let mut pages: Vec<_> = free
            .flat_map(|(extent, node)| self.within(extent).map(move |page| (page, node)))
            .collect();
        // The highest go first, so that what stays is compact.
        pages.sort_unstable_by_key(|(page, _)| page.start);
        let (mut stay, mut going) = (pages.len(), 0);
        while stay > 0 && going < bytes {
            stay -= 1;
            going += pages[stay].0.len;
        }
        let pages = &pages[stay..];

        let is_going = |start| pages.binary_search_by_key(&start, |(page, _)| page.start).is_ok();
        self.windows.forget_pages(&mut self.mapper, is_going)?;
        for &(Page { start, len, raw }, node) in pages {
            // SAFETY: the page is spare, so all work on it has run.
            unsafe { self.mapper.unmap(start, len) }?;
            self.mapper.release(raw);
            self.pages.remove(&start);
            self.held -= len;
            self.holes.insert(start, len);
            let taken = spare.take_part(node, Extent { start, len, region: 0 });
            spare.detach(taken);
        }
        Ok(())
    }

    pub(super) fn statistics(&self) -> HeapStatistics {
        let windows = self.windows.statistics();
        let reserved: u64 = self.reservations.iter().map(|&(_, len)| len).sum();
        HeapStatistics {
            pages_mapped: self.mapper.pages_mapped,
            mapping_time: self.mapper.time,
            address_space: windows.address_space + reserved as usize,
            metadata: windows.metadata + self.pages.len() * size_of::<(Address, Page)>(),
            ..windows
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // Pages are left only if the heap could not prove that their work had run.
        if self.pages.is_empty() {
            for &(start, len) in &self.reservations {
                // SAFETY: nothing is mapped there, and the reservation is not used again.
                or_leak("reserved addresses", || unsafe { self.mapper.unreserve(start, len) });
            }
        }
    }
}
