//! Serving a request that its own lane could not.
//!
//! The rule is *time first, while there is room*. A wait between streams costs their overlap, so the
//! order of preference is:
//!
//! 1. Memory whose work has run, or that the stream is already ordered behind, stitched if it is
//!    scattered.
//! 2. Growth, while the limit and the device have room.
//! 3. A wait for the fewest streams that cover the request.
//!
//! Growth is bounded because a lane keeps of others' memory only what it needs, and stitches
//! its own before it holds more than its peak. So the heap levels off no higher than a separate arena for each stream would.

mod exchange;
mod gather;
mod grow;
mod request;
mod reuse;
mod stitch;
mod wait;
mod whole_pages;

use std::sync::atomic::Ordering::Relaxed;

use gpu_core::internal::Reclaim;
use gpu_core::{Limit, Result, Stream};

use self::request::{Effort, Miss, Outcome};
use super::backing::UpstreamLock;
use super::depot::Traffic;
use super::lane::Placed;
use super::state::{HeapState, Locked};
use super::trim::Wait;
use crate::Request;
use crate::allocator::{is_device_full, out_of_memory};

type Step = fn(&mut Miss<'_>, &mut Locked<'_>) -> Result<Outcome>;

/// The steps of a miss, from the cheapest to the dearest.
const STEPS: [Step; 13] = [
    exchange::replace_small_slabs,
    reuse::take_own,
    stitch::tidy_windows,
    stitch::keep_to_own_share,
    reuse::take_finished,
    reuse::sweep_others,
    gather::gather,
    stitch::reuse_window,
    stitch::open_window,
    exchange::release_large_pages,
    wait::wait_by_choice,
    grow::grow,
    wait::last_resort,
];

impl HeapState {
    /// Finds memory for `request` in the bound lane of `stream`, under `limit` as well as its own. The
    /// caller must count the block, and the heap is still locked for that.
    pub(super) fn miss(
        &self,
        central: &mut Locked<'_>,
        request: &Request,
        stream: &Stream,
        limit: Option<Limit>,
    ) -> Result<Placed> {
        let mut reclaim = Reclaim::new(&self.device).of(request.padded()).by(self);
        loop {
            match self.miss_once(central, request, stream, limit) {
                Err(error) if is_device_full(self.kind, &error) => {
                    if !central.unlocked(|| reclaim.trim())? {
                        return Err(error);
                    }
                }
                result => return result,
            }
        }
    }

    /// As [`miss`](Self::miss), without the memory that the device's other caches keep.
    fn miss_once(
        &self,
        central: &mut Locked<'_>,
        request: &Request,
        stream: &Stream,
        limit: Option<Limit>,
    ) -> Result<Placed> {
        let upstream = match &self.upstream_lock {
            Some(lock) => Some(central.unlocked(|| UpstreamLock::lock(lock))??),
            None => None,
        };
        let len = self.settings.sizing.len(request);
        let whole_limit = request.within(self.settings.limit).within(limit).limit();
        let mut limit = whole_limit;
        if let Some(limit) = &mut limit {
            limit.bytes = limit.bytes.saturating_sub(self.held_beside.load(Relaxed));
        }
        let mut miss = Miss::new(self, central, stream, len, limit);
        if request.whole_pages
            && let Some(placed) = whole_pages::serve(&mut miss, central, request.one_page)?
        {
            return Ok(placed);
        }
        let mut outcome = miss.serve(central)?;
        // Free slabs cannot be joined, but they can be exchanged for a larger one.
        if outcome.is_err() && upstream.is_some() {
            central.unlocked(|| self.trim(u64::MAX, Wait::UnlessBlocked))??;
            outcome = Miss::new(self, central, stream, len, limit).serve(central)?;
        }
        outcome.or_else(|cause| {
            let (usage, limit) = (self.usage_of(central), cause.and(whole_limit));
            Err(central
                .unlocked(|| out_of_memory(&self.device, self.kind, request, usage, limit))?)
        })
    }
}

impl<'a> Miss<'a> {
    fn new(
        heap: &'a HeapState,
        central: &mut Locked<'_>,
        stream: &'a Stream,
        len: u64,
        limit: Option<Limit>,
    ) -> Self {
        let contended = central.slack.has_grown_for_overlap();
        let share = central.depot.note_miss(&heap.lanes, stream.index(), len, contended);
        let allocations = central.depot.allocations();
        central.slack.note_allocations(allocations);
        let among_threads = share.traffic == Traffic::ManyThreads && share.is_established;
        central.slack.note_traffic(share.traffic != Traffic::Light, among_threads);
        let keeps_apart = central.slack.is_mapping_held_up()
            && heap.lanes.with(stream.index(), |lane| lane.raw.adopted);
        Self {
            heap,
            stream,
            len,
            tier: heap.settings.sizing.tier(len),
            limit,
            share,
            keeps_apart,
            effort: Effort::Ordinary,
            just_marked: Vec::new(),
            others_kept: false,
            gathered: Default::default(),
            bounds: Default::default(),
            lack: (None, len),
            refused: None,
            tried: Default::default(),
        }
    }

    /// Goes through the steps until the request is served, or refused with the limit if that was why.
    fn serve(&mut self, central: &mut Locked<'_>) -> Result<Result<Placed, Option<Limit>>> {
        let mut next = 0;
        let verdict = loop {
            match STEPS[next](self, central)? {
                Outcome::Served(placed) => break Ok(placed),
                Outcome::Refused(limit) => break Err(limit),
                Outcome::Next => next = (next + 1) % STEPS.len(),
                Outcome::Again => next = 0,
            }
        };
        if verdict.is_ok() {
            self.give_back_surplus(central);
            central.slack.note_need(self.bounds.need, self.bounds.idle_need);
            central.depot.note_served(&self.heap.lanes, self.lane(), self.share);
        } else {
            self.give_back(central);
        }
        Ok(verdict)
    }
}
