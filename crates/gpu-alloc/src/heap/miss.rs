//! Serving a request that its own lane could not: from the cheapest way to the dearest.

use std::time::{Duration, Instant};

use gpu_core::{Error, Limit, Result, Stream};

use super::backing::{Backing, Full};
use super::batch::{Batch, Behind};
use super::depot::Depot;
use super::lane::{Lane, Placed};
use super::shared::Shared;
use super::slabs::Turn;
use super::sweep::Sweep;
use super::trim::Wait;
use crate::allocator::{check_stream, out_of_memory};
use crate::placement::Extent;
use crate::{Block, Request};

/// The least that a lane takes from the depot at a time, so that small requests seldom miss.
const REFILL: u64 = 2 << 20;
/// A sweep leaves smaller gaps between a lane's live blocks where they are: there may be very many.
const WORTH_MOVING: u64 = 256 << 10;
/// The slack of a small heap, where stitching would cost more than the memory is worth.
const MIN_SLACK: u64 = 24 << 20;
/// A window that needs new pages as well is made only if it saves this much growth.
const WORTH_STITCHING: u64 = 8 << 20;
/// How long to watch a device-wide event before growing, which takes longer than this anyway.
const GRACE: Duration = Duration::from_micros(30);

impl Shared {
    #[inline(never)]
    pub(super) fn miss_on(&self, request: &Request, stream: &Stream) -> Result<Placed> {
        check_stream(&self.device, self.kind, stream)?;
        self.miss(request, |depot| depot.bind(&self.lanes, stream).stream.upgrade(), |_, _| ())
    }

    /// `bind` gives the stream, with its lane bound. `note` sees the lane as the block is counted.
    pub(super) fn miss(
        &self,
        request: &Request,
        bind: impl Fn(&mut Depot) -> Stream,
        note: impl Fn(&mut Lane, Placed),
    ) -> Result<Placed> {
        let limit = request.within(self.limit).limit();
        let turn = self.slab_turn.as_ref().map(Turn::take).transpose()?;
        let attempt = || -> Result<_> {
            let mut depot = self.lock_depot()?;
            depot.misses += 1;
            let stream = &bind(&mut depot);
            let len = request.padded() as u64;
            let peak_need = depot.peak_need;
            let mut desperate = false;
            let outcome = loop {
                let mut miss = Miss { heap: self, depot: &mut depot, stream, len, limit };
                let (outcome, hopeless) = (miss.serve(desperate), miss.is_hopeless());
                let (Ok(Err(_)), Backing::Slabs(slabs)) = (&outcome, &depot.backing) else {
                    break outcome;
                };
                let (order, start) = (slabs.order(len, limit), Instant::now());
                drop(depot);
                let slab = order(stream);
                depot = self.lock_depot()?;
                match slab {
                    Ok(Ok(slab)) => {
                        let mut miss = Miss { heap: self, depot: &mut depot, stream, len, limit };
                        if let Some(placed) = miss.take_slab(slab, start.elapsed()) {
                            break Ok(Ok(placed));
                        }
                    }
                    Ok(Err(full)) if desperate || hopeless => break Ok(Err(full)),
                    Ok(Err(_)) => desperate = true,
                    Err(error) => break Err(error),
                }
            };
            match outcome {
                Ok(Ok(placed)) => self.lanes.with(stream.index(), |lane| {
                    lane.count_in(request.bytes());
                    note(lane, placed);
                }),
                // A request that failed was never needed, and must not widen the slack for good.
                _ => depot.peak_need = peak_need,
            }
            outcome
        };
        let mut placed = attempt()?;
        // Free slabs cannot be joined, but they can be exchanged for a larger one.
        if placed.is_err() && turn.is_some() {
            self.trim(u64::MAX, Wait::UnlessBlocked)?;
            placed = attempt()?;
        }
        placed.or_else(|Full(limit)| {
            Err(out_of_memory(&self.device, self.kind, request, self.usage()?, limit))
        })
    }
}

struct Miss<'a> {
    heap: &'a Shared,
    depot: &'a mut Depot,
    stream: &'a Stream,
    len: u64,
    limit: Option<Limit>,
}

