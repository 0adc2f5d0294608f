//! Which ranges of the ring are free, and which await their stream.

use std::collections::{HashSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use gpu_core::sys::Address;
use gpu_event::Event;
use range_alloc::RangeAllocator;

use crate::Result;

/// Every range starts at a multiple of the first. One of a page or more starts at a multiple of the second.
const ALIGN: Address = 256;
const PAGE: Address = 4096;

/// A stream's small uses share one event, up to this many bytes, so that thousands can be queued.
const SHARED_BYTES: Address = 64 << 10;
/// From this many events, the finished ones are looked for even while there is room.
const FEW_EVENTS: usize = 64;

/// A range in one call's hands.
#[derive(Debug)]
pub(super) struct Slot {
    pub(super) range: Range<Address>,
    /// The store's clock when it was taken.
    taken: u64,
}

/// Ranges that work on one stream may still use.
#[derive(Debug)]
struct Pending {
    stream: u64,
    event: Arc<Event>,
    /// The store's clock when the event came.
    returned: u64,
    ranges: Vec<Range<Address>>,
    bytes: Address,
}

#[derive(Debug, Default)]
pub(super) struct Store {
    /// The free ranges of each segment.
    segments: Vec<RangeAllocator<Address>>,
    /// The oldest first.
    pending: VecDeque<Pending>,
    /// How many were pending after the last look at all of them.
    unfinished: usize,
    /// Counts the returns, which orders them with the takes.
    clock: u64,
    /// The clock when room last ran short.
    ran_short: u64,
    in_hands: usize,
}

impl Store {
    pub(super) fn add_segment(&mut self, range: Range<Address>) {
        self.segments.push(RangeAllocator::new(range));
    }

    /// At least `bytes` that no work uses, if there is such a range.
    pub(super) fn take(&mut self, bytes: usize) -> Result<Option<Slot>> {
        if self.pending.len() >= FEW_EVENTS.max(2 * self.unfinished) {
            self.reap(None)?;
        }
        match self.take_free(bytes) {
            None => {
                self.ran_short = self.clock;
                self.reap(Some(bytes))
            }
            found => Ok(found),
        }
    }

    /// As [`take`](Self::take), of what is known to be free. The earliest segment that has room serves, so
    /// small ranges leave the others whole.
    pub(super) fn take_free(&mut self, bytes: usize) -> Option<Slot> {
        let len = (bytes.max(1) as Address).next_multiple_of(ALIGN);
        let range = self.segments.iter_mut().find_map(|segment| {
            let is_paged = len >= PAGE && segment.initial_range().start.is_multiple_of(PAGE);
            segment.allocate_range_aligned(len, if is_paged { PAGE } else { ALIGN }).ok()
        })?;
        self.in_hands += 1;
        Some(Slot { range, taken: self.clock })
    }

    /// Takes `slot` back. `last` is the stream that may still use it, and an event behind that use.
    pub(super) fn put(&mut self, slot: Slot, last: Option<(u64, Arc<Event>)>) {
        (self.in_hands, self.clock) = (self.in_hands - 1, self.clock + 1);
        let Some((stream, event)) = last else { return self.free(slot.range) };
        let (returned, bytes) = (self.clock, slot.range.end - slot.range.start);
        // The new event is certain to be the later one only if the old one came before the slot was taken. Ranges from
        // before a shortage may be finished and needed, so they are not put behind new work.
        let shareable = self.ran_short + 1..=slot.taken;
        match self.pending.iter_mut().rev().find(|pending| pending.stream == stream) {
            Some(old) if shareable.contains(&old.returned) && old.bytes + bytes <= SHARED_BYTES => {
                (old.event, old.returned, old.bytes) = (event, returned, old.bytes + bytes);
                match old.ranges.last_mut() {
                    // Two segments may touch, and a range is freed into one.
                    Some(last)
                        if last.end == slot.range.start
                            && !starts_one(&self.segments, last.end) =>
                    {
                        last.end = slot.range.end;
                    }
                    _ => old.ranges.push(slot.range),
                }
            }
            _ => self.pending.push_back(Pending {
                stream,
                event,
                returned,
                ranges: vec![slot.range],
                bytes,
            }),
        }
    }

    /// The event behind the oldest use that `stream` has yet to be seen to finish.
    pub(super) fn oldest_of(&self, stream: u64) -> Option<Arc<Event>> {
        let oldest = self.pending.iter().find(|pending| pending.stream == stream);
        oldest.map(|pending| pending.event.clone())
    }

    /// Whether room can come only from the queued work of `stream`.
    pub(super) fn is_held_only_by(&self, stream: u64) -> bool {
        self.in_hands == 0 && self.pending.iter().all(|pending| pending.stream == stream)
    }

    /// The events behind every use that may not have run.
    pub(super) fn events(&self) -> impl Iterator<Item = &Arc<Event>> {
        self.pending.iter().map(|pending| &pending.event)
    }

    /// Frees the ranges whose work has run, and stops early if it can then take the `wanted` bytes.
    fn reap(&mut self, wanted: Option<usize>) -> Result<Option<Slot>> {
        // A stream's later events are seldom complete before its earlier ones.
        let (mut busy, mut index) = (HashSet::new(), 0);
        while let Some(pending) = self.pending.get(index) {
            if busy.contains(&pending.stream) || !pending.event.is_complete()? {
                busy.insert(pending.stream);
                index += 1;
                continue;
            }
            let finished = self.pending.remove(index).into_iter().flat_map(|it| it.ranges);
            finished.for_each(|range| self.free(range));
            if let Some(slot) = wanted.and_then(|bytes| self.take_free(bytes)) {
                return Ok(Some(slot));
            }
        }
        self.unfinished = self.pending.len();
        Ok(None)
    }

    fn free(&mut self, range: Range<Address>) {
        let holds =
            |segment: &&mut RangeAllocator<_>| segment.initial_range().contains(&range.start);
        if let Some(segment) = self.segments.iter_mut().find(holds) {
            segment.free_range(range);
        }
    }
}

fn starts_one(segments: &[RangeAllocator<Address>], address: Address) -> bool {
    segments.iter().any(|segment| segment.initial_range().start == address)
}

#[cfg(test)]
mod tests {
    use gpu_testkit::{Rig, Sim};

    use super::*;

    fn store() -> Store {
        let mut store = Store::default();
        [PAGE..2 * PAGE, 2 * PAGE..3 * PAGE].into_iter().for_each(|range| store.add_segment(range));
        store
    }

    #[test]
    fn small_uses_share_an_event_and_are_freed_into_their_own_segments() -> Result<()> {
        let mut store = store();
        while let Some(slot) = store.take_free(1) {
            store.put(slot, Some((7, Arc::default())));
        }
        assert_eq!(store.events().count(), 1);
        let starts = [store.take(4096)?, store.take(4096)?, store.take(1)?];
        let starts = starts.map(|slot| slot.map(|slot| slot.range.start));
        assert_eq!(starts, [Some(PAGE), Some(2 * PAGE), None]);
        Ok(())
    }

    #[test]
    fn an_earlier_event_that_comes_back_later_does_not_stand_for_both() {
        Rig::on_sim(Sim::builder(), |rig| {
            let ([stream], mut store, mut events) =
                (rig.streams(), store(), [Event::new(), Event::new()]);
            let [first, second] = [4096; 2].map(|bytes| store.take_free(bytes).unwrap());
            events[0].record(&stream)?;
            events[0].synchronize()?;
            let _stall = rig.stall(&stream);
            events[1].record(&stream)?;
            let [earlier, later] = events.map(|event| Some((7, Arc::new(event))));
            let in_use = second.range.clone();
            store.put(second, later);
            store.put(first, earlier);
            while let Some(slot) = store.take(4096)? {
                assert_ne!(slot.range, in_use);
            }
            Ok(())
        });
    }

    #[test]
    fn streams_that_come_and_go_leave_few_events() -> Result<()> {
        let mut store = Store::default();
        store.add_segment(PAGE..1 << 22);
        for stream in 0..1000 {
            let slot = store.take(1)?.unwrap();
            store.put(slot, Some((stream, Arc::default())));
            assert!(store.events().count() <= FEW_EVENTS);
        }
        Ok(())
    }
}
