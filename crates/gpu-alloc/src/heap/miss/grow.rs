//! Getting more memory, with the heap unlocked while the driver works.

use std::time::Instant;

use gpu_core::{Limit, Result};

use super::request::{Miss, Outcome, Refusal};
use crate::heap::backing::{Growth, Pages};
use crate::heap::depot::Traffic;
use crate::heap::state::Locked;
use crate::placement::{Extent, Tier};

/// Before growing by this much, the heap asks whether the device has it. Finding out page by page
/// would be slow, and would leave other processes with nothing meanwhile.
const ASK_FIRST: u64 = 256 << 20;

/// A region's new pages are its size divided by the first, up to the second.
const REGION_PAGE: (u64, u64) = (32, 128 << 20);

/// Grows by what the lane lacks, if that is allowed.
pub(super) fn grow(miss: &mut Miss<'_>, central: &mut Locked<'_>) -> Result<Outcome> {
    let size = miss.lack.1;
    if miss.refused.is_some_and(|refusal| size >= refusal.size) {
        return Ok(Outcome::Next);
    }
    let (most, cause) = miss.obtainable(central, size >= ASK_FIRST)?;
    let before = central.backing.changes();
    let growth = if size > most {
        Growth::Refused(cause)
    } else if central.backing.pages().is_some() {
        add_pages(miss, central)?
    } else {
        add_slab(miss, central)?
    };
    match growth {
        Growth::Grown(extent) => {
            central.peak_held = central.peak_held.max(central.backing.held());
            if miss.bounds.need > miss.bounds.idle_need {
                let need = miss.with_lane(|lane| lane.live as u64) + miss.len;
                central.depot.note_growth_beside_pending(
                    miss.lane(),
                    extent.len,
                    miss.share.contended.then_some(need),
                );
            }
            Ok(miss.take_with([extent]).map_or(Outcome::Again, Outcome::Served))
        }
        // The heap may have been unlocked, so the verdict is left to another round.
        Growth::Refused(cause) => {
            let own = u64::from(
                central.backing.pages().is_some() && central.backing.changes().begun > before.begun,
            );
            miss.refused = Some(Refusal { size, cause, changes_ended: before.ended + own });
            Ok(Outcome::Again)
        }
    }
}

fn add_pages(miss: &mut Miss<'_>, central: &mut Locked<'_>) -> Result<Growth<Extent>> {
    let (held, step) = (central.backing.committed(), ahead(miss, central));
    let headroom = central.backing.headroom(miss.limit);
    let Some(pages) = central.backing.pages() else { return Ok(Growth::Refused(None)) };
    let (mut lack, mut least_page) = (miss.lack, 0);
    if miss.heap.gate.get().is_some() {
        (lack, least_page) = for_region(miss, pages, headroom);
    } else if step > 0 && held + miss.len + step + pages.granule() <= miss.bounds.ceiling {
        let len = miss.len + step;
        let range = miss.with_lane(|lane| pages.extension(&lane.arena, len, miss.tier, true));
        (lack, least_page) = ((range, range.map_or(len, |range| range.len)), step);
    }
    let order = match pages.order_growth(miss.tier, lack.0, lack.1, miss.len)? {
        Growth::Grown(order) => order.with_pages_of_at_least(least_page),
        Growth::Refused(cause) => return Ok(Growth::Refused(cause)),
    };
    let grown = miss.unlocked(central, || order.carry_out())?;
    central.backing.pages().map_or(Ok(Growth::Refused(None)), |pages| pages.report_growth(grown))
}

/// What a region's heap grows by, and the least size for its pages. Each sleep and wake pays for every
/// page, so they are large, and the last is filled by later requests.
fn for_region(miss: &Miss<'_>, pages: &Pages, headroom: u64) -> ((Option<Extent>, u64), u64) {
    let ((range, size), granule) = (miss.lack, pages.granule());
    let in_tier = match miss.tier {
        Tier::Small => pages.held_small,
        Tier::Large => pages.held() - pages.held_small + size,
    };
    let page = (in_tier / REGION_PAGE.0).min(REGION_PAGE.1) / granule * granule;
    let whole = size.next_multiple_of(page.max(granule));
    let longer = range.map(|range| Extent { len: whole, ..range });
    let fits =
        whole <= headroom && longer.is_none_or(|longer| pages.is_unmapped(longer, miss.tier));
    (if fits && miss.refused.is_none() { (longer, whole) } else { miss.lack }, page)
}

/// How much more than it lacks the heap should grow by, so that it maps less often.
fn ahead(miss: &Miss<'_>, central: &Locked<'_>) -> u64 {
    let worth_it = miss.share.traffic == Traffic::ManyThreads
        && !central.slack.is_fixed()
        && miss.refused.is_none();
    let most = if miss.tier == Tier::Small { 2 << 20 } else { 32 << 20 };
    if worth_it { (central.backing.held() / 16).min(most) } else { 0 }
}

fn add_slab(miss: &mut Miss<'_>, central: &mut Locked<'_>) -> Result<Growth<Extent>> {
    let Some(slabs) = central.backing.slabs() else { return Ok(Growth::Refused(None)) };
    let (order, stream, began) = (slabs.order(miss.len, miss.limit), miss.stream, Instant::now());
    Ok(match (miss.unlocked(central, || order(stream))??, central.backing.slabs()) {
        (Growth::Grown(slab), Some(slabs)) => Growth::Grown(slabs.add(slab, began.elapsed())),
        (Growth::Refused(cause), _) => Growth::Refused(cause),
        (_, None) => Growth::Refused(None),
    })
}

impl Miss<'_> {
    /// The most that the heap could grow by, and the limit if that is what bounds it. With
    /// `ask_device`, what other users of the device hold counts too.
    pub(super) fn obtainable(
        &self,
        central: &mut Locked<'_>,
        ask_device: bool,
    ) -> Result<(u64, Option<Limit>)> {
        let under_limit = central.backing.headroom(self.limit);
        // The upstream of slabs may be a cache, of which the device's figures say nothing.
        let mut physical =
            central.backing.pages().map_or(u64::MAX, |pages| pages.unused_capacity());
        if ask_device && physical < u64::MAX {
            physical = physical.min(self.heap.free_on_device()?.unwrap_or(u64::MAX));
        }
        let cause = self.limit.filter(|_| under_limit < self.lack.1);
        Ok((under_limit.min(physical), cause))
    }
}
