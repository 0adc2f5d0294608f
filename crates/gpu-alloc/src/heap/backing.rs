//! Where a heap's memory comes from.

use gpu_core::Limit;

use super::HeapStatistics;
use super::pages::Pages;
use super::slabs::Slabs;
use super::windows::Windows;

#[allow(clippy::large_enum_variant, reason = "there is one for each heap")]
pub(super) enum Backing {
    Pages(Pages),
    Slabs(Slabs),
}

/// The heap cannot grow: because of this limit, or else because the driver has no more.
#[derive(Clone, Copy)]
pub(super) struct Full(pub(super) Option<Limit>);

/// The bytes that a heap holding `held` may still take under `limit`, which is rounded up to `step`.
pub(super) fn headroom(held: u64, limit: Option<Limit>, step: u64) -> u64 {
    let ceiling = limit.and_then(|limit| (limit.bytes as u64).checked_next_multiple_of(step));
    ceiling.unwrap_or(u64::MAX).saturating_sub(held)
}

impl Backing {
    pub(super) fn held(&self) -> u64 {
        match self {
            Self::Pages(pages) => pages.held(),
            Self::Slabs(slabs) => slabs.held(),
        }
    }

    pub(super) fn windows(&mut self) -> Option<&mut Windows> {
        match self {
            Self::Pages(pages) => Some(&mut pages.windows),
            Self::Slabs(_) => None,
        }
    }

    pub(super) fn statistics(&self) -> HeapStatistics {
        match self {
            Self::Pages(pages) => pages.statistics(),
            Self::Slabs(slabs) => slabs.statistics(),
        }
    }
}
