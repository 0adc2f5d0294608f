//! Random programs against a plain model, which keeps the whole set of operations before each one.

use std::ops::Range;

use gpu_sim::{Driver, MemoryKind, RawStream, ReportKind, Schedule};

use crate::rig::{Outcome, Rig, kinds, pattern};

const BYTES: usize = 2048;

/// A set of operations, one bit each.
type Before = u128;

struct Operation {
    reads: Range<usize>,
    writes: Range<usize>,
}

impl Operation {
    fn conflicts(&self, other: &Self) -> bool {
        let meet = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
        meet(&self.writes, &other.writes)
            || meet(&self.writes, &other.reads)
            || meet(&self.reads, &other.writes)
    }
}

/// Runs until the first race, which the checker must report at that very call. Says if one came.
fn run(seed: u64, schedule: Schedule) -> gpu_sim::DriverResult<bool> {
    let (rig, mut random) = (Rig::sim(schedule), fastrand::Rng::with_seed(seed));
    let (memory, mut bytes) = (rig.memory(MemoryKind::Device, BYTES), pattern(BYTES));
    rig.write(memory, &bytes, RawStream::LEGACY);
    let mut streams = [0; 3].map(|before: Before| (rig.stream_create(0, 0).unwrap(), before));
    let (mut host, mut operations, mut events) = (0, Vec::<Operation>::new(), Vec::new());
    let longest = random.usize(2..64);
    for _ in 0..60 {
        let (stream, before) = &mut streams[random.usize(..3)];
        match (random.u8(..12), random.choice(&events).copied()) {
            (0..=2, _) => events.push((rig.recorded(*stream), *before)),
            (3..=5, Some((event, recorded))) => {
                unsafe { rig.stream_wait(0, *stream, event) }?;
                *before |= recorded;
            }
            (6, Some((event, recorded))) if unsafe { rig.event_query(0, event) }? => {
                host |= recorded;
            }
            (7, _) if random.bool() => {
                unsafe { rig.stream_synchronize(0, *stream) }?;
                host |= *before;
            }
            (7, _) => {
                unsafe { rig.stream_destroy(0, *stream) }?;
                (*stream, *before) = (rig.stream_create(0, 0)?, 0);
            }
            _ => {
                let length = random.usize(1..longest);
                let (from, to) = (random.usize(..BYTES - length), random.usize(..BYTES - length));
                let mut new = Operation { reads: 0..0, writes: to..to + length };
                let at = |offset| memory + offset as u64;
                if from.abs_diff(to) >= length && random.bool() {
                    new.reads = from..from + length;
                    bytes.copy_within(new.reads.clone(), to);
                    unsafe { rig.copy(0, at(to), at(from), length, *stream) }?;
                } else {
                    bytes[new.writes.clone()].fill(from as u8);
                    unsafe { rig.fill(0, at(to), from as u8, length, *stream) }?;
                }
                let unordered = |index: usize| (*before | host) >> index & 1 == 0;
                let race =
                    operations.iter().zip(0..).any(|(o, i)| unordered(i) && o.conflicts(&new));
                let expected = if race { &[ReportKind::Race][..] } else { &[] };
                assert_eq!(kinds(&rig.reports()), expected, "seed {seed}, {schedule:?}");
                if race {
                    return Ok(true);
                }
                *before |= 1 << operations.len();
                operations.push(new);
            }
        }
    }
    rig.synchronize(0)?;
    assert_eq!(rig.read(memory, BYTES, RawStream::LEGACY), bytes, "seed {seed}, {schedule:?}");
    Ok(false)
}

#[test]
fn reports_exactly_the_races_and_otherwise_gives_the_models_bytes() -> Outcome {
    let mut racy = 0;
    for seed in 0..1000 {
        let schedule = if seed % 10 == 0 { Schedule::Background } else { Schedule::Seeded(seed) };
        racy += u32::from(run(seed, schedule)?);
    }
    assert!((50..950).contains(&racy), "{racy} racy programs leave one side untested");
    Ok(())
}
