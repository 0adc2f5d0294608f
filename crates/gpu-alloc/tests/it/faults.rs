//! Failing each driver call of a full scenario in turn.

use gpu_alloc::{Buffer, Device, Error, Kind, Memory, Result, Stream};
use gpu_core::sys::Status;
use gpu_testkit::{Outcome, Rig, Schedule, Sim};

use crate::MIB;
use crate::catalogue::{Maker, for_each_allocator};
use crate::transfer::{copy, pinned, runs_of};

/// Runs a step, and once more if it fails: one failed call must leave the program able to go on.
struct Steps {
    errors: Vec<Error>,
}

impl Steps {
    fn run<T>(&mut self, mut step: impl FnMut() -> Result<T>) -> Result<T> {
        step().or_else(|error| {
            self.errors.push(error);
            step()
        })
    }
}

/// Growth, fences, a hand-off, a split, stitching, running out, trimming, and dropping it all.
fn scenario<K: Kind>(make: Maker<K>, device: &Device, steps: &mut Steps) -> Result<()> {
    let memory: Memory<K> = steps.run(|| make(device))?.limit(24 * MIB);
    let [a, b]: [Stream; 2] = [steps.run(|| device.stream())?, steps.run(|| device.stream())?];
    let mut blocks: Vec<Buffer<u8, K>> = Vec::new();
    for at in 0..6 {
        blocks.push(steps.run(|| memory.alloc(4 * MIB, [&a, &b][at / 3]))?);
        steps.run(|| blocks[at].view_mut(..64)?.fill_bytes(at as u8, &b))?;
    }
    steps.run(|| blocks[1].hand_off())?;
    let mut host = steps.run(|| pinned(64, &a))?;
    steps.run(|| copy(&blocks[1].view(..64)?, &mut host, &a))?;
    assert_eq!(steps.run(|| host.as_slice().map(runs_of))?, [(1, 64)]);

    let mut position = 0..;
    blocks.retain(|_| position.next().unwrap() % 2 == 1);
    let mut large = steps.run(|| memory.alloc::<u8>(12 * MIB, &a))?;
    let (mut left, mut right) = large.split_at_mut(6 * MIB)?;
    steps.run(|| left.view_mut(6 * MIB - 32..)?.fill_bytes(8, &a))?;
    steps.run(|| right.view_mut(..32)?.fill_bytes(9, &b))?;
    steps.run(|| copy(&large.view(6 * MIB - 32..6 * MIB + 32)?, &mut host, &b))?;
    assert_eq!(steps.run(|| host.as_slice().map(runs_of))?, [(8, 32), (9, 32)]);
    assert!(memory.alloc::<u8>(MIB, &b).is_err());

    drop(large);
    steps.run(|| memory.trim())?;
    steps.run(|| copy(&blocks[2].view(..64)?, &mut host, &a))?;
    assert_eq!(steps.run(|| host.as_slice().map(runs_of))?, [(5, 64)]);
    Ok(())
}

fn sweep<K: Kind>(
    name: &str,
    make: Maker<K>,
    fault: impl Fn(&Sim, u64) -> Status + Copy,
) -> Outcome {
    let sim = || Sim::builder().schedule(Schedule::Manual).call_sites(false);
    let mut calls = 0;
    Rig::on_sim(sim(), |rig| {
        let before = rig.sim().unwrap().calls();
        scenario(make, rig.device(), &mut Steps { errors: Vec::new() })
            .map_err(|error| format!("{name}: {error}"))?;
        calls = rig.sim().unwrap().calls() - before;
        Ok(())
    });
    for nth in 0..calls {
        Rig::on_sim(sim(), |rig| {
            let (sim, mut steps) = (rig.sim().unwrap(), Steps { errors: Vec::new() });
            let status = fault(sim, nth);
            let outcome = scenario(make, rig.device(), &mut steps);
            let case = format!("{name}, call {nth}, {:?}", sim.failed_call());
            outcome.map_err(|error| format!("{case}: {error}"))?;
            assert!(sim.failed_call().is_some(), "{case}");
            for error in steps.errors {
                let ours = matches!(error, Error::Driver(error) if error.status == status);
                assert!(
                    ours || status == Status::OUT_OF_MEMORY && error.is_out_of_memory(),
                    "{case}: {error}"
                );
            }
            let reports = sim.finish();
            assert!(reports.is_empty(), "{case}: {reports:#?}");
            Ok(())
        });
    }
    Ok(())
}

#[test]
fn each_failed_call_is_an_error_and_the_program_goes_on() -> Outcome {
    for_each_allocator!(sweep, |sim: &Sim, nth| (
        sim.fail_call(nth, Status::UNKNOWN),
        Status::UNKNOWN
    )
        .1);
    Ok(())
}

#[test]
fn each_call_may_run_out_of_memory() -> Outcome {
    for_each_allocator!(sweep, |sim: &Sim, nth| (
        sim.fail_call(nth, Status::OUT_OF_MEMORY),
        Status::OUT_OF_MEMORY
    )
        .1);
    Ok(())
}

#[test]
fn a_broken_context_gives_its_error_and_everything_can_be_dropped() -> Outcome {
    fn broken<K: Kind>(name: &str, make: Maker<K>, status: Status) -> Outcome {
        Rig::on_sim(Sim::builder(), |rig| {
            let (memory, [home, other]) = (make(rig.device())?, rig.streams());
            let mut buffer = memory.zeroed::<u8>(MIB, &home)?;
            buffer.read_on(&other)?;
            rig.sim().unwrap().poison(0, status);
            for error in [
                buffer.fill_bytes(1, &other).unwrap_err(),
                memory.zeroed::<u8>(8 * MIB, &other).unwrap_err(),
                buffer.free().unwrap_err(),
            ] {
                assert!(
                    matches!(error, Error::Driver(error) if error.status == status),
                    "{name}: {error}"
                );
            }
            Ok(())
        });
        Ok(())
    }
    for_each_allocator!(broken, Status::ILLEGAL_ADDRESS);
    Ok(())
}
