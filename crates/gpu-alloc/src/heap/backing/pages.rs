//! Growing by pages under reserved addresses.
//!
//! A page keeps its place in the *main range* for as long as it exists, so work queued on it stays
//! valid whatever windows come and go. Each tier has a main range of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_core::sys::PageOptions;
use gpu_core::{Device, Limit, Result};

use super::changes::Changes;
use super::growth::{Growth, headroom, is_refusal};
use super::main_range::MainRange;
use super::regrowth::Regrowth;
use super::windows::Windows;
use crate::heap::statistics::HeapStatistics;
use crate::peers::Peers;
use crate::placement::{Arena, Extent, Tier};
use crate::vm::{Reservation, Space};

/// The large tier reserves addresses for this many times the device's memory, to leave room for holes.
const RESERVE_FACTOR: u64 = 4;
/// What is reserved at a time where addresses may be scarce, and by the small tier everywhere.
const MODEST_RESERVE: u64 = 16 << 30;
/// Pages grow with the request up to this size, beyond which they save little more time.
const USUAL_PAGE: u64 = 32 << 20;
/// A request too large for this many of those gets larger ones.
const MOST_PAGES: u64 = 256;

pub(in crate::heap) struct Pages {
    pub(in crate::heap) space: Arc<Space>,
    /// The size of the memory that the pages are part of.
    capacity: u64,
    pub(super) held: u64,
    /// The part of that in the small tier.
    pub(in crate::heap) held_small: u64,
    /// The bytes of the growth orders that are being carried out.
    growing: u64,
    pub(super) changes: Changes,
    /// By tier.
    pub(super) ranges: [MainRange; 2],
    pub(in crate::heap) windows: Windows,
    pub(in crate::heap) regrowth: Regrowth,
    pages_mapped: u64,
    mapping_time: Duration,
}

/// Pages to create and map.
pub(in crate::heap) struct GrowthOrder {
    space: Arc<Space>,
    reservation: Arc<Reservation>,
    range: Extent,
    page_size: u64,
}

/// A [`GrowthOrder`] that has been carried out, with the number of pages if it succeeded.
pub(in crate::heap) struct Grown(Extent, Result<u64>, Duration);

impl Pages {
    pub(in crate::heap) fn on_device(device: &Device) -> Result<Self> {
        let space = Space::new(device, PageOptions::default())?;
        Peers::of(device)?.add_space(&space)?;
        let properties = device.properties();
        let total = properties.total_memory as u64;
        let step = if properties.integrated {
            MODEST_RESERVE
        } else {
            total.saturating_mul(RESERVE_FACTOR)
        };
        Ok(Self::new(space, total, step))
    }

    /// Pinned host memory. It maps one page to see that it can, since no attribute tells.
    pub(in crate::heap) fn on_host(device: &Device) -> Result<Self> {
        let space = Space::new(device, PageOptions::on_host())?;
        let (addresses, page) =
            (space.reserve(space.granule())?, space.create_page(space.granule())?);
        space.map(&addresses, addresses.start(), &[page])?;
        // SAFETY: nobody has been told of the address.
        gpu_core::internal::twice(|| unsafe { space.unmap(addresses.start()) })?;
        Ok(Self::new(space, device.properties().host_memory as u64, 4 * MODEST_RESERVE))
    }

    fn new(space: Arc<Space>, capacity: u64, reserve_step: u64) -> Self {
        Self {
            capacity,
            held: 0,
            held_small: 0,
            growing: 0,
            changes: Changes::default(),
            ranges: [
                MainRange::new(MODEST_RESERVE.min(reserve_step)),
                MainRange::new(reserve_step),
            ],
            windows: Windows::new(&space),
            space,
            regrowth: Regrowth::default(),
            pages_mapped: 0,
            mapping_time: Duration::ZERO,
        }
    }

    pub(in crate::heap) fn granule(&self) -> u64 {
        self.space.granule()
    }

    pub(in crate::heap) fn held(&self) -> u64 {
        self.held
    }

    pub(super) fn committed(&self) -> u64 {
        self.held + self.growing
    }

    pub(super) fn headroom(&self, limit: Option<Limit>) -> u64 {
        headroom(self.committed(), limit, self.granule())
    }

    /// How much more there could be if nobody else had any.
    pub(in crate::heap) fn unused_capacity(&self) -> u64 {
        self.capacity.saturating_sub(self.committed())
    }

