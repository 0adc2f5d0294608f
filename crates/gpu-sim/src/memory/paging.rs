//! Virtual memory: pages, their mappings at reserved addresses, and who may use those.

use gpu_sys::{Address, PageOptions, RawPage, Status};

use super::host_pages::HostPage;
use super::{GRANULARITY, Region, Source, on_host};
use crate::ledger::Resource;
use crate::state::{Outcome, State, require};
use crate::{Capability, ReportKind};

pub(super) struct Page {
    pub(super) device: u32,
    pub(super) bytes: u64,
    pub(super) physical: u64,
    /// The memory, if it is the host's.
    host: Option<HostPage>,
    mappings: usize,
    released: bool,
}

impl Page {
    /// A further handle to device memory.
    #[cfg(unix)]
    pub(super) fn imported(device: u32, bytes: u64, physical: u64) -> Self {
        Self { device, bytes, physical, host: None, mappings: 0, released: false }
    }
}

/// Who may use a mapping.
pub(super) enum Grants {
    Devices(Vec<u32>),
    /// The host and every device.
    Everyone,
}

impl Grants {
    pub(super) fn include(&self, device: u32) -> bool {
        match self {
            Self::Devices(devices) => devices.contains(&device),
            Self::Everyone => true,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Devices(devices) if devices.is_empty())
    }
}

pub(super) fn require_granular(bytes: u64) -> Outcome<()> {
    require(bytes > 0 && bytes.is_multiple_of(GRANULARITY), Status::INVALID_VALUE)
}

impl State {
    pub(crate) fn require_paging(&self, device: u32, options: PageOptions) -> Outcome<()> {
        let place = !options.is_on_host() || self.options.has_host_pages();
        require(self.properties(device).virtual_memory && place, Status::NOT_SUPPORTED)
    }

