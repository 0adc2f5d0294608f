//! Taking the memory from under a space's mappings, and putting new memory there.
//!
//! The table stays as it is, so every address comes back, with the same aliases and the same peers. Each
//! step notes what the driver has done before the next begins, so after a failure either direction can be
//! taken again.

use std::ops::Range;
use std::sync::{Arc, RwLockWriteGuard};

use gpu_core::Result;
use gpu_core::internal::{NoReclaim, ignore_poison, lock, not_forked};
use gpu_core::sys::Address;

use super::{Page, Space};

/// A space in which nobody else maps or unmaps, for as long as this lives.
pub(crate) struct Frozen<'a> {
    space: &'a Space,
    asleep: RwLockWriteGuard<'a, Option<Arc<str>>>,
    /// A trim would unmap.
    _no_reclaim: NoReclaim,
}

/// A page with all of its addresses, of which it has at least one.
pub(crate) struct MappedPage {
    pub(crate) page: Arc<Page>,
    starts: Vec<Address>,
}

impl MappedPage {
    /// The first byte of one of its mappings.
    pub(crate) fn address(&self) -> Address {
        self.starts[0]
    }

    pub(crate) fn mappings(&self) -> impl Iterator<Item = Range<Address>> {
        self.starts.iter().map(|&start| start..start + self.page.len())
    }
}

impl Space {
    /// Waits for the changes under way, and holds up later ones.
    pub(crate) fn freeze(&self) -> Result<Frozen<'_>> {
        not_forked()?;
        let asleep = ignore_poison(self.asleep.write());
        Ok(Frozen { space: self, asleep, _no_reclaim: NoReclaim::default() })
    }
}

impl Frozen<'_> {
    /// With a name, later calls of [`Space::map`] fail with an error that gives it.
    pub(crate) fn set_asleep(&mut self, name: Option<Arc<str>>) {
        *self.asleep = name;
    }

    /// Every page that has a mapping, oldest first.
    pub(crate) fn pages(&self) -> Vec<MappedPage> {
        let (table, mut pages) = (lock(&self.space.table), Vec::<MappedPage>::new());
        for &(serial, start) in &table.by_page {
            match pages.last_mut().filter(|last| last.page.serial() == serial) {
                Some(last) => last.starts.push(start),
                None => {
                    let page = table.by_address[&start].page.clone();
                    pages.push(MappedPage { page, starts: vec![start] });
                }
            }
        }
        pages
    }

    /// Unmaps a page everywhere and gives its memory to the driver.
    ///
    /// # Safety
    ///
    /// No work may use the page until [`restore`](Self::restore) has succeeded for it.
    pub(crate) unsafe fn vacate(&self, page: &MappedPage) -> Result<()> {
        for range in page.mappings() {
            // Under the lock, so that a grant to a new peer meets no mapping that has gone.
            let mut table = lock(&self.space.table);
            if !table.vacant.contains(&range.start) {
                // SAFETY: it is one whole mapping, and the caller vouches that nothing uses it.
                unsafe { self.space.unmap_now(range.clone()) }?;
                table.vacant.insert(range.start);
            }
        }
        // SAFETY: the space is frozen, so those were all of its mappings.
        unsafe { page.page.vacate() }
    }

    /// Gives a page memory if it has none, maps it at all of its addresses, and opens those.
    pub(crate) fn restore(&self, page: &MappedPage) -> Result<()> {
        let (device, memory) = (self.space.device(), page.page.memory()?);
        for range in page.mappings() {
            let mut table = lock(&self.space.table);
            if table.vacant.contains(&range.start) {
                let len = page.page.len() as usize;
                // SAFETY: the page is live, and the table has kept these addresses for it.
                unsafe { device.driver()?.map(device.ordinal(), range.start, len, memory) }?;
                table.vacant.remove(&range.start);
            }
            let mut users = [device.ordinal()].into_iter().chain(table.peers.iter().copied());
            users.try_for_each(|user| self.space.grant(user, range.clone()))?;
        }
        Ok(())
    }
}
