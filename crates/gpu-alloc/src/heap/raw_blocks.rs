//! A lane's blocks by address, for callers that keep nothing else.
//!
//! Tickets are small and unique, so each block's entry lies at its ticket and only the chains need
//! hashing.

use gpu_core::sys::{Address, RawStream};

use super::lane::{Placed, Ticket};

/// The end of a chain. No block has it, since 0 is no node.
const END: Ticket = Ticket(0);

#[derive(Default)]
pub(super) struct RawBlocks {
    /// The handle and id of the lane's stream. No raw stream is known by the null handle.
    pub(super) stream: (RawStream, u64),
    /// The first ticket for each hash. There are none, or a power of two and more than the entries.
    chains: Vec<Ticket>,
    /// By [`Ticket::place`].
    entries: [Vec<Entry>; 2],
}

#[derive(Clone, Copy, Default)]
pub(super) struct Entry {
    address: Address,
    pub(super) bytes: usize,
    next: Ticket,
    /// Another stream has used it.
    pub(super) shared: bool,
}

impl RawBlocks {
    #[inline(always)]
    pub(super) fn add(&mut self, placed: Placed, bytes: usize) {
        let Placed { ticket, start: address } = placed;
        let ((kind, index), chain) = (ticket.place(), self.chain(address));
        match (self.entries[kind].get_mut(index), self.chains.get_mut(chain)) {
            (Some(entry), Some(first)) => {
                let next = std::mem::replace(first, ticket);
                *entry = Entry { address, bytes, next, shared: false };
            }
            _ => self.grow_and_add(placed, bytes),
        }
    }

    pub(super) fn get_mut(&mut self, address: Address) -> Option<&mut Entry> {
        let mut ticket = *self.chains.get(self.chain(address))?;
        while self.entry(ticket)?.address != address {
            ticket = self.entry(ticket)?.next;
        }
        self.entry(ticket)
    }

    /// Removes the block at `address`, if there is one and `wanted` agrees. Gives its size too.
    #[inline(always)]
    pub(super) fn remove_if(
        &mut self,
        address: Address,
        wanted: impl Fn(&Entry) -> bool,
    ) -> Option<(Ticket, usize)> {
        let (chain, mut previous) = (self.chain(address), END);
        let mut ticket = *self.chains.get(chain)?;
        loop {
            let entry = &*self.entry(ticket)?;
            let Entry { bytes, next, .. } = *entry;
            if entry.address != address {
                (previous, ticket) = (ticket, next);
                continue;
            } else if !wanted(entry) {
                return None;
            }
            match self.entry(previous) {
                Some(previous) => previous.next = next,
                None => self.chains[chain] = next,
            }
            return Some((ticket, bytes));
        }
    }

    pub(super) fn metadata_bytes(&self) -> usize {
        let entries: usize = self.entries.iter().map(Vec::capacity).sum();
        entries * size_of::<Entry>() + self.chains.capacity() * size_of::<Ticket>()
    }

    /// Out of range if there are no chains.
    #[inline(always)]
    fn chain(&self, address: Address) -> usize {
        let hash = address.wrapping_mul(0x9e37_79b9_7f4a_7c15 >> 8 | 1) >> 32;
        hash as usize & self.chains.len().wrapping_sub(1)
    }

    #[inline(always)]
    fn entry(&mut self, ticket: Ticket) -> Option<&mut Entry> {
        let (kind, index) = ticket.place();
        if ticket == END { None } else { self.entries[kind].get_mut(index) }
    }

    #[cold]
    #[inline(never)]
    fn grow_and_add(&mut self, placed: Placed, bytes: usize) {
        let (kind, index) = placed.ticket.place();
        self.entries[kind].resize((index + 1).next_power_of_two(), Entry::default());
        let entries: usize = self.entries.iter().map(Vec::len).sum();
        let chains = vec![END; (4 * entries).next_power_of_two()];
        for mut ticket in std::mem::replace(&mut self.chains, chains) {
            while let Some(&mut Entry { address, next, .. }) = self.entry(ticket) {
                let ((kind, index), chain) = (ticket.place(), self.chain(address));
                self.entries[kind][index].next = std::mem::replace(&mut self.chains[chain], ticket);
                ticket = next;
            }
        }
        self.add(placed, bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map() {
        let (mut random, mut blocks) = (fastrand::Rng::with_seed(1), RawBlocks::default());
        let mut model = HashMap::new();
        assert!(blocks.get_mut(0).is_none() && blocks.remove_if(0, |_| true).is_none());
        for step in 1..20_000 {
            let ticket = Ticket(random.u32(1..2 + step / 20) | u32::from(random.bool()) << 31);
            let (start, bytes) = (random.u64(..4000) << random.u32(8..24), step as usize);
            if let Some((start, bytes, shared)) = model.remove(&ticket.0) {
                let unshared = blocks.remove_if(start, |entry| !entry.shared);
                assert_eq!(unshared.is_none(), shared);
                let found = unshared.or_else(|| blocks.remove_if(start, |_| true));
                assert!(found == Some((ticket, bytes)) && blocks.get_mut(start).is_none());
            } else if blocks.get_mut(start).is_none() {
                blocks.add(Placed { ticket, start }, bytes);
                blocks.get_mut(start).unwrap().shared = step % 3 == 0;
                model.insert(ticket.0, (start, bytes, step % 3 == 0));
            }
        }
    }
}
