//! A map from disjoint ranges to values, which splits ranges as needed.

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) type Span = Range<u64>;

pub(crate) struct RangeMap<T> {
    /// Start to end and value.
    entries: BTreeMap<u64, (u64, T)>,
}

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new() }
    }
}

impl<T: Clone> RangeMap<T> {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The entries that overlap `span`, in order and cut to it.
    pub(crate) fn within(&self, span: Span) -> impl Iterator<Item = (Span, &T)> {
        let before = self.entries.range(..span.start).next_back();
        before.into_iter().chain(self.entries.range(span.clone())).filter_map(
            move |(&start, (end, value))| {
                let cut = start.max(span.start)..span.end.min(*end);
                (!cut.is_empty()).then_some((cut, value))
            },
        )
    }

    pub(crate) fn remove(&mut self, span: Span) {
        self.split(span.start);
        self.split(span.end);
        while let Some((&start, _)) = self.entries.range(span.clone()).next() {
            self.entries.remove(&start);
        }
    }

    pub(crate) fn set(&mut self, span: Span, value: T) {
        if !span.is_empty() {
            self.remove(span.clone());
            self.entries.insert(span.start, (span.end, value));
        }
    }

    /// Edits the value of every part of `span`, starting from the default where there is none.
    pub(crate) fn update(&mut self, span: Span, mut edit: impl FnMut(&mut T))
    where
        T: Default,
    {
        self.split(span.start);
        self.split(span.end);
        let mut at = span.start;
        while at < span.end {
            let next = self.entries.range(at..span.end).next().map_or(span.end, |(&next, _)| next);
            let (end, value) = self.entries.entry(at).or_insert_with(|| (next, T::default()));
            edit(value);
            at = *end;
        }
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        self.entries.retain(|_, (_, value)| keep(value));
    }

    fn split(&mut self, at: u64) {
        if let Some((_, (end, value))) = self.entries.range_mut(..at).next_back()
            && *end > at
        {
            let tail = (std::mem::replace(end, at), value.clone());
            self.entries.insert(at, tail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_an_array() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut map, mut model) = (RangeMap::<u32>::default(), [None; 64]);
        for step in 0..5000 {
            let mut span = || {
                let start = random.u64(..64);
                start..random.u64(start..=64)
            };
            let (edited, seen) = (span(), span());
            let cells = &mut model[edited.start as usize..edited.end as usize];
            match random.u8(..3) {
                0 => (map.set(edited, step), cells.fill(Some(step))),
                1 => (map.remove(edited), cells.fill(None)),
                _ => (
                    map.update(edited, |value| *value += 1),
                    cells.iter_mut().for_each(|cell| *cell.get_or_insert(0) += 1),
                ),
            };
            let found = map.within(seen.clone()).flat_map(|(s, &v)| s.map(move |at| (at, v)));
            let expected = seen.filter_map(|at| Some((at, model[at as usize]?)));
            assert!(found.eq(expected), "step {step}");
        }
    }
}
