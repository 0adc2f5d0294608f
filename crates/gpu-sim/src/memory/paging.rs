//! Virtual memory: reserved addresses, pages, and mappings of one to the other.

use std::collections::BTreeMap;

use gpu_sys::{Address, RawPage, Status};

use super::{GRANULARITY, Region, Source};
use crate::ledger::Resource;
use crate::state::{Outcome, State, require};
use crate::{Capability, ReportKind};

/// The addresses that can be reserved at one time.
const RESERVABLE: u64 = 64 << 40;

/// Its handle is its physical position.
struct Page {
    device: u32,
    bytes: u64,
    mappings: usize,
    released: bool,
}

#[derive(Default)]
pub(super) struct Paging {
    pages: BTreeMap<RawPage, Page>,
    /// Start to end.
    reservations: BTreeMap<Address, Address>,
    reserved: u64,
}

impl Paging {
    pub(super) fn reservation_at(&self, address: Address) -> Option<(Address, Address)> {
        let (&start, &end) = self.reservations.range(..=address).next_back()?;
        (address < end).then_some((start, end))
    }
}

fn require_granular(bytes: u64) -> Outcome<()> {
    require(bytes > 0 && bytes.is_multiple_of(GRANULARITY), Status::INVALID_VALUE)
}

impl State {
    pub(crate) fn require_paging(&self, device: u32) -> Outcome<()> {
        require(self.properties(device).virtual_memory, Status::NOT_SUPPORTED)
    }

    pub(crate) fn reserve(&mut self, device: u32, bytes: u64) -> Outcome<Address> {
        self.require_paging(device)?;
        require_granular(bytes)?;
        require(bytes <= RESERVABLE - self.memory.paging.reserved, Status::OUT_OF_MEMORY)?;
        let address = self.memory.fresh(bytes, GRANULARITY)?;
        self.memory.paging.reservations.insert(address, address + bytes);
        self.memory.paging.reserved += bytes;
        self.opened(Resource::Reservation(address), device, bytes);
        Ok(address)
    }

    pub(crate) fn unreserve(&mut self, address: Address, bytes: u64) -> Outcome<()> {
        let Some(&end) = self.memory.paging.reservations.get(&address) else {
            return Err(self.not_live("reservation", address, Status::INVALID_VALUE));
        };
        let empty = self.memory.regions.range(address..end).next().is_none();
        require(empty && end - address == bytes, Status::INVALID_VALUE)?;
        self.memory.paging.reservations.remove(&address);
        self.memory.paging.reserved -= bytes;
        self.ledger.close(Resource::Reservation(address));
        Ok(())
    }

    pub(crate) fn page_create(&mut self, device: u32, bytes: u64) -> Outcome<RawPage> {
        self.require_paging(device)?;
        require_granular(bytes)?;
        let handle = RawPage(self.memory.take(device, bytes, GRANULARITY)?);
        let page = Page { device, bytes, mappings: 0, released: false };
        self.memory.paging.pages.insert(handle, page);
        self.opened(Resource::Page(handle), device, bytes);
        if let Some(checker) = &mut self.checker {
            checker.fresh(handle.0..handle.0 + bytes);
        }
        Ok(handle)
    }

    pub(crate) fn page_release(&mut self, handle: RawPage) -> Outcome<()> {
        self.page(handle)?;
        self.ledger.close(Resource::Page(handle));
        self.edit_page(handle, |page| page.released = true);
        Ok(())
    }