    pub(crate) fn page_create(
        &mut self,
        device: u32,
        bytes: u64,
        options: PageOptions,
    ) -> Outcome<RawPage> {
        self.require_paging(device, options)?;
        require_granular(bytes)?;
        let memory = &mut self.memory;
        let (handle, host) = if options.is_on_host() {
            require(bytes <= memory.host.free(memory.limit), Status::OUT_OF_MEMORY)?;
            let host = HostPage::new(bytes).ok_or(Status::OUT_OF_MEMORY)?;
            // The system reuses host addresses, and a stale handle must never come alive again.
            let handle = RawPage(memory.fresh(GRANULARITY, GRANULARITY)?);
            memory.host.take(bytes, memory.limit)?;
            (handle, Some(host))
        } else {
            (RawPage(memory.take(device, bytes, GRANULARITY)?), None)
        };
        let physical = host.as_ref().map_or(handle.0, HostPage::physical);
        memory
            .pages
            .insert(handle, Page { device, bytes, physical, host, mappings: 0, released: false });
        if options.is_exportable() {
            memory.holders.insert(physical, 1);
        }
        self.opened(Resource::Page(handle), device, bytes);
        if let Some(checker) = &mut self.checker {
            checker.fresh(physical..physical + bytes);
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
        let &Page { device: owner, bytes: size, physical, .. } = self.page(handle)?;
        require_granular(bytes)?;
        require(address.is_multiple_of(GRANULARITY), Status::INVALID_VALUE)?;
        let reservation = self.memory.reservations.at(address).ok_or(Status::INVALID_VALUE)?;
        require(bytes <= reservation.end - address, Status::INVALID_VALUE)?;
        require(!on_host(physical) || reservation.host.is_some(), Status::INVALID_VALUE)?;
        require(bytes == size, Status::NOT_SUPPORTED)?;
        let last = self.memory.regions.range(..address + bytes).next_back();
        require(last.is_none_or(|(at, r)| at + r.bytes <= address), Status::INVALID_VALUE)?;

        let source = Source::Mapping(handle, Grants::Devices(Vec::new()));
        let region = Region { bytes, physical, device: owner, source, freed: None };
        self.memory.regions.insert(address, region);
        self.edit_page(handle, |page| page.mappings += 1);
        self.opened(Resource::Mapping(address), device, bytes);
        Ok(())
    }

    pub(crate) fn grant(&mut self, device: u32, address: Address, bytes: u64) -> Outcome<()> {
        self.mappings(address, bytes).ok_or(Status::INVALID_VALUE)?;
        let range = address..address + bytes;
        let peers = self.options.has(Capability::PeerAccess);
        for (_, region) in self.memory.regions.range(range.clone()) {
            if !on_host(region.physical) {
                require(region.device == device || peers, Status::INVALID_DEVICE)?;
                let (free, _) = self.memory.info(region.device);
                require(free >= self.memory.needed_to_grant, Status::NOT_READY)?;
            }
        }
        for (&start, region) in self.memory.regions.range_mut(range) {
            self.memory.read_only.remove(&(start, device));
            if let Source::Mapping(_, Grants::Devices(granted)) = &mut region.source
                && !granted.contains(&device)
            {
                granted.push(device);
            }
        }
        Ok(())
    }

    pub(crate) fn grant_read(&mut self, device: u32, address: Address, bytes: u64) -> Outcome<()> {
        self.grant(device, address, bytes)?;
        let mappings = self.memory.regions.range(address..address + bytes);
        self.memory.read_only.extend(mappings.map(|(&start, _)| (start, device)));
        Ok(())
    }

    pub(crate) fn grant_host(&mut self, device: u32, address: Address, bytes: u64) -> Outcome<()> {
        self.require_paging(device, PageOptions::on_host())?;
        let mappings = self.mappings(address, bytes).ok_or(Status::INVALID_VALUE)?;
        let memory = &mut self.memory;
        let host_page = |handle| memory.pages.get(handle)?.host.as_ref();
        let pages: Option<Vec<_>> = mappings.iter().map(|(_, page)| host_page(page)).collect();
        for (&(start, _), page) in mappings.iter().zip(pages.ok_or(Status::NOT_SUPPORTED)?) {
            if let Some(Region { source: Source::Mapping(_, grants), .. }) =
                memory.regions.get_mut(&start)
                && !matches!(grants, Grants::Everyone)
            {
                let range = memory.reservations.host_range_at(start);
                range.and_then(|range| range.show(start, page)).ok_or(Status::OUT_OF_MEMORY)?;
                *grants = Grants::Everyone;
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
            if let Some(region) = self.memory.regions.remove(&start)
                && let Some(range) = self.memory.reservations.host_range_at(start)
            {
                range.hide(start, region.bytes);
            }
            self.memory.read_only.retain(|&(mapping, _)| mapping != start);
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
            if let Some(reservation) = self.memory.reservations.at(start) {
                self.ledger.close(Resource::Reservation(reservation.start));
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

    /// A page that has not been released.
    pub(super) fn page(&mut self, handle: RawPage) -> Outcome<&Page> {
        if self.memory.pages.get(&handle).is_none_or(|page| page.released) {
            return Err(self.not_live("page", handle.0, Status::INVALID_VALUE));
        }
        self.memory.pages.get(&handle).ok_or(Status::INVALID_VALUE)
    }

    /// Takes away a handle with all of its mappings, which the caller has removed.
    pub(super) fn abandon_page(&mut self, handle: RawPage) {
        self.edit_page(handle, |page| (page.released, page.mappings) = (true, 0));
    }

    /// Frees the page if `edit` takes away the last reference to it.
    fn edit_page(&mut self, handle: RawPage, edit: impl FnOnce(&mut Page)) {
        let memory = &mut self.memory;
        let Some(page) = memory.pages.get_mut(&handle) else { return };
        edit(page);
        if let Page { released: true, mappings: 0, device, bytes, physical, .. } = *page {
            memory.pages.remove(&handle);
            self.let_go(device, physical, bytes);
        }
    }

    /// Frees a page's memory, unless another handle or a descriptor holds it.
    pub(super) fn let_go(&mut self, device: u32, physical: u64, bytes: u64) {
        let memory = &mut self.memory;
        if let Some(holders @ 2..) = memory.holders.remove(&physical) {
            memory.holders.insert(physical, holders - 1);
            return;
        }
        let budget =
            if on_host(physical) { &mut memory.host } else { &mut memory.devices[device as usize] };
        budget.used -= bytes;
        self.discard(physical..physical + bytes);
    }
}
