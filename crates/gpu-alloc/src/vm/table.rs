//! The table of a space's mappings.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use gpu_core::sys::Address;

use super::{Page, Reservation};

/// A page at one of its addresses. It keeps both the page and the addresses alive.
#[derive(Clone)]
pub(crate) struct Mapping {
    pub(crate) start: Address,
    pub(crate) page: Arc<Page>,
    pub(super) _reservation: Arc<Reservation>,
}

impl Mapping {
    pub(crate) fn range(&self) -> Range<Address> {
        self.start..self.start + self.page.len()
    }
}

#[derive(Default)]
pub(super) struct Table {
    pub(super) by_address: BTreeMap<Address, Mapping>,
    /// Each mapping by the serial number of its page.
    pub(super) by_page: BTreeSet<(u64, Address)>,
    /// The mappings that a sleep has taken from the driver, and that a wake makes again.
    pub(super) vacant: BTreeSet<Address>,
    /// The other devices that may use every mapping.
    pub(super) peers: Vec<u32>,
}

impl Table {
    pub(super) fn at(&self, address: Address) -> Option<&Mapping> {
        let (_, mapping) = self.by_address.range(..=address).next_back()?;
        mapping.range().contains(&address).then_some(mapping)
    }

    pub(super) fn insert(&mut self, mapping: Mapping) {
        self.by_page.insert((mapping.page.serial(), mapping.start));
        self.by_address.insert(mapping.start, mapping);
    }

    pub(super) fn remove(&mut self, start: Address) -> Option<Mapping> {
        let mapping = self.by_address.remove(&start)?;
        self.by_page.remove(&(mapping.page.serial(), start));
        Some(mapping)
    }
}
