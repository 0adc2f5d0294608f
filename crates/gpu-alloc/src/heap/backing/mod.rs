//! Where a heap's memory comes from: pages under reserved addresses, or slabs of another allocator.
//!
//! It gives and takes extents, and knows nothing of streams or of who holds what.
//!
//! The driver's calls for memory are slow, so each change has three parts. Under the central lock it
//! is decided on and written down as an *order*. The order is carried out with the heap unlocked, and
//! its result is then reported under the lock again.

mod changes;
mod growth;
mod main_range;
mod pages;
mod regrowth;
mod release;
mod slabs;
mod upstream_lock;
mod window;
mod windows;

use gpu_core::Limit;

use self::changes::Changes;
pub(super) use self::growth::Growth;
pub(crate) use self::growth::is_refusal;
pub(super) use self::pages::Pages;
pub(super) use self::slabs::Slabs;
pub(super) use self::upstream_lock::UpstreamLock;
pub(super) use self::window::Stitched;
use super::statistics::HeapStatistics;

#[allow(clippy::large_enum_variant, reason = "there is one for each heap")]
pub(super) enum Backing {
    Pages(Pages),
    Slabs(Slabs),
}

impl Backing {
    pub(super) fn held(&self) -> u64 {
        match self {
            Self::Pages(pages) => pages.held(),
            Self::Slabs(slabs) => slabs.held(),
        }
    }

    /// What it will hold once the growth that is under way has ended.
    pub(super) fn committed(&self) -> u64 {
        match self {
            Self::Pages(pages) => pages.committed(),
            Self::Slabs(slabs) => slabs.held(),
        }
    }

    pub(super) fn changes(&self) -> Changes {
        match self {
            Self::Pages(pages) => pages.changes,
            Self::Slabs(slabs) => slabs.changes,
        }
    }

    /// The bytes that may still be taken under `limit`.
    pub(super) fn headroom(&self, limit: Option<Limit>) -> u64 {
        match self {
            Self::Pages(pages) => pages.headroom(limit),
            Self::Slabs(slabs) => slabs.headroom(limit),
        }
    }

    pub(super) fn pages(&mut self) -> Option<&mut Pages> {
        if let Self::Pages(pages) = self { Some(pages) } else { None }
    }

    pub(super) fn slabs(&mut self) -> Option<&mut Slabs> {
        if let Self::Slabs(slabs) = self { Some(slabs) } else { None }
    }

    pub(super) fn statistics(&self) -> HeapStatistics {
        match self {
            Self::Pages(pages) => pages.statistics(),
            Self::Slabs(slabs) => slabs.statistics(),
        }
    }
}