    pub(crate) fn map(
        &mut self,
        device: u32,
        address: Address,
        bytes: u64,
        handle: RawPage,
    ) -> Outcome<()> {
        let (owner, size) = self.page(handle)?;
        require_granular(bytes)?;
        require(address.is_multiple_of(GRANULARITY), Status::INVALID_VALUE)?;
        let (_, limit) = self.memory.paging.reservation_at(address).ok_or(Status::INVALID_VALUE)?;
        require(bytes <= limit - address, Status::INVALID_VALUE)?;
        require(bytes == size, Status::NOT_SUPPORTED)?;
        let last = self.memory.regions.range(..address + bytes).next_back();
        require(last.is_none_or(|(at, r)| at + r.bytes <= address), Status::INVALID_VALUE)?;

        let source = Source::Mapping(handle, Vec::new());
        let region = Region { bytes, physical: handle.0, device: owner, source, freed: None };
        self.memory.regions.insert(address, region);
        self.edit_page(handle, |page| page.mappings += 1);
        self.opened(Resource::Mapping(address), device, bytes);
        Ok(())
    }

    pub(crate) fn grant(&mut self, device: u32, address: Address, bytes: u64) -> Outcome<()> {
        self.mappings(address, bytes).ok_or(Status::INVALID_VALUE)?;
        let range = address..address + bytes;
        let own = self.memory.regions.range(range.clone()).all(|(_, r)| r.device == device);
        require(own || self.options.has(Capability::PeerAccess), Status::INVALID_DEVICE)?;
        for (_, region) in self.memory.regions.range_mut(range) {
            if let Source::Mapping(_, granted) = &mut region.source
                && !granted.contains(&device)
            {
                granted.push(device);
            }
        }
        Ok(())
    }

    pub(crate) fn unmap(&mut self, address: Address, bytes: u64) -> Outcome<()> {
        let Some(mappings) = self.mappings(address, bytes) else {
            return Err(self.not_live("run of whole mappings", address, Status::INVALID_VALUE));
        };
        let (actor, mut first) = (self.actor("unmap", None), None);
        for (start, page) in mappings {
            if let Some(checker) = &mut self.checker {
                let (kind, clock) = (ReportKind::UnmapInFlight, Default::default());
                first = first.or(checker.region_ends(start, kind, &actor, &clock));
            }
            self.memory.regions.remove(&start);
            self.ledger.close(Resource::Mapping(start));
            self.edit_page(page, |page| page.mappings -= 1);
        }
        self.reports.add(first);
        Ok(())
    }

    /// After a failed unmap, the pages and the reservation are stuck along with the mappings.
    pub(crate) fn excuse_mappings(&mut self, address: Address, bytes: u64) {
        for (start, page) in self.mappings(address, bytes).unwrap_or_default() {
            self.ledger.close(Resource::Mapping(start));
            self.ledger.close(Resource::Page(page));
            if let Some((reservation, _)) = self.memory.paging.reservation_at(start) {
                self.ledger.close(Resource::Reservation(reservation));
            }
        }
    }

    /// The mappings that cover the range exactly.
    fn mappings(&self, address: Address, bytes: u64) -> Option<Vec<(Address, RawPage)>> {
        let (mut at, end, mut found) = (address, address.checked_add(bytes)?, Vec::new());
        while at < end {
            let region = self.memory.regions.get(&at)?;
            let Source::Mapping(page, _) = region.source else { return None };
            found.push((at, page));
            at += region.bytes;
        }
        (at == end && bytes > 0).then_some(found)
    }

    /// The device and size of a page that has not been released.
    fn page(&mut self, handle: RawPage) -> Outcome<(u32, u64)> {
        let page = self.memory.paging.pages.get(&handle).filter(|page| !page.released);
        let facts = page.map(|page| (page.device, page.bytes));
        facts.ok_or_else(|| self.not_live("page", handle.0, Status::INVALID_VALUE))
    }

    /// Frees the page if `edit` takes away the last reference to it.
    fn edit_page(&mut self, handle: RawPage, edit: impl FnOnce(&mut Page)) {
        let Some(page) = self.memory.paging.pages.get_mut(&handle) else { return };
        edit(page);
        if let Page { released: true, mappings: 0, device, bytes } = *page {
            self.memory.paging.pages.remove(&handle);
            self.memory.devices[device as usize].used -= bytes;
            self.discard(handle.0..handle.0 + bytes);
        }
    }
}