impl Miss<'_> {
    /// It is `desperate` once the heap cannot grow: from then no lane keeps anything and any fence
    /// will do. Where a slab is needed, it gives `Full` and leaves the getting to the caller.
    fn serve(&mut self, mut desperate: bool) -> Result<Result<Placed, Full>> {
        let slabs = matches!(self.depot.backing, Backing::Slabs(_));
        let lane = self.stream.index();
        let whole = self.depot.takes_turns(&self.heap.lanes, lane);
        // Threads that share the stream may take what was got for this request; then it goes round.
        loop {
            if !whole && let Some(placed) = self.take_near()? {
                return Ok(Ok(placed));
            }
            let len = if whole { WORTH_MOVING } else { self.len.clamp(WORTH_MOVING, REFILL) };
            let kept = self
                .sweep(if desperate { Sweep::All } else { Sweep::For { lane, len } }, desperate)?;
            let near = if whole { self.gather(|_| false, desperate)? } else { self.take_spare() };
            if let Some(placed) = near {
                return Ok(Ok(placed));
            }
            let room = if desperate { 0 } else { self.room(kept) };
            if let Some(placed) = self.take_far(room < self.len, whole, desperate)? {
                return Ok(Ok(placed));
            }
            let outcome = self.expand(room, kept > 0, desperate);
            self.depot.peak_held = self.depot.peak_held.max(self.depot.backing.held());
            match outcome? {
                Ok(Some(placed)) => return Ok(Ok(placed)),
                Ok(None) => {}
                Err(full) if desperate || slabs || self.is_hopeless() => return Ok(Err(full)),
                Err(_) => desperate = true,
            }
        }
    }

    /// From what this stream may use with no new event.
    fn take_near(&mut self) -> Result<Option<Placed>> {
        if let Some(placed) = self.take_back() {
            return Ok(Some(placed));
        }
        self.depot.collect()?;
        Ok(self.take_spare())
    }

    fn sweep(&mut self, sweep: Sweep, desperate: bool) -> Result<u64> {
        if self.depot.bindings.len() == 1 && self.depot.pending.is_empty() {
            return Ok(0);
        }
        let kept = self.depot.sweep(&self.heap.lanes, sweep);
        self.depot.mark(&self.heap.lanes, desperate)?;
        self.depot.collect()?;
        Ok(kept)
    }

    /// From scattered pieces, and behind fences if memory is `tight`. With `whole`, it takes all
    /// that it may rather than what it needs.
    fn take_far(&mut self, tight: bool, whole: bool, desperate: bool) -> Result<Option<Placed>> {
        if self.depot.spare.free_bytes() > 0 || !self.depot.pending.is_empty() {
            if tight {
                self.watch_device()?;
            }
            // A stream that may be blocked is not waited for while the heap can still grow.
            let may_follow = |behind| desperate || tight && behind == Behind::Stream;
            let mut placed = None;
            if !whole {
                placed = self
                    .take_spare()
                    .map_or_else(|| self.take_pending(may_follow), |placed| Ok(Some(placed)))?;
            }
            if placed.is_none() {
                placed = self.gather(may_follow, desperate)?;
            }
            if placed.is_some() {
                return Ok(placed);
            }
        }
        let Backing::Pages(pages) = &mut self.depot.backing else { return Ok(None) };
        Ok(self.heap.lanes.with(self.stream.index(), |lane| pages.windows.reuse(lane, self.len)))
    }

    /// Grows, or stitches what is free if growing would take more than `room`. `None` means that
    /// there is more memory now, and the request should be tried again.
    fn expand(
        &mut self,
        room: u64,
        apart: bool,
        desperate: bool,
    ) -> Result<Result<Option<Placed>, Full>> {
        let (lanes, lane, len) = (&self.heap.lanes, self.stream.index(), self.len);
        let crowded = self.depot.backing.windows().filter(|windows| windows.is_crowded());
        if let Some(stalest) = crowded.map(|windows| windows.stalest())
            && let Some(barrier) = self.depot.barrier(lanes)?
            && let Some(windows) = self.depot.backing.windows()
        {
            windows.retire(&stalest, barrier);
        }
        let growth = match &mut self.depot.backing {
            Backing::Slabs(_) => Err(Full(None)),
            Backing::Pages(pages) => {
                let mut range = lanes.with(lane, |lane| pages.growth(&lane.arena, len, apart));
                let mut size = range.map_or(len, |range| range.len);
                if size > room && (pages.tidy_windows()? || desperate) {
                    match pages.stitch(lanes, lane, len)? {
                        Ok(placed) => return Ok(Ok(Some(placed))),
                        Err(missing)
                            if missing < size
                                && (desperate || missing + WORTH_STITCHING <= size) =>
                        {
                            (range, size) = (pages.any_growth(missing), missing);
                        }
                        Err(_) => {}
                    }
                }
                pages.grow(range, size, len, self.limit)?
            }
        };
        Ok(growth.map(|extent| self.take_with([extent])))
    }

    /// How much the heap may grow before it is past its slack. Busy lanes `kept` what they need.
    fn room(&mut self, kept: u64) -> u64 {
        let depot = &mut *self.depot;
        let in_lanes = depot
            .bindings
            .iter()
            .map(|binding| self.heap.lanes.with(binding.lane(), |lane| lane.arena.free_bytes()));
        let unused = (in_lanes.sum::<u64>() + depot.spare.free_bytes() + depot.pending_bytes())
            .saturating_sub(kept);
        let held = depot.backing.held();
        depot.peak_need = depot.peak_need.max(held.saturating_sub(unused) + self.len);
        let slack =
            (depot.peak_need / 100).saturating_mul(depot.slack_percent.into()).max(MIN_SLACK);
        depot.peak_need.saturating_add(slack).saturating_sub(held)
    }

    /// Whether no amount of freeing could make the request fit, so that fences would be in vain.
    fn is_hopeless(&self) -> bool {
        let ceiling = self.limit.map_or(u64::MAX, |limit| limit.bytes as u64);
        let paged = matches!(self.depot.backing, Backing::Pages(_));
        self.len > ceiling.saturating_add(REFILL)
            || paged && self.len > self.heap.device.properties().total_memory as u64
    }

    /// Adds `extents` to the lane and tries the request there.
    fn take_with(&self, extents: impl IntoIterator<Item = Extent>) -> Option<Placed> {
        self.heap.lanes.with(self.stream.index(), |lane| {
            lane.insert(extents);
            lane.take_any(self.len)
        })
    }

    fn take_slab(&mut self, slab: Block, time: Duration) -> Option<Placed> {
        let Backing::Slabs(slabs) = &mut self.depot.backing else { return None };
        let extent = slabs.add(slab, time);
        self.depot.peak_held = self.depot.peak_held.max(self.depot.backing.held());
        self.take_with([extent])
    }

    /// Takes back what was swept from this lane and nobody has claimed.
    fn take_back(&mut self) -> Option<Placed> {
        let lane = Some(self.stream.index());
        let own: Vec<_> = self.depot.pending.extract_if(.., |batch| batch.origin == lane).collect();
        self.take_with(own.into_iter().flat_map(|batch| batch.extents))
    }

    /// Takes what is needed and no more, so that streams which interleave settle on their own shares.
    fn take_spare(&mut self) -> Option<Placed> {
        let spare = &mut self.depot.spare;
        let node = spare.find(self.len)?;
        let extent = spare.detach_front(node, spare.extent(node).len.min(self.len.max(REFILL)));
        self.take_with([extent])
    }

    /// Takes the best fit from a batch that `may_follow` allows, behind a fence.
    fn take_pending(&mut self, may_follow: impl Fn(Behind) -> bool) -> Result<Option<Placed>> {
        let allowed =
            self.depot.pending.iter().enumerate().filter(|(_, batch)| {
                batch.mark.as_ref().is_some_and(|mark| may_follow(mark.behind))
            });
        let extents = allowed.flat_map(|(batch, from)| {
            from.extents.iter().enumerate().map(move |(at, extent)| (extent.len, batch, at))
        });
        let Some((_, position, at)) = extents.filter(|&(len, ..)| len >= self.len).min() else {
            return Ok(None);
        };
        let batch = &mut self.depot.pending[position];
        batch.mark.iter().try_for_each(|mark| mark.event.make_wait(self.stream))?;
        let whole = batch.extents.swap_remove(at);
        let cut = whole.end().min(whole.start + self.len.max(REFILL));
        batch.extents.extend((cut < whole.end()).then(|| whole.between(cut, whole.end())));
        Ok(self.take_with([whole.between(whole.start, cut)]))
    }

    /// Brings into the lane all that is spare or that `may_follow` allows, where it can merge.
    fn gather(
        &mut self,
        may_follow: impl Fn(Behind) -> bool,
        desperate: bool,
    ) -> Result<Option<Placed>> {
        let lane = Some(self.stream.index());
        let wanted = |batch: &Batch| {
            batch.origin == lane || batch.mark.as_ref().is_some_and(|mark| may_follow(mark.behind))
        };
        let others =
            self.depot.pending.iter().filter(|batch| batch.origin != lane && wanted(batch));
        others
            .flat_map(|batch| &batch.mark)
            .try_for_each(|mark| mark.event.make_wait(self.stream))?;
        let mut extents = self.depot.spare.drain(if desperate { 0 } else { WORTH_MOVING });
        extents.extend(
            self.depot
                .pending
                .extract_if(.., |batch| wanted(batch))
                .flat_map(|batch| batch.extents),
        );
        Ok(self.take_with(extents))
    }

    /// Gives the newest device-wide event a moment, since it is never fenced behind by choice.
    fn watch_device(&mut self) -> Result<()> {
        let mut marks = self.depot.pending.iter().flat_map(|batch| &batch.mark);
        match marks
            .rfind(|mark| mark.behind == Behind::Device)
            .map(|mark| mark.event.synchronize_timeout(GRACE))
        {
            None | Some(Err(Error::Timeout { .. })) => Ok(()),
            Some(result) => result.and_then(|()| self.depot.collect()),
        }
    }
}
