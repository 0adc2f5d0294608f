//! The two-level index of free lists by size (TLSF): 32 classes for each doubling.

use std::num::NonZero;

use super::NodeId;

const SUB_BITS: u32 = 5;
/// Enough for any size.
const COUNT: usize = 64 << SUB_BITS;
const WORD: usize = u64::BITS as usize;

pub(super) type Class = u16;

/// The class of a size. Every size in a higher class is larger.
///
/// It is the exponent and the first digits of the size as a float, which one instruction gives.
#[inline(always)]
pub(super) fn class_of(len: u64) -> Class {
    let digits = |len: f64| len.to_bits() >> (f64::MANTISSA_DIGITS - 1 - SUB_BITS);
    (digits((len >> 1 | 1) as i64 as f64) - digits(1.0)) as Class % COUNT as Class
}

/// The first node of each class's list, and which lists have any.
pub(super) struct Classes {
    /// A bit for each of `words` that is not 0.
    filled: u32,
    words: [u64; COUNT / WORD],
    heads: [NodeId; COUNT],
}

impl Classes {
    pub(super) fn new() -> Self {
        Self { filled: 0, words: [0; COUNT / WORD], heads: [0; COUNT] }
    }

    #[inline]
    pub(super) fn head(&self, class: Class) -> NodeId {
        self.heads[class as usize % COUNT]
    }

    /// Makes `node` the first of its list, and returns the one that was.
    #[inline]
    pub(super) fn push(&mut self, class: Class, node: NodeId) -> NodeId {
        let class = class as usize % COUNT;
        self.words[class / WORD] |= 1 << (class % WORD);
        self.filled |= 1 << (class / WORD);
        std::mem::replace(&mut self.heads[class], node)
    }

    /// Drops the first node of a list in favour of `next`, which may be none.
    #[inline]
    pub(super) fn pop(&mut self, class: Class, next: NodeId) {
        let class = class as usize % COUNT;
        self.heads[class] = next;
        // Without branches: whether a list runs empty is close to a coin toss.
        let word = &mut self.words[class / WORD];
        *word ^= u64::from(next == 0) << (class % WORD);
        self.filled ^= u32::from(*word == 0) << (class / WORD);
    }

    /// The first node of the lowest class above `class` that has any.
    #[inline(always)]
    pub(super) fn first_above(&self, class: Class) -> Option<NodeId> {
        let class = class as usize % COUNT;
        let mut index = class / WORD;
        let mut word = self.words[index] & (!1 << (class % WORD));
        if word == 0 {
            index = NonZero::new(self.filled & (!1 << index))?.trailing_zeros() as usize;
            word = self.words[index];
        }
        Some(self.heads[index * WORD + NonZero::new(word)?.trailing_zeros() as usize])
    }
}
