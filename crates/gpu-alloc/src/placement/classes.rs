//! The two-level index of free lists by size (TLSF): 32 classes for each doubling.

use super::{NodeId, UNIT};

const SUB_BITS: u32 = 5;
const SUBS: usize = 1 << SUB_BITS;
/// Enough for sizes up to 2^44 bytes. Anything larger shares the last class.
const LEVELS: usize = 32;
const COUNT: usize = LEVELS * SUBS;

pub(super) type Class = u16;

/// The class of a size. Every size in a higher class is larger.
#[inline]
pub(super) fn class_of(len: u64) -> Class {
    let units = len / UNIT;
    let shift = (units | SUBS as u64).ilog2() - SUB_BITS;
    (u64::from(shift << SUB_BITS) + (units >> shift)).min(COUNT as u64 - 1) as Class
}

/// The first node of each class's list, and which lists have any.
pub(super) struct Classes {
    levels: u32,
    subs: [u32; LEVELS],
    heads: [NodeId; COUNT],
}

impl Classes {
    pub(super) fn new() -> Self {
        Self { levels: 0, subs: [0; LEVELS], heads: [0; COUNT] }
    }

    #[inline]
    pub(super) fn head(&self, class: Class) -> NodeId {
        self.heads[class as usize % COUNT]
    }

    /// Makes `node` the first of its list, and returns the one that was.
    #[inline]
    pub(super) fn push(&mut self, class: Class, node: NodeId) -> NodeId {
        let class = class as usize % COUNT;
        self.subs[class / SUBS] |= 1 << (class % SUBS);
        self.levels |= 1 << (class / SUBS);
        std::mem::replace(&mut self.heads[class], node)
    }

    /// Drops the first node of a list in favour of `next`, which may be none.
    #[inline]
    pub(super) fn pop(&mut self, class: Class, next: NodeId) {
        let class = class as usize % COUNT;
        self.heads[class] = next;
        // Without branches: whether a list runs empty is close to a coin toss.
        let subs = &mut self.subs[class / SUBS];
        *subs &= !(u32::from(next == 0) << (class % SUBS));
        self.levels &= !(u32::from(*subs == 0) << (class / SUBS));
    }

    /// The lowest class at or above `class` that has a node.
    #[inline]
    pub(super) fn first_from(&self, class: Class) -> Option<Class> {
        let (mut level, sub) = (class as usize / SUBS, class as usize % SUBS);
        let mut subs = self.subs.get(level)? & (u32::MAX << sub);
        if subs == 0 {
            level = (self.levels & (u32::MAX << level << 1)).trailing_zeros() as usize;
            subs = *self.subs.get(level)?;
        }
        Some((level * SUBS) as Class + subs.trailing_zeros() as Class)
    }
}
