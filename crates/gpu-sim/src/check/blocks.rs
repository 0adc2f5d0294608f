//! The blocks that a caching allocator has announced, by physical position.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use gpu_sys::Address;

use super::Actor;
use crate::memory::Extent;
use crate::range_map::{RangeMap, Span};
use crate::{Access, Report, ReportKind};

struct Block {
    extent: Extent,
    allocated: Actor,
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Access { address, bytes, .. } = self.extent.access;
        write!(f, "the block of {bytes} bytes at {address:#x}")
    }
}

impl Block {
    fn report(&self, kind: ReportKind, summary: String) -> Report {
        Report::new(kind, summary).with(&self.allocated, &self.allocated.site)
    }
}

#[derive(Clone)]
struct Owner {
    block: Arc<Block>,
    freed: Option<Arc<Actor>>,
}

pub(crate) struct Blocks {
    owners: RangeMap<Owner>,
    live: BTreeMap<Address, Arc<Block>>,
    unannotated_reuse: bool,
}

impl Blocks {
    pub(super) fn new(unannotated_reuse: bool) -> Self {
        Self { owners: RangeMap::default(), live: BTreeMap::new(), unannotated_reuse }
    }

    /// Adds a block, and reports a live one that it overlaps.
    pub(super) fn allocate(&mut self, extent: &Extent, actor: &Actor) -> Option<Report> {
        let block = Arc::new(Block { extent: extent.clone(), allocated: actor.clone() });
        let mut report = None;
        // Span by span, so that a block with one page mapped twice is caught overlapping itself.
        for span in extent.spans() {
            let live = self.owners.within(span.clone()).find(|(_, owner)| owner.freed.is_none());
            if let (None, Some((_, Owner { block: old, .. }))) = (&report, live) {
                let summary = format!("{block} shares memory with {old}, which is live");
                report = Some(old.report(ReportKind::Overlap, summary).with(actor, &actor.site));
            }
            self.owners.set(span, Owner { block: Arc::clone(&block), freed: None });
        }
        self.live.insert(extent.access.address, block);
        report
    }

    /// Ends a block, and gives the memory that it had.
    pub(super) fn free(&mut self, range: Access, actor: &Actor) -> Result<Extent, Report> {
        let Access { address, bytes, .. } = range;
        let known = self.live.get(&address).filter(|block| block.extent.access.bytes == bytes);
        let Some(block) = known.cloned() else {
            let summary = format!("there is no live block of {bytes} bytes at {address:#x}");
            return Err(Report::new(ReportKind::InvalidHandle, summary).with(actor, &actor.site));
        };
        self.live.remove(&address);
        let freed = Owner { block: Arc::clone(&block), freed: Some(Arc::new(actor.clone())) };
        let owners = block.extent.spans().flat_map(|span| self.owners.within(span));
        let own: Vec<_> =
            owners.filter(|(_, o)| Arc::ptr_eq(&o.block, &block)).map(|(span, _)| span).collect();
        for span in own {
            if self.unannotated_reuse {
                self.owners.remove(span);
            } else {
                self.owners.set(span, freed.clone());
            }
        }
        Ok(block.extent.clone())
    }

    /// Reports an access that is neither inside one live block nor clear of all blocks.
    pub(super) fn violation(&self, extent: &Extent) -> Option<Report> {
        let access = extent.access;
        let mut owners = extent.spans().flat_map(|span| self.owners.within(span));
        let (_, Owner { block, freed }) = owners.next()?;
        let bounds = block.extent.access;
        Some(if let Some(freed) = freed {
            let summary = format!("{block} has been freed");
            block.report(ReportKind::UseAfterFree, summary).with(freed, &freed.site)
        } else if access.end() <= bounds.address || bounds.end() <= access.address {
            let summary = format!("through another mapping, this memory now belongs to {block}");
            block.report(ReportKind::UseAfterFree, summary)
        } else if access.address < bounds.address || bounds.end() < access.end() {
            block.report(ReportKind::OutOfBounds, format!("the access does not fit in {block}"))
        } else {
            return None;
        })
    }

    /// Takes the blocks off a mapping's page. Those that start there stay live, on no memory.
    pub(super) fn lift(&mut self, mapping: &Extent) {
        mapping.spans().for_each(|span| self.owners.remove(span));
        for (_, block) in self.live.range_mut(mapping.access.address..mapping.access.end()) {
            let (extent, allocated) =
                (Extent::nowhere(block.extent.access), block.allocated.clone());
            *block = Arc::new(Block { extent, allocated });
        }
    }

    /// Puts the live blocks that start in `range` on the memory that `place` finds for them.
    pub(super) fn settle(&mut self, range: Span, place: impl Fn(Access) -> Option<Extent>) {
        let blocks: Vec<_> = self.live.range(range).map(|(_, block)| block.clone()).collect();
        for block in blocks {
            if let Some(extent) = place(block.extent.access) {
                self.allocate(&extent, &block.allocated);
            }
        }
    }

    pub(super) fn forget(&mut self, span: Span) {
        self.owners.remove(span);
    }

    /// A report for each live block on a device that `counts`.
    pub(crate) fn leaks(&self, counts: impl Fn(u32) -> bool) -> impl Iterator<Item = Report> {
        self.live
            .values()
            .filter(move |block| block.allocated.stream.is_none_or(|id| counts(id.device)))
            .map(|block| block.report(ReportKind::Leak, format!("{block} was never freed")))
    }
}
