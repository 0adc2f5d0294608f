//! Serving a graph pool or a paged range, which map their memory again and so want pages of their own.
//!
//! Free memory shares pages with its neighbours, and is on pages of any size. So the block is new
//! growth, and free pages are released to make way for it.

use std::sync::Arc;

use gpu_core::Result;

use super::request::Miss;
use crate::heap::backing::Growth;
use crate::heap::lane::Placed;
use crate::heap::state::{HeapState, Locked};
use crate::vm::Space;

/// The pages are those of a block this many times smaller, since the pool divides them among buffers.
const FINER: u64 = 32;

impl HeapState {
    /// The table of its mappings, if it is a heap of pages.
    pub(crate) fn space(&self) -> Result<Option<Arc<Space>>> {
        Ok(self.lock()?.backing.pages().map(|pages| pages.space.clone()))
    }
}

/// Serves the request with new pages, unless there is no room for them.
pub(super) fn serve(
    miss: &mut Miss<'_>,
    central: &mut Locked<'_>,
    one_page: bool,
) -> Result<Option<Placed>> {
    if !central.backing.pages().is_some_and(|pages| miss.len.is_multiple_of(pages.granule())) {
        return Ok(None);
    }
    let need = (miss.heap.usage_of(central).live as u64).saturating_add(miss.len);
    let past_slack =
        (central.backing.committed() + miss.len).saturating_sub(central.slack.ceiling(need));
    let past_room = miss.len.saturating_sub(miss.obtainable(central, true)?.0);
    if need.saturating_sub(miss.len) + past_room > central.backing.committed() {
        return Ok(None);
    } else if past_slack.max(past_room) > 0 {
        miss.heap.release_without_waiting(central, past_slack.max(past_room))?;
    }
    let placed = grow(miss, central, one_page)?;
    if placed.is_some() {
        central.peak_held = central.peak_held.max(central.backing.held());
        central.slack.note_need(need, need);
    }
    Ok(placed)
}

fn grow(miss: &mut Miss<'_>, central: &mut Locked<'_>, one_page: bool) -> Result<Option<Placed>> {
    let (len, tier) = (miss.len, miss.tier);
    let fits = len <= miss.obtainable(central, true)?.0;
    let Some(pages) = central.backing.pages().filter(|_| fits) else { return Ok(None) };
    let Growth::Grown(order) = pages.order_growth(tier, None, len, len / FINER)? else {
        return Ok(None);
    };
    let order = order.with_pages_of_at_least(if one_page { len } else { 0 });
    let grown = miss.unlocked(central, || order.carry_out())?;
    let report = central.backing.pages().map(|pages| pages.report_growth(grown));
    let Some(Growth::Grown(new)) = report.transpose()? else { return Ok(None) };
    Ok(miss.with_lane(|lane| {
        lane.insert([new]);
        let mut free = lane.arena.free_nodes(len, tier);
        let (_, node) = free.find(|(extent, _)| extent.range().contains(&new.start))?;
        drop(free);
        Some(Placed::of_node(lane.arena.take_part(node, new), new.start))
    }))
}
