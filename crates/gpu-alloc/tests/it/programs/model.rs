//! A plain model of a buffer's bytes: runs of equal values.

use std::ops::Range;

/// Each run's value and length. No run is empty, and no two neighbours have the same value.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Model(pub(super) Vec<(u8, usize)>);

impl Model {
    pub(super) fn filled(value: u8, len: usize) -> Self {
        Self::joined([(value, len)])
    }

    pub(super) fn slice(&self, range: Range<usize>) -> Self {
        let mut end = 0;
        Self::joined(self.0.iter().map(|&(value, len)| {
            end += len;
            (value, end.min(range.end).saturating_sub(range.start.max(end - len)))
        }))
    }

    pub(super) fn write(&mut self, start: usize, part: &Self) {
        let end = start + part.0.iter().map(|run| run.1).sum::<usize>();
        *self = Self::joined(
            [self.slice(0..start).0, part.0.clone(), self.slice(end..usize::MAX).0].concat(),
        );
    }

    fn joined(runs: impl IntoIterator<Item = (u8, usize)>) -> Self {
        let runs: Vec<_> = runs.into_iter().filter(|run| run.1 > 0).collect();
        Self(
            runs.chunk_by(|a, b| a.0 == b.0)
                .map(|same| (same[0].0, same.iter().map(|run| run.1).sum()))
                .collect(),
        )
    }
}
