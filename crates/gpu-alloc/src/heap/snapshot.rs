//! A picture of a heap, in the form that PyTorch's memory viewer reads.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use gpu_core::{Error, Result};

use super::pickle::Value;
use super::shared::Shared;
use crate::placement::Extent;

/// Every block of a [`Heap`](super::Heap) at one moment.
///
/// A segment is a run of addresses that one stream holds, or that is on its way between streams. A
/// block seen through a second mapping appears as its pieces, and sizes are rounded up to 256.
#[derive(Clone, Debug)]
pub struct Snapshot {
    device: u32,
    segments: Vec<Segment>,
}

#[derive(Clone, Debug)]
struct Segment {
    stream: usize,
    /// Never empty.
    blocks: Vec<(Extent, State)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Live,
    Pending,
    Free,
}

impl Shared {
    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        let depot = self.lock_depot()?;
        let segment = |stream, span: Vec<(Extent, bool)>| {
            let blocks = span
                .into_iter()
                .map(|(extent, free)| (extent, if free { State::Free } else { State::Live }));
            Segment { stream, blocks: blocks.collect() }
        };
        let mut segments: Vec<_> = depot.spare.spans().map(|span| segment(0, span)).collect();
        let pending = depot.pending.iter().flat_map(|batch| &batch.extents);
        segments.extend(
            pending.map(|&extent| Segment { stream: 0, blocks: vec![(extent, State::Pending)] }),
        );
        for binding in &depot.bindings {
            let stream = binding.stream.upgrade().raw().0;
            self.lanes.with(binding.lane(), |lane| {
                segments.extend(lane.arena.spans().map(|span| segment(stream, span)))
            });
        }
        segments.sort_unstable_by_key(|segment| segment.blocks[0].0);
        Ok(Snapshot { device: self.device.ordinal(), segments })
    }
}

impl Snapshot {
    /// Writes it as a pickle that `torch.cuda._memory_viz` and <https://pytorch.org/memory_viz> open.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let write = || {
            let mut file = BufWriter::new(File::create(&path)?);
            self.value().dump(&mut file)?;
            file.flush()
        };
        write().map_err(|error| Error::io(path.as_ref(), error))
    }

    fn value(&self) -> Value {
        let segments = self.segments.iter().map(|segment| segment.value(self.device));
        let traces = (0..=self.device).map(|_| Value::List(Vec::new()));
        Value::Dict(vec![
            ("segments", Value::List(segments.collect())),
            ("device_traces", Value::List(traces.collect())),
        ])
    }
}

impl Segment {
    fn value(&self, device: u32) -> Value {
        let bytes = |states: &[State]| {
            Value::Int(
                self.blocks
                    .iter()
                    .filter(|(_, state)| states.contains(state))
                    .map(|(extent, _)| extent.len)
                    .sum(),
            )
        };
        let blocks = self.blocks.iter().map(|&(extent, state)| {
            let name = match state {
                State::Live => "active_allocated",
                State::Pending => "active_pending_free",
                State::Free => "inactive",
            };
            Value::Dict(vec![
                ("address", Value::Int(extent.start)),
                ("size", Value::Int(extent.len)),
                ("requested_size", Value::Int(if state == State::Free { 0 } else { extent.len })),
                ("state", Value::Text(name)),
                ("frames", Value::List(Vec::new())),
            ])
        });
        Value::Dict(vec![
            ("device", Value::Int(device.into())),
            ("address", Value::Int(self.blocks[0].0.start)),
            ("total_size", bytes(&[State::Live, State::Pending, State::Free])),
            ("allocated_size", bytes(&[State::Live])),
            ("active_size", bytes(&[State::Live, State::Pending])),
            ("requested_size", bytes(&[State::Live])),
            ("stream", Value::Int(self.stream as u64)),
            ("segment_type", Value::Text("large")),
            ("segment_pool_id", Value::Pair(0, 0)),
            ("frames", Value::List(Vec::new())),
            ("blocks", Value::List(blocks.collect())),
        ])
    }
}
