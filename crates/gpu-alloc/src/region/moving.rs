//! Moving a region's pages to the host and back.
//!
//! Both ways go by batches of pages, with a few in flight. A sleep releases each batch once it has been
//! copied, and a wake maps the next while the last is being filled. So the link stays busy, and a waking
//! region can have the memory of one that is still falling asleep. A staged copy cannot overlap the mapping,
//! and its threads start and end with each batch. So a staged wake with no sleep to wait for is one batch.
//!
//! At every moment the contents of a page are in one known place: on the host if it is `away`, and
//! otherwise on the device. That is why a failure in either direction loses nothing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use gpu_core::internal::twice;
use gpu_core::{Result, Stream};
use gpu_event::Event;

use super::host_copy::{Growth, HostCopy};
use super::link::{Link, Run};
use super::ranges::Selection;
use super::staging::Direction;
use crate::vm::{Frozen, MappedPage};

/// The least and the most bytes in a batch of pages, and in a piece of the host copy.
const STEP: (u64, u64) = (16 << 20, 256 << 20);
/// More would not keep the link any busier, and calls that wait for the device would wait longer.
const IN_FLIGHT: usize = 3;

/// Where the contents of a region's pages are. Pages are known by their serial numbers.
pub(super) struct Saved {
    link: Link,
    pub(super) host: HostCopy,
    /// The pages that have been copied, each with the runs that were wanted of it.
    runs: BTreeMap<u64, Vec<Run>>,
    /// The pages whose memory on the device, if they have any, holds nothing.
    away: BTreeSet<u64>,
}

impl Saved {
    pub(super) fn new(stream: Stream) -> Self {
        let host = HostCopy::new(stream.device());
        Self { link: Link::new(stream), host, runs: BTreeMap::new(), away: BTreeSet::new() }
    }

    pub(super) fn has_pages_away(&self) -> bool {
        !self.away.is_empty()
    }

    /// Forgets the copies of the pages that are on the device.
    pub(super) fn forget_present(&mut self) {
        self.runs.retain(|serial, _| self.away.contains(serial));
    }

    /// Forgets all contents, so that the pages which are away come back as zeros.
    pub(super) fn forget_all(&mut self) {
        self.runs.clear();
    }

    /// Forgets the pages that are not among `pages` any more.
    pub(super) fn forget_all_but(&mut self, pages: &[MappedPage]) {
        let serials: BTreeSet<_> = pages.iter().map(serial).collect();
        self.runs.retain(|serial, _| serials.contains(serial));
        self.away.retain(|serial| serials.contains(serial));
    }

    /// Gives the host the pieces that hold nothing.
    pub(super) fn free_unused(&mut self) {
        let used = self.runs.values().flatten().map(|run| run.on_host.clone());
        // SAFETY: `save` and `restore` return only once their copies have ended.
        unsafe { self.host.free_all_but(used) };
    }

    /// Copies what `selection` wants of each page that has no copy, and vacates them all. New pieces of the
    /// host copy are `pinned` or not.
    ///
    /// # Safety
    ///
    /// No other work may use the pages until [`restore`](Self::restore) has succeeded.
    pub(super) unsafe fn save(
        &mut self,
        space: &Frozen<'_>,
        pages: &[MappedPage],
        selection: &Selection,
        pinned: bool,
    ) -> Result<()> {
        let (plan, offsets) = self.plan(pages, selection);
        let growth = Growth { end: offsets.end, step: step(offsets.end - offsets.start), pinned };
        let Self { link, host, runs, away } = self;
        let mut release = |(batch, copied): (&[MappedPage], Event)| {
            copied.synchronize()?;
            batch.iter().try_for_each(|page| {
                runs.extend(plan.get(&serial(page)).map(|new| (serial(page), new.clone())));
                away.insert(serial(page));
                // SAFETY: its copy has ended, and the caller vouches for all other work.
                unsafe { space.vacate(page) }
            })
        };
        let result = host.grow_during(growth, |host| {
            let mut in_flight = VecDeque::new();
            for batch in batches(pages, step(bytes(pages))) {
                let planned =
                    batch.iter().filter_map(|page| Some((page, plan.get(&serial(page))?)));
                let end =
                    planned.clone().flat_map(|(_, runs)| runs).map(|run| run.on_host.end).max();
                let (host, mut copied) = (host.reaching(end.unwrap_or(0))?, Event::new());
                // SAFETY: both ends stay until the wait below, and nothing else uses them.
                unsafe { link.copy(planned, host, Direction::ToHost) }?;
                if !plan.is_empty() {
                    copied.record(&link.stream)?;
                }
                in_flight.push_back((batch, copied));
                if in_flight.len() > IN_FLIGHT {
                    in_flight.pop_front().map_or(Ok(()), &mut release)?;
                }
            }
            in_flight.into_iter().try_for_each(&mut release)
        });
        result.and(link.stream.quiesce())
    }

