//! Running a trace through one allocator.

use std::time::{Duration, Instant};

use gpu_alloc::{Buffer, Memory, OnDevice};
use gpu_core::{Device, Result, Stream, driver_calls};
use indicatif::ProgressBar;

use super::plot::Series;
use crate::trace::{Op, Trace};

const MOST_WARM_PASSES: usize = 7;
/// No further warm pass starts after this long, so that a slow allocator is not a long wait.
const WARM_TIME: Duration = Duration::from_secs(3);

pub(super) struct Measurement {
    pub(super) cold: Duration,
    pub(super) warm_ns_per_op: f64,
    pub(super) warm_passes: usize,
    /// In the last pass.
    pub(super) warm_driver_calls: u64,
    pub(super) peak_held: usize,
    /// Over the cold pass.
    pub(super) held: Series,
}

struct Player<'a> {
    memory: &'a Memory<OnDevice>,
    slots: Vec<Option<Buffer<u8>>>,
    streams: Vec<Stream>,
}

impl Player<'_> {
    #[inline(always)]
    fn apply(&mut self, op: Op) -> Result<()> {
        match op {
            Op::Allocate { slot, stream, bytes } => {
                let buffer = self.memory.alloc(bytes, &self.streams[usize::from(stream)])?;
                self.slots[slot as usize] = Some(buffer);
            }
            Op::Free { slot, .. } => self.slots[slot as usize] = None,
            Op::FreeOn { slot, stream, .. } => {
                if let Some(buffer) = self.slots[slot as usize].take() {
                    buffer.free_on(&self.streams[usize::from(stream)])?;
                }
            }
        }
        Ok(())
    }

    /// The first pass. Only a driver call changes what is held, so sampling after each is exact.
    fn cold(&mut self, trace: &Trace, bar: &ProgressBar) -> Result<(Duration, Series)> {
        let mut series = Series::new(trace.events);
        let (mut held, mut calls) = (0, driver_calls());
        let (start, mut sampling) = (Instant::now(), Duration::ZERO);
        for (index, &op) in trace.ops.iter().enumerate() {
            self.apply(op)?;
            if driver_calls() != calls {
                let paused = Instant::now();
                held = self.memory.usage()?.held;
                calls = driver_calls();
                bar.set_position(index as u64);
                sampling += paused.elapsed();
            }
            series.add(index, held);
        }
        Ok((start.elapsed().saturating_sub(sampling), series))
    }

    #[inline(never)]
    fn warm(&mut self, ops: &[Op]) -> Result<Duration> {
        let start = Instant::now();
        for &op in ops {
            self.apply(op)?;
        }
        Ok(start.elapsed())
    }
}

pub(super) fn run(
    trace: &Trace,
    device: &Device,
    memory: &Memory<OnDevice>,
    bar: &ProgressBar,
) -> Result<Measurement> {
    let streams = (0..trace.streams).map(|_| device.stream()).collect::<Result<_>>()?;
    let mut player = Player { memory, slots: (0..trace.slots).map(|_| None).collect(), streams };
    let ops = trace.ops.len();
    bar.set_length((ops * (1 + MOST_WARM_PASSES)) as u64);

    let (cold, held) = player.cold(trace, bar)?;
    let (mut peak_held, mut warm_driver_calls) = (held.peak(), 0);
    let mut times = Vec::new();
    while times.len() < MOST_WARM_PASSES && times.iter().sum::<Duration>() < WARM_TIME {
        bar.set_position((ops * (1 + times.len())) as u64);
        device.synchronize()?;
        let calls = driver_calls();
        times.push(player.warm(&trace.ops)?);
        warm_driver_calls = driver_calls() - calls;
        peak_held = peak_held.max(memory.usage()?.held);
    }
    times.sort_unstable();
    let warm_ns_per_op = times[times.len() / 2].as_nanos() as f64 / ops as f64;
    let warm_passes = times.len();
    Ok(Measurement { cold, warm_ns_per_op, warm_passes, warm_driver_calls, peak_held, held })
}
