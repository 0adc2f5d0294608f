//! Where each block of a pool is.
//!
//! Leases name scattered blocks by the thousand, so a block's state is a word in an array. A pool may have room
//! for far more blocks than it ever uses, so the array comes in chunks, each made at the first take from it.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use crate::{Error, Result};

const CHUNK: usize = 512;

/// The version of a block that has never been taken, and the word for one that is out on a lease.
pub(crate) const FIRST: u64 = 1;
const TAKEN: u64 = u64::MAX;

/// Blocks with consecutive numbers. It is never empty.
pub(crate) type Run = Range<usize>;

#[derive(Default)]
pub(crate) struct Places {
    pub(crate) committed: RangeSet<usize>,
    /// The version at which each block last came back to the pool, or [`TAKEN`].
    chunks: BTreeMap<usize, Box<[u64; CHUNK]>>,
}

impl Places {
    pub(crate) fn contains(&self, block: usize) -> bool {
        let chunk = self.chunks.get(&(block / CHUNK));
        self.committed.contains(&block) && chunk.is_none_or(|chunk| chunk[block % CHUNK] != TAKEN)
    }

    /// The versions of the blocks in `runs`, in order and each once. It fails unless all are in the pool.
    pub(crate) fn versions(&self, runs: &[Run]) -> Result<Vec<u64>> {
        let (mut versions, mut committed) = (Vec::new(), &(0..0));
        for run in runs {
            let absent = |block| Error::BlockNotCommitted { block: block as u32 };
            if !committed.contains(&run.start) {
                committed = self.committed.get(&run.start).ok_or_else(|| absent(run.start))?;
            }
            if committed.end < run.end {
                return Err(absent(committed.end));
            }
            for (number, within) in pieces(run) {
                let words = self.chunks.get(&number).map_or(&[FIRST][..], |it| &it[within.clone()]);
                if let Some(at) = words.iter().position(|&word| word == TAKEN) {
                    let block = (number * CHUNK + within.start + at) as u32;
                    return Err(Error::BlockTaken { block });
                }
                for &word in words {
                    versions.extend(Some(word).filter(|word| versions.last() != Some(word)));
                }
            }
        }
        versions.sort_unstable();
        versions.dedup();
        Ok(versions)
    }

    pub(crate) fn take(&mut self, runs: &[Run]) {
        self.put(runs, TAKEN);
    }

    pub(crate) fn put(&mut self, runs: &[Run], version: u64) {
        for (number, within) in runs.iter().flat_map(pieces) {
            let chunk = self.chunks.entry(number).or_insert_with(|| Box::new([FIRST; CHUNK]));
            chunk[within].fill(version);
        }
    }
}

/// Each chunk that `run` touches, with the part of it.
fn pieces(run: &Run) -> impl Iterator<Item = (usize, Range<usize>)> {
    (run.start / CHUNK..run.end.div_ceil(CHUNK)).map(|number| {
        let first = number * CHUNK;
        (number, run.start.saturating_sub(first)..CHUNK.min(run.end - first))
    })
}
