//! Arithmetic on ranges of elements, blocks and bytes.

use std::ops::Range;

use rangemap::RangeSet;

/// `range` in units that are `factor` times smaller.
pub(crate) fn scaled(range: &Range<usize>, factor: usize) -> Range<usize> {
    range.start * factor..range.end * factor
}

/// What `set` has of `range`, in order. No part is empty.
pub(crate) fn parts_within(set: &RangeSet<usize>, range: &Range<usize>) -> Vec<Range<usize>> {
    let cut = |part: &Range<usize>| part.start.max(range.start)..part.end.min(range.end);
    set.overlapping(range).map(cut).filter(|part| !part.is_empty()).collect()
}
