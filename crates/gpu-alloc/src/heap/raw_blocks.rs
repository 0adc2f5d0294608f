//! A lane's blocks by address, for callers that keep nothing else.

use gpu_core::sys::{Address, RawStream};
use hashbrown::HashTable;

use super::lane::{Placed, Ticket};

#[derive(Default)]
pub(super) struct RawBlocks {
    /// The handle and id of the lane's stream, if it is a raw one.
    pub(super) stream: Option<(RawStream, u64)>,
    entries: HashTable<Entry>,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    address: Address,
    pub(super) bytes: usize,
    pub(super) ticket: Ticket,
    /// Another stream has used it.
    pub(super) shared: bool,
}

/// The table looks at the highest and the lowest bits, so the good upper half is folded down.
#[inline(always)]
fn hash(address: Address) -> u64 {
    let product = (address >> 8).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

impl RawBlocks {
    #[inline(always)]
    pub(super) fn add(&mut self, placed: Placed, bytes: usize) {
        let entry = Entry { address: placed.start, bytes, ticket: placed.ticket, shared: false };
        self.entries.insert_unique(hash(entry.address), entry, |entry| hash(entry.address));
    }

    pub(super) fn get_mut(&mut self, address: Address) -> Option<&mut Entry> {
        self.entries.find_mut(hash(address), |entry| entry.address == address)
    }

    /// Removes the block at `address`, if there is one and `wanted` agrees.
    #[inline(always)]
    pub(super) fn remove_if(
        &mut self,
        address: Address,
        wanted: impl Fn(&Entry) -> bool,
    ) -> Option<Entry> {
        let found =
            self.entries.find_entry(hash(address), |entry| entry.address == address).ok()?;
        wanted(found.get()).then(|| found.remove().0)
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        self.entries.allocation_size()
    }
}