    /// The least to map for `arena` to have `len` free bytes in a row, if the holes allow it.
    pub(in crate::heap) fn extension(
        &self,
        arena: &Arena,
        len: u64,
        tier: Tier,
        apart: bool,
    ) -> Option<Extent> {
        self.ranges[tier as usize].holes.growth(arena, len, self.granule(), apart)
    }

    /// Whether `range` lies in one hole of the tier's main range.
    pub(in crate::heap) fn is_unmapped(&self, range: Extent, tier: Tier) -> bool {
        self.ranges[tier as usize].holes.contains(range)
    }

    /// Orders `range` to be mapped, or if there is none, `size` bytes anywhere. `request` is the size
    /// of the block that they are for.
    pub(in crate::heap) fn order_growth(
        &mut self,
        tier: Tier,
        range: Option<Extent>,
        size: u64,
        request: u64,
    ) -> Result<Growth<GrowthOrder>> {
        let size = size.next_multiple_of(self.granule());
        let main = &mut self.ranges[tier as usize];
        let range = range.or_else(|| main.holes.first(size));
        let (range, reservation) = match main.claim(&self.space, range, size) {
            Err(error) if is_refusal(&error) => return Ok(Growth::Refused(None)),
            claimed => claimed?,
        };
        self.growing += range.len;
        self.changes.begun += 1;
        let page_size = match tier {
            Tier::Small => self.granule(),
            Tier::Large => {
                let least = self.regrowth.least_page(range.len).next_multiple_of(self.granule());
                self.page_size(request).max(least)
            }
        };
        let (space, range) = (self.space.clone(), Extent { tier, ..range });
        Ok(Growth::Grown(GrowthOrder { space, reservation, range, page_size }))
    }

    pub(in crate::heap) fn report_growth(
        &mut self,
        Grown(range, pages, time): Grown,
    ) -> Result<Growth<Extent>> {
        self.growing -= range.len;
        self.changes.ended += 1;
        self.note_mapping(*pages.as_ref().unwrap_or(&0), time);
        if let Err(error) = pages {
            self.ranges[range.tier as usize].holes.insert(range.start, range.len);
            return if is_refusal(&error) { Ok(Growth::Refused(None)) } else { Err(error) };
        }
        self.held += range.len;
        self.held_small += if range.tier == Tier::Small { range.len } else { 0 };
        Ok(Growth::Grown(range))
    }

    pub(super) fn note_mapping(&mut self, pages: u64, time: Duration) {
        self.pages_mapped += pages;
        self.mapping_time += time;
    }

    /// The size of new pages. Mapping one costs the same whatever its size, so large ones are
    /// quick; but a page can be stitched or released only while all of it is free, so they stay
    /// small beside both the request and the heap.
    fn page_size(&self, request: u64) -> u64 {
        let usual = (request / 2).min((self.held + request) / 48).min(USUAL_PAGE);
        (usual.max(request / MOST_PAGES) / self.granule()).max(1) * self.granule()
    }

    pub(super) fn statistics(&self) -> HeapStatistics {
        let windows = self.windows.statistics();
        let reserved: u64 = self.ranges.iter().map(MainRange::reserved).sum();
        HeapStatistics {
            uses_pages: true,
            pages_mapped: self.pages_mapped,
            mapping_time: self.mapping_time,
            address_space: windows.address_space + reserved as usize,
            metadata: windows.metadata + self.space.metadata_bytes(),
            ..windows
        }
    }
}

impl GrowthOrder {
    pub(in crate::heap) fn with_pages_of_at_least(mut self, bytes: u64) -> Self {
        self.page_size = self.page_size.max(bytes.next_multiple_of(self.space.granule()));
        self
    }

    pub(in crate::heap) fn carry_out(self) -> Grown {
        let Self { space, reservation, range, page_size } = self;
        let _span = tracing::debug_span!("grow", size = range.len, page_size).entered();
        let began = Instant::now();
        let starts = range.range().step_by(page_size as usize);
        let pages = starts.map(|start| space.create_page(page_size.min(range.end() - start)));
        let mapped = pages.collect::<Result<Vec<_>>>().and_then(|pages| {
            space.map(&reservation, range.start, &pages).map(|()| pages.len() as u64)
        });
        Grown(range, mapped, began.elapsed())
    }
}
