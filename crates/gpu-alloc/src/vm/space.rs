//! Mapping and unmapping pages.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard};

use gpu_core::internal::{ignore_poison, lock, not_forked, or_leak};
use gpu_core::sys::{Address, PageOptions};
use gpu_core::{Device, Error, Result};

use super::page::PageSource;
use super::table::Table;
use super::{Mapping, Page, Reservation};

/// No driver's pages are smaller than the host's.
const SMALLEST_GRANULE: usize = 4096;
/// Access is granted to this many pages at a time, since the driver holds up other threads meanwhile.
const GRANTED_AT_ONCE: usize = 32;

/// Pages of one kind, obtained through one device, and every address at which each is mapped.
///
/// Any thread may use it, and its lock is not held while pages are mapped or unmapped. Mappings that
/// are left when it is dropped leak, because only their user can know that no work needs them.
pub(crate) struct Space {
    source: Arc<PageSource>,
    granule: u64,
    created: AtomicU64,
    pub(super) table: Mutex<Table>,
    /// The name of its region, while that is asleep. Each change of the mappings holds this to read, so
    /// whoever holds it to write has them to itself.
    pub(super) asleep: RwLock<Option<Arc<str>>>,
}

impl Space {
    pub(crate) fn new(device: &Device, options: PageOptions) -> Result<Arc<Self>> {
        let granule = device
            .driver()?
            .page_granularity_with(device.ordinal(), options)?
            .max(SMALLEST_GRANULE) as u64;
        let (resident, created, table, asleep) = Default::default();
        let source = Arc::new(PageSource { device: device.clone(), options, resident });
        let space = Arc::new(Self { source, granule, created, table, asleep });
        if options.is_on_host() {
            super::host::list(&space);
        }
        Ok(space)
    }

    pub(crate) fn device(&self) -> &Device {
        &self.source.device
    }

    /// The bytes of its pages that have memory.
    pub(crate) fn resident(&self) -> u64 {
        self.source.resident.load(Relaxed)
    }

    /// What every size and address here is a multiple of.
    pub(crate) fn granule(&self) -> u64 {
        self.granule
    }

    pub(crate) fn reserve(&self, len: u64) -> Result<Arc<Reservation>> {
        Reservation::new(self.device(), len, self.source.options)
    }

    pub(crate) fn create_page(&self, len: u64) -> Result<Arc<Page>> {
        Page::create(&self.source, len, self.created.fetch_add(1, Relaxed))
    }

    /// The least [serial number](Page::serial) that a page made from now on can have.
    pub(crate) fn pages_created(&self) -> u64 {
        self.created.load(Relaxed)
    }

    /// Maps `pages` side by side from `start`, in unmapped addresses of `reservation`, and opens them
    /// to the device and its peers, or host pages to the host and every device. A failure leaves none of them mapped.
    pub(crate) fn map(
        &self,
        reservation: &Arc<Reservation>,
        start: Address,
        pages: &[Arc<Page>],
    ) -> Result<()> {
        let changing = self.changing()?;
        if let Some(region) = changing.clone() {
            return Err(Error::Asleep { region });
        }
        let (mut mappings, mut end) = (Vec::with_capacity(pages.len()), start);
        let mut map_all = || -> Result<()> {
            for page in pages {
                let (ordinal, len) = (self.device().ordinal(), page.len() as usize);
                // SAFETY: the page is live, and the driver refuses an address that is in use.
                unsafe { self.device().driver()?.map(ordinal, end, len, page.memory()?) }?;
                let (page, _reservation) = (page.clone(), reservation.clone());
                mappings.push(Mapping { start: end, page, _reservation });
                end += len as u64;
            }
            for run in mappings.chunks(GRANTED_AT_ONCE) {
                self.grant(self.device().ordinal(), run[0].start..run[run.len() - 1].range().end)?;
            }
            let mut table = self.lock()?;
            table.peers.iter().try_for_each(|&peer| self.grant(peer, start..end))?;
            mappings.drain(..).for_each(|mapping| table.insert(mapping));
            Ok(())
        };
        let result = map_all();
        // SAFETY: nobody has been told of these addresses, so no work uses them.
        if !mappings.is_empty() && !or_leak("a mapping", || unsafe { self.unmap_now(start..end) }) {
            std::mem::forget(mappings);
        }
        result
    }