    /// Gives the pages that are away new memory and their contents, or else zeros. Unless there is room for
    /// all, `await_room` is told the bytes of each batch. After a failure the same pages are away.
    pub(super) fn restore(
        &mut self,
        space: &Frozen<'_>,
        pages: Vec<MappedPage>,
        await_room: Option<impl Fn(u64) -> Result<()>>,
    ) -> Result<()> {
        let pages: Vec<_> =
            pages.into_iter().filter(|it| self.away.contains(&serial(it))).collect();
        let mut in_flight = VecDeque::<Event>::new();
        let is_whole = await_room.is_none() && !self.host.has_pinned();
        let step = if is_whole { u64::MAX } else { step(bytes(&pages)) };
        let result = batches(&pages, step).try_for_each(|batch| {
            await_room.iter().try_for_each(|wait| wait(bytes(batch)))?;
            // Mapping can be held up by copies that are queued, so it comes before those of its batch.
            batch.iter().try_for_each(|page| space.restore(page))?;
            if in_flight.len() >= IN_FLIGHT {
                in_flight.pop_front().map_or(Ok(()), |filled| filled.synchronize())?;
            }
            self.refill(batch)?;
            let mut filled = Event::new();
            filled.record(&self.link.stream).map(|()| in_flight.push_back(filled))
        });
        if let Err(error) = result.and(self.link.stream.quiesce()) {
            for page in &pages {
                // SAFETY: the stream has been waited for, and nobody else may use a page that is away.
                if let Err(error) = twice(|| unsafe { space.vacate(page) }) {
                    tracing::warn!(%error, "a sleeping region keeps a page");
                }
            }
            return Err(error);
        }
        self.away.clear();
        Ok(())
    }

    /// The runs for the pages that have none. With them, the offsets that they take on the host.
    fn plan(
        &mut self,
        pages: &[MappedPage],
        selection: &Selection,
    ) -> (BTreeMap<u64, Vec<Run>>, Range<u64>) {
        let first = if self.runs.is_empty() {
            self.host.rewind();
            0
        } else {
            self.host.end()
        };
        let mut end = first;
        let mut place = |in_page: Range<u64>| {
            let start = end;
            end += in_page.end - in_page.start;
            Run { in_page: in_page.start, on_host: start..end }
        };
        let is_known = |page| self.runs.contains_key(&page) || self.away.contains(&page);
        let plan = pages.iter().filter(|page| !is_known(serial(page))).map(|page| {
            let wanted = selection.runs(page.page.len(), page.mappings());
            (serial(page), wanted.into_iter().map(&mut place).collect())
        });
        (plan.collect(), first..end)
    }

    /// Starts the return of the contents of `batch`, which must be mapped and away.
    fn refill(&mut self, batch: &[MappedPage]) -> Result<()> {
        let Self { link, host, runs, .. } = self;
        let (device, stream) = (link.stream.device(), link.stream.raw_internal());
        for page in batch {
            let saved = runs.get(&serial(page)).into_iter().flatten();
            let (start, len) = (page.address(), page.page.len());
            if saved.map(|run| run.on_host.end - run.on_host.start).sum::<u64>() < len {
                // SAFETY: nobody else may use a page that is away, and it stays until the stream is idle.
                unsafe { device.driver()?.fill(device.ordinal(), start, 0, len as usize, stream) }?;
            }
        }
        let saved = batch.iter().filter_map(|page| Some((page, runs.get(&serial(page))?)));
        // SAFETY: as above, and the host copy stays as long.
        unsafe { link.copy(saved, host, Direction::ToDevice) }
    }
}

fn serial(page: &MappedPage) -> u64 {
    page.page.serial()
}

pub(super) fn bytes(pages: &[MappedPage]) -> u64 {
    pages.iter().map(|page| page.page.len()).sum()
}

fn step(total: u64) -> u64 {
    (total / 32).clamp(STEP.0, STEP.1).next_multiple_of(2 << 20)
}

fn batches(mut pages: &[MappedPage], step: u64) -> impl Iterator<Item = &[MappedPage]> {
    std::iter::from_fn(move || {
        let mut size = 0;
        let is_last = |page: &MappedPage| {
            size += page.page.len();
            size >= step
        };
        let len = pages.iter().position(is_last).map_or(pages.len(), |last| last + 1);
        pages.split_off(..len).filter(|batch| !batch.is_empty())
    })
}
