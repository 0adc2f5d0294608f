//! Serving one block from scattered free extents, by way of a *window*: a second mapping that puts
//! their pages side by side.

use std::cmp::Reverse;

use super::{Extent, NodeId, total_len};

/// Part of a free node.
pub(crate) type Piece = (Extent, NodeId);

/// Chooses pieces of `free` that come to `len` bytes and meet only at page boundaries: just the
/// first may start within a page, and just the last end within one. `whole_pages` shrinks an extent
/// to the pages that it covers. If there is too little, the error is how much is missing.
pub(crate) fn choose(
    free: &[Piece],
    len: u64,
    whole_pages: impl Fn(Extent) -> Option<Extent>,
) -> Result<Vec<Piece>, u64> {
    let mut runs: Vec<_> =
        free.iter().filter_map(|&(extent, id)| Some((whole_pages(extent)?, extent, id))).collect();
    // Few, long pieces leave the small extents to small requests.
    runs.sort_unstable_by_key(|&(pages, ..)| (Reverse(pages.len), pages.start));
    let mut pieces: Vec<Piece> = Vec::new();
    let mut missing = len;
    while !runs.is_empty() {
        let first = pieces.is_empty();
        let start = |&(pages, extent, _): &(Extent, Extent, NodeId)| {
            if first { extent.start } else { pages.start }
        };
        if let Some(last) = runs.iter().rfind(|run| run.1.end() - start(run) >= missing) {
            pieces.push((last.1.between(start(last), start(last) + missing), last.2));
            return Ok(pieces);
        }
        let run = runs.remove(0);
        pieces.push((run.1.between(start(&run), run.0.end()), run.2));
        missing = len - total_len(pieces.iter().map(|piece| &piece.0));
    }
    Err(missing)
}

/// Looks for `len` free bytes in a row in a window that shows `runs` side by side. `free` is sorted
/// by address. Returns their offset in the window, and leaves them in `pieces`.
pub(crate) fn find(
    runs: &[Extent],
    free: &[Piece],
    len: u64,
    pieces: &mut Vec<Piece>,
) -> Option<u64> {
    pieces.clear();
    let mut ahead = total_len(runs);
    let (mut position, mut offset, mut found) = (0, 0, 0);
    for run in runs {
        if found + ahead < len {
            return None;
        }
        let first = free.partition_point(|(extent, _)| extent.end() <= run.start);
        let mut reached = run.start;
        for &(extent, id) in free[first..].iter().take_while(|(extent, _)| extent.start < run.end())
        {
            let start = extent.start.max(run.start);
            if start != reached || found == 0 {
                pieces.clear();
                (offset, found) = (position + start - run.start, 0);
            }
            reached = extent.end().min(run.end()).min(start + len - found);
            pieces.push((extent.between(start, reached), id));
            found += reached - start;
            if found == len {
                return Some(offset);
            }
        }
        if reached != run.end() {
            found = 0;
        }
        position += run.len;
        ahead -= run.len;
    }
    None
}
