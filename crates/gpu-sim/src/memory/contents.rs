//! The bytes in memory.
//!
//! Device memory is a list of runs, so what was never written, filled or copied from other device
//! memory takes next to no room, however large it is.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use super::{Extent, on_host};
use crate::range_map::{RangeMap, Span};

/// What fresh memory reads as. Zeros would hide a missing initialisation.
pub(crate) const UNWRITTEN: u8 = 0xCD;

/// The longest run of data, which bounds what a small remnant of one keeps alive.
const LONGEST_RUN: usize = 64 << 10;

#[derive(Clone)]
enum Run {
    Repeated(u8),
    /// The byte at position `p` is `bytes[p - origin]`, wrapping, so a run splits by cloning.
    Data {
        bytes: Arc<[u8]>,
        origin: u64,
    },
}

/// The methods that take an extent need it to be live, which the executor checks under the lock.
#[derive(Default)]
pub(crate) struct Contents(RangeMap<Run>);

impl Contents {
    pub(crate) fn read(&self, extent: &Extent, mut out: &mut [u8]) {
        for span in extent.spans() {
            let (part, rest) = out.split_at_mut(length(&span));
            self.load(span, part);
            out = rest;
        }
    }

    pub(crate) fn write(&mut self, extent: &Extent, mut bytes: &[u8]) {
        for span in extent.spans() {
            let (part, rest) = bytes.split_at(length(&span));
            self.store(span.start, part);
            bytes = rest;
        }
    }

    pub(crate) fn fill(&mut self, extent: &Extent, value: u8) {
        for span in extent.spans() {
            if on_host(span.start) {
                // SAFETY: the extent is live, and the host leaves it alone while work uses it.
                unsafe { pointer(span.start).write_bytes(value, length(&span)) };
            } else {
                self.0.set(span, Run::Repeated(value));
            }
        }
    }

    pub(crate) fn copy(&mut self, from: &Extent, to: &Extent) {
        let (mut sources, mut targets) = (from.spans(), to.spans());
        let (mut source, mut target) = (sources.next(), targets.next());
        while let (Some(from), Some(to)) = (source, target) {
            let bytes = (from.end - from.start).min(to.end - to.start);
            self.copy_span(from.start..from.start + bytes, to.start);
            let rest = |span: Span| Some(span.start + bytes..span.end).filter(|s| !s.is_empty());
            source = rest(from).or_else(|| sources.next());
            target = rest(to).or_else(|| targets.next());
        }
    }

    pub(super) fn discard(&mut self, span: Span) {
        self.0.remove(span);
    }

    fn copy_span(&mut self, from: Span, to: u64) {
        let bytes = length(&from);
        match (on_host(from.start), on_host(to)) {
            // SAFETY: both are live, and the host leaves them alone while work uses them.
            (true, true) => unsafe { pointer(from.start).copy_to(pointer(to), bytes) },
            (true, false) => {
                // SAFETY: as above.
                self.store(to, unsafe { std::slice::from_raw_parts(pointer(from.start), bytes) });
            }
            // SAFETY: as above. It is filled first because it may be uninitialised.
            (false, true) => self.load(from, unsafe {
                pointer(to).write_bytes(0, bytes);
                std::slice::from_raw_parts_mut(pointer(to), bytes)
            }),
            (false, false) => {
                let shift = to.wrapping_sub(from.start);
                let runs: Vec<_> = self.0.within(from).map(|(s, run)| (s, run.clone())).collect();
                self.0.remove(to..to + bytes as u64);
                for (span, mut run) in runs {
                    if let Run::Data { origin, .. } = &mut run {
                        *origin = origin.wrapping_add(shift);
                    }
                    self.0.set(span.start.wrapping_add(shift)..span.end.wrapping_add(shift), run);
                }
            }
        }
    }

    fn load(&self, span: Span, out: &mut [u8]) {
        if on_host(span.start) {
            // SAFETY: the span is live and as long as `out`, and the host leaves it alone.
            return unsafe { pointer(span.start).copy_to(out.as_mut_ptr(), out.len()) };
        }
        out.fill(UNWRITTEN);
        for (part, run) in self.0.within(span.clone()) {
            let out = &mut out[(part.start - span.start) as usize..][..length(&part)];
            match run {
                Run::Repeated(value) => out.fill(*value),
                Run::Data { bytes, origin } => {
                    let start = part.start.wrapping_sub(*origin) as usize;
                    out.copy_from_slice(&bytes[start..][..out.len()]);
                }
            }
        }
    }

    fn store(&mut self, mut at: u64, bytes: &[u8]) {
        if on_host(at) {
            // SAFETY: that many bytes are live there, and the host leaves them alone.
            return unsafe { pointer(at).copy_from(bytes.as_ptr(), bytes.len()) };
        }
        for chunk in bytes.chunks(LONGEST_RUN) {
            let end = at + chunk.len() as u64;
            self.0.set(at..end, Run::Data { bytes: chunk.into(), origin: at });
            at = end;
        }
    }
}

fn length(span: &Span) -> usize {
    (span.end - span.start) as usize
}

fn pointer(position: u64) -> *mut u8 {
    with_exposed_provenance_mut(position as usize)
}
