//! Arithmetic on ranges of elements, blocks and bytes.

use std::ops::{Bound, Range, RangeBounds};

use rangemap::RangeSet;

use crate::Result;

/// The two ends of `range`, which must lie within `len`.
pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    match start <= end && end <= len {
        true => Ok(start..end),
        false => Err(gpu_core::Error::OutOfBounds { start, end, len }.into()),
    }
}

/// `range` in units that are `factor` times smaller.
pub(crate) fn scaled(range: &Range<usize>, factor: usize) -> Range<usize> {
    range.start * factor..range.end * factor
}

/// What `set` has of `range`, in order. No part is empty.
pub(crate) fn parts_within(set: &RangeSet<usize>, range: &Range<usize>) -> Vec<Range<usize>> {
    let cut = |part: &Range<usize>| part.start.max(range.start)..part.end.min(range.end);
    set.overlapping(range).map(cut).filter(|part| !part.is_empty()).collect()
}
