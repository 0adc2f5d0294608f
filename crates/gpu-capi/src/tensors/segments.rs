//! How a device's segments have changed, for the history of a PyTorch snapshot.
//!
//! PyTorch's viewer starts from the snapshot's segments and undoes the history, entry by entry. Every block
//! must lie in a segment at each step, and each gain must lie within one segment when it is undone. So memory
//! that passes to another stream, or into a stitched block, is reported as a loss and a gain.

use std::ffi::{c_int, c_void};

use gpu_alloc::Address;

use super::books::books;
use super::figures::rounded;
use super::spans::{self, GpurtSpan};
use crate::failure::Failure;
use crate::heaps::check_number;

/// Addresses that have joined or left the segments of a snapshot.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpurtSegmentChange {
    /// Where they start.
    pub address: usize,
    /// Their length.
    pub size: usize,
    /// The stream of their segment.
    pub stream: *mut c_void,
    /// They have joined.
    pub gained: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Segment {
    start: usize,
    end: usize,
    /// Its stream, and whether its pages are for small blocks.
    holder: (usize, bool),
}

/// The losses since the last call, and then the gains. None is looked for if `block` is in a known segment.
pub(super) fn changes(device: c_int, block: Address) -> Result<Vec<GpurtSegmentChange>, Failure> {
    check_number(device)?;
    if is_known(device, block) {
        return Ok(Vec::new());
    }
    let now = segments(&spans::list(device)?);
    let before = std::mem::replace(&mut books().of(device).segments, now.clone());
    let change = |gained| {
        move |Segment { start, end, holder }| GpurtSegmentChange {
            address: start,
            size: end - start,
            stream: holder.0 as *mut c_void,
            gained,
        }
    };
    let losses = without(&before, &now).into_iter().map(change(false));
    Ok(losses.chain(without(&now, &before).into_iter().map(change(true))).collect())
}

fn is_known(device: c_int, address: Address) -> bool {
    let mut books = books();
    let Some(block) = books.blocks.get(&address) else { return false };
    let (start, end) = (address as usize, address as usize + rounded(block.requested));
    let stream = spans::handle(block.stream);
    let known = &books.of(device).segments;
    known
        .get(known.partition_point(|segment| segment.end <= start))
        .is_some_and(|found| found.start <= start && end <= found.end && found.holder.0 == stream)
}

fn segments(spans: &[GpurtSpan]) -> Vec<Segment> {
    let join = |run: &[GpurtSpan]| Segment {
        start: run[0].address,
        end: run[0].address + run.iter().map(|span| span.size).sum::<usize>(),
        holder: (run[0].stream as usize, run[0].small),
    };
    spans.chunk_by(|_, next| !next.starts_segment).map(join).collect()
}

/// The parts of `these` that `those` do not have with the same holder. Both are in address order.
fn without(these: &[Segment], those: &[Segment]) -> Vec<Segment> {
    let mut parts = Vec::new();
    for &(mut rest) in these {
        let first = those.partition_point(|other| other.end <= rest.start);
        for other in those[first..].iter().take_while(|other| other.start < rest.end) {
            if other.holder == rest.holder {
                parts.push(Segment { end: other.start, ..rest });
                rest.start = other.end;
            }
        }
        parts.push(rest);
    }
    parts.retain(|part| part.start < part.end);
    parts
}
