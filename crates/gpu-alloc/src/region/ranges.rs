//! Which bytes of a page a sleep saves.

use std::ops::Range;

/// Runs that lie closer than this are copied as one, since a copy costs as much as so many bytes.
const WORTH_SKIPPING: u64 = 128 << 10;

/// Addresses to save or to leave out. The ranges are in order, and do not overlap.
pub(super) enum Selection {
    Only(Vec<Range<u64>>),
    AllBut(Vec<Range<u64>>),
}

impl Selection {
    /// The offsets to save, in order, of a page of `len` bytes. A range may name it by any of its `mappings`.
    pub(super) fn runs(
        &self,
        len: u64,
        mappings: impl Iterator<Item = Range<u64>>,
    ) -> Vec<Range<u64>> {
        let (Self::Only(ranges) | Self::AllBut(ranges)) = self;
        let mut named = Vec::new();
        for Range { start, end } in mappings {
            let first = ranges.partition_point(|range| range.end <= start);
            let inside = ranges[first..].iter().take_while(|range| range.start < end);
            named.extend(inside.map(|at| at.start.max(start) - start..at.end.min(end) - start));
        }
        named.sort_unstable_by_key(|range| range.start);
        match self {
            Self::Only(_) => joined(named, 0),
            Self::AllBut(_) => joined(between(&joined(named, 0), len), WORTH_SKIPPING),
        }
    }
}

/// Makes one of the sorted ranges that are at most `gap` apart.
fn joined(mut ranges: Vec<Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    ranges.dedup_by(|next, run| {
        let near = next.start <= run.end + gap;
        if near {
            run.end = run.end.max(next.end);
        }
        near
    });
    ranges
}

/// The rest of `0..len`.
fn between(ranges: &[Range<u64>], len: u64) -> Vec<Range<u64>> {
    let starts = [0].into_iter().chain(ranges.iter().map(|range| range.end));
    let ends = ranges.iter().map(|range| range.start).chain([len]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|run| !run.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_range_counts_through_any_mapping_and_small_gaps_are_copied() {
        let mappings = || [8 * MIB..12 * MIB, 40 * MIB..44 * MIB].into_iter();
        let ranges = vec![0..9 * MIB, 10 * MIB..10 * MIB + 256, 43 * MIB..50 * MIB];
        let only = Selection::Only(ranges.clone()).runs(4 * MIB, mappings());
        assert_eq!(only, [0..MIB, 2 * MIB..2 * MIB + 256, 3 * MIB..4 * MIB]);
        let rest = Selection::AllBut(ranges).runs(4 * MIB, mappings());
        assert_eq!((rest.len(), &rest[0]), (1, &(MIB..3 * MIB)));
    }
}
