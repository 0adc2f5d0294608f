//! Random histories of a region, with failing calls, checked byte by byte.

use fastrand::Rng;
use gpu_alloc::{Buffer, Contents, Pinned, Region, Result, Stream};
use gpu_core::sys::Status;
use gpu_testkit::{Rig, Sim};

use crate::MIB;
use crate::transfer::{copy, pinned};

const LARGEST: usize = 19 * MIB;
/// A buffer's bytes are the noise from an offset below this.
const OFFSETS: usize = 4096;

/// Each buffer comes with the offset of its bytes in the noise, or none if they were discarded.
struct Model<'a> {
    noise: &'a Buffer<u8, Pinned>,
    buffers: Vec<(Buffer<u8>, Option<usize>)>,
}

impl Model<'_> {
    fn write(&mut self, index: usize, offset: usize, stream: &Stream) -> Result<()> {
        let (buffer, known) = &mut self.buffers[index];
        *known = Some(offset);
        copy(&self.noise.view(offset..offset + buffer.len())?, buffer, stream)
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        for (buffer, offset) in &self.buffers {
            let (len, mut seen) = (buffer.len(), pinned(buffer.len(), stream)?);
            copy(buffer, &mut seen, stream)?;
            match offset {
                Some(offset) => {
                    assert!(*seen.as_slice()? == self.noise.as_slice()?[*offset..][..len])
                }
                None => assert!(*seen.as_slice()? == vec![0; len]),
            }
        }
        Ok(())
    }
}

/// Makes `step` until it succeeds. Up to three calls fail from its start on, and none after its end.
fn despite_failures(sim: &Sim, random: &mut Rng, step: impl Fn() -> Result<()>) -> Result<()> {
    let (mut nth, failures) = (random.u64(..80), random.usize(..4));
    for _ in 0..failures {
        // Cleanup that fails twice in a row leaks on purpose.
        nth += random.u64(2..12);
        sim.fail_call(nth, random.choice([Status::UNKNOWN, Status::OUT_OF_MEMORY]).unwrap());
    }
    let end = sim.calls() + nth;
    let result = (0..failures).fold(step(), |result, _| result.or_else(|_| step()));
    while sim.calls() <= end {
        let _ = gpu_sim::Driver::memory_info(sim, 0);
    }
    result
}

fn history(rig: &Rig, random: &mut Rng, noise: &Buffer<u8, Pinned>) -> Result<()> {
    let (sim, streams) = (rig.sim().unwrap(), rig.streams::<2>());
    let region = Region::new(rig.device(), "random")?;
    let mut model = Model { noise, buffers: Vec::new() };
    for _ in 0..8 {
        for _ in 0..random.usize(..4) {
            let stream = &streams[random.usize(..2)];
            if model.buffers.is_empty() || random.u8(..3) > 0 {
                let most = random.choice([300, MIB, 5 * MIB, LARGEST]).unwrap();
                model.buffers.push((region.alloc(random.usize(1..most), stream)?, None));
                model.write(model.buffers.len() - 1, random.usize(..OFFSETS), stream)?;
            } else {
                model.write(
                    random.usize(..model.buffers.len()),
                    random.usize(..OFFSETS),
                    stream,
                )?;
            }
        }
        let kinds = [Contents::Keep, Contents::Unchanged, Contents::Unchanged, Contents::Discard];
        let contents = random.choice(kinds).unwrap();
        despite_failures(sim, random, || region.sleep(contents))?;
        assert_eq!(region.usage()?.held, 0);
        if contents == Contents::Discard {
            model.buffers.iter_mut().for_each(|(_, offset)| *offset = None);
        }
        for is_asleep in [true, false] {
            model.buffers.retain(|_| random.u8(..6) > 0);
            random.bool().then(|| region.trim()).transpose()?;
            is_asleep.then(|| despite_failures(sim, random, || region.wake())).transpose()?;
        }
        model.check(&streams[0])?;
    }
    drop(model);
    assert_eq!(region.host_bytes(), 0);
    Ok(())
}

#[test]
fn every_byte_outlasts_a_random_history_with_failing_calls() {
    let mut bytes = vec![0; LARGEST + OFFSETS];
    Rng::with_seed(0).fill(&mut bytes);
    for seed in 0..6 {
        Rig::on_sim(Sim::builder().call_sites(false), |rig| {
            let mut noise = pinned(bytes.len(), &rig.device().stream()?)?;
            noise.as_mut_slice()?.copy_from_slice(&bytes);
            let outcome = history(rig, &mut Rng::with_seed(seed), &noise);
            Ok(outcome.map_err(|error| format!("seed {seed}: {error}"))?)
        });
    }
}