    /// Unmaps the page that starts at `start`, if one does. A failure leaves it mapped.
    ///
    /// # Safety
    ///
    /// No queued or future work may use that mapping.
    pub(crate) unsafe fn unmap(&self, start: Address) -> Result<()> {
        let (_changing, mut table) = (self.changing()?, self.lock()?);
        // Out of the table first, so that no grant meets a mapping that has gone.
        let (mapping, is_vacant) = (table.remove(start), table.vacant.remove(&start));
        drop(table);
        let Some(mapping) = mapping.filter(|_| !is_vacant) else { return Ok(()) };
        // SAFETY: it is one whole mapping, and the caller vouches that nothing uses it.
        let result = unsafe { self.unmap_now(mapping.range()) };
        if result.is_err() {
            let mut table = lock(&self.table);
            // A peer may have been added meanwhile.
            table.peers.iter().for_each(|&peer| _ = self.grant(peer, mapping.range()));
            table.insert(mapping);
        }
        result
    }

    /// Lets the device `peer` use every mapping, present and future.
    pub(crate) fn open_to(&self, peer: u32) -> Result<()> {
        let mut table = self.lock()?;
        if !table.peers.contains(&peer) {
            let mut mapped =
                table.by_address.values().filter(|it| !table.vacant.contains(&it.start));
            mapped.try_for_each(|mapping| self.grant(peer, mapping.range()))?;
            table.peers.push(peer);
        }
        Ok(())
    }

    /// The mappings that overlap `range`, in address order.
    pub(crate) fn mappings(&self, range: Range<Address>) -> Vec<Mapping> {
        let table = lock(&self.table);
        let first = table.at(range.start).map_or(range.start, |mapping| mapping.start);
        table.by_address.range(first..range.end).map(|(_, mapping)| mapping.clone()).collect()
    }

    /// The addresses of the mapping that holds `address`.
    pub(crate) fn bounds_at(&self, address: Address) -> Option<Range<Address>> {
        lock(&self.table).at(address).map(Mapping::range)
    }

    /// Whether a mapping starts within `range`.
    pub(crate) fn has_mappings(&self, range: Range<Address>) -> bool {
        lock(&self.table).by_address.range(range).next().is_some()
    }

    /// Every mapping of `page`.
    pub(crate) fn mappings_of(&self, page: &Page) -> Vec<Mapping> {
        let (table, all) = (lock(&self.table), (page.serial(), 0)..=(page.serial(), Address::MAX));
        table
            .by_page
            .range(all)
            .filter_map(|(_, start)| table.by_address.get(start))
            .cloned()
            .collect()
    }

    /// About how many host bytes the table takes.
    pub(crate) fn metadata_bytes(&self) -> usize {
        let each = size_of::<(Address, Mapping)>() + size_of::<(u64, Address)>();
        lock(&self.table).by_address.len() * each
    }

    pub(super) fn grant(&self, user: u32, range: Range<Address>) -> Result<()> {
        let len = (range.end - range.start) as usize;
        let driver = self.device().driver()?;
        // SAFETY: every caller passes whole mappings that no other thread can unmap meanwhile.
        Ok(unsafe {
            match self.source.options.is_on_host() {
                true => driver.grant_host_access(user, range.start, len),
                false => driver.grant_access(user, range.start, len),
            }
        }?)
    }

    /// # Safety
    ///
    /// The range must be whole mappings that no queued or future work uses.
    pub(super) unsafe fn unmap_now(&self, range: Range<Address>) -> Result<()> {
        let len = (range.end - range.start) as usize;
        // SAFETY: as the caller promises.
        Ok(unsafe { self.device().driver()?.unmap(self.device().ordinal(), range.start, len) }?)
    }

    fn changing(&self) -> Result<RwLockReadGuard<'_, Option<Arc<str>>>> {
        not_forked().map(|()| ignore_poison(self.asleep.read()))
    }

    fn lock(&self) -> Result<MutexGuard<'_, Table>> {
        not_forked().map(|()| lock(&self.table))
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        let table = ignore_poison(self.table.get_mut());
        std::mem::take(&mut table.by_address).into_values().for_each(std::mem::forget);
    }
}
