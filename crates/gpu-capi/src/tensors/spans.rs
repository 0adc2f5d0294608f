//! A device's heap as the segments and blocks of a PyTorch snapshot.

use std::ffi::{c_int, c_void};

use foldhash::HashSet;
use gpu_alloc::{RawSpan, RawStream, SpanState};

use super::blocks::{awake_heaps, refresh};
use super::books::books;
use crate::failure::Failure;
use crate::heaps::existing_heap;

/// A block, or a run of free addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpurtSpan {
    /// Where it starts.
    pub address: usize,
    /// Its length.
    pub size: usize,
    /// The size that was asked for, or 0 unless it is allocated.
    pub requested: usize,
    /// The stream that holds it. Null is the default stream, or none.
    pub stream: *mut c_void,
    /// It is live.
    pub allocated: bool,
    /// It is live, or waits for a recorded stream.
    pub active: bool,
    /// It lies on the pages for small blocks.
    pub small: bool,
    /// It does not continue the span before it, with the same stream and the same kind of pages.
    pub starts_segment: bool,
}

/// The handle by which PyTorch knows `stream`.
pub(super) fn handle(stream: RawStream) -> usize {
    if stream == RawStream::LEGACY { 0 } else { stream.0 }
}

pub(super) fn list(device: c_int) -> Result<Vec<GpurtSpan>, Failure> {
    refresh(device)?;
    let mut spans = Vec::new();
    for raw in existing_heap(device).map_or(Ok(Vec::new()), |_| awake_heaps(device))? {
        spans.extend(raw.spans()?);
    }
    spans.sort_by_key(|span| span.address);
    let books = books();
    let deferred: HashSet<_> = books.deferred.iter().map(|&(address, _)| address).collect();
    let mut listed: Vec<GpurtSpan> = Vec::with_capacity(spans.len());
    for RawSpan { address, bytes: size, stream, state, small, .. } in spans {
        let allocated = state == SpanState::Live && !deferred.contains(&address);
        // Another library in the process may have blocks in the same heap.
        let requested = books.blocks.get(&address).map_or(size, |block| block.requested);
        let (address, stream) = (address as usize, handle(stream) as *mut c_void);
        let continues = |last: &GpurtSpan| {
            (last.address + last.size, last.stream, last.small) == (address, stream, small)
        };
        listed.push(GpurtSpan {
            address,
            size,
            requested: if allocated { requested } else { 0 },
            stream,
            allocated,
            active: state != SpanState::Free,
            small,
            starts_segment: !listed.last().is_some_and(continues),
        });
    }
    Ok(listed)
}
