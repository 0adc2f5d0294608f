//! Sleeps and wakes that run out of memory, or meet a failing driver.

use gpu_alloc::{Contents, Error, Heap, MemoryKind, Region};
use gpu_core::sys::Status;
use gpu_testkit::{Outcome, Rig, Schedule, Sim, on_both};

use super::{filled, holds, is_asleep};
use crate::MIB;

on_both! {
    fn a_wake_on_a_full_device_leaves_the_region_asleep_and_whole(rig) {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let weights = filled(&region, 8 * MIB, 1, &stream)?;
        // It is never touched, and sized so that the rest of the device stays free for other tests.
        let spare = Region::new(rig.device(), "spare")?;
        let half = rig.device().properties().total_memory / 100 * 51;
        let _large = spare.alloc::<u8>(half, &stream)?;
        spare.sleep(Contents::Discard)?;
        region.sleep(Contents::Keep)?;

        let heap = Heap::new(rig.device())?;
        let rival = heap.alloc::<u8>(half, &stream)?;
        let error = spare.wake().unwrap_err();
        assert!(matches!(&error, Error::OutOfMemory(it) if it.requested >= half), "{error}");
        assert!(spare.is_asleep() && spare.usage()?.held == 0);
        region.wake()?;
        // The heap's cache is trimmed to make room.
        drop(rival);
        spare.wake()?;
        assert!(holds(&weights, 1, &stream)?);
    }
}

#[test]
fn a_wake_that_is_refused_half_way_gives_back_what_it_took() {
    Rig::on_sim(Sim::builder().memory(128 * MIB).call_sites(false), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let weights = filled(&region, 64 * MIB, 1, &stream)?;
        region.sleep(Contents::Keep)?;
        rig.sim().unwrap().refuse_grants_below(90 * MIB);
        assert!(matches!(region.wake(), Err(Error::OutOfMemory(_))));
        assert_eq!(rig.device().memory_info()?.free, 128 * MIB);
        assert!(is_asleep(weights.read_on(&stream)));

        rig.sim().unwrap().refuse_grants_below(0);
        region.wake()?;
        assert!(holds(&weights, 1, &stream)?);
        Ok(())
    });
}

#[test]
fn a_sleep_that_runs_out_of_host_memory_half_way_leaves_the_region_awake() {
    Rig::on_sim(Sim::builder().call_sites(false), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let weights = filled(&region, 96 * MIB, 1, &stream)?;
        let taken = crate::transfer::pinned(20 * MIB, &stream)?;
        rig.sim().unwrap().out_of_memory_at(100 * MIB);
        let error = region.sleep(Contents::Unchanged).unwrap_err();
        assert!(
            matches!(&error, Error::OutOfMemory(it) if it.kind == MemoryKind::Pinned),
            "{error}"
        );
        assert!(rig.sim().unwrap().calls_to("page_release") > 0);
        assert_eq!((region.host_bytes(), region.usage()?.held), (0, 96 * MIB));
        assert!(holds(&weights, 1, &stream)?);
        drop(taken);
        Ok(region.sleep(Contents::Keep)?)
    });
}

/// Sleeps and wakes in each way, with a window, and makes each step again if it fails. The `nth` call of
/// those steps fails. Gives the number of their calls.
fn scenario(rig: &Rig, status: Status, nth: Option<u64>) -> Result<u64, Error> {
    let (sim, [stream]) = (rig.sim().unwrap(), rig.streams());
    let region = Region::new(rig.device(), "model")?;
    let memory = region.limit(8 * MIB);
    let mut blocks = Vec::new();
    for value in 0..4 {
        blocks.push(filled(&memory, 2 * MIB, value, &stream)?);
    }
    let mut blocks: Vec<_> = blocks.into_iter().skip(1).step_by(2).collect();
    let mut stitched = filled(&memory, 2 * MIB + 4096, 9, &stream)?;
    let (graph, ()) = stream.capture(|stream| stitched.view_mut(..16)?.fill_bytes(9, stream))?;

    let before = sim.calls();
    nth.into_iter().for_each(|nth| sim.fail_call(nth, status));
    let is_ours = |error: &Error| {
        matches!(error, Error::Driver(error) if error.status == status)
            || status == Status::OUT_OF_MEMORY && error.is_out_of_memory()
    };
    for (turn, contents) in
        [Contents::Keep, Contents::Unchanged, Contents::Unchanged].into_iter().enumerate()
    {
        if let Err(error) = region.sleep(contents) {
            assert!(is_ours(&error) && !region.is_asleep(), "{error}");
            region.sleep(contents)?;
        }
        assert_eq!(region.usage()?.held, 0);
        blocks.truncate(if turn == 0 { 2 } else { 1 });
        if let Err(error) = region.wake() {
            assert!(is_ours(&error) && is_asleep(graph.replay()), "{error}");
            assert_eq!(region.usage()?.held, 0);
            region.wake()?;
        }
    }
    let calls = sim.calls() - before;
    graph.replay()?;
    assert!(holds(&stitched, 9, &stream)? && holds(&blocks[0], 1, &stream)?);
    drop((graph, stitched, blocks));
    assert_eq!(region.host_bytes(), 0);
    Ok(calls)
}

#[test]
fn each_failed_call_leaves_the_region_whole() -> Outcome {
    let sim = || Sim::builder().schedule(Schedule::Manual).call_sites(false);
    let mut calls = 0;
    Rig::on_sim(sim(), |rig| Ok(scenario(rig, Status::UNKNOWN, None).map(|all| calls = all)?));
    let fail = |nth, status| {
        let mut failed = "";
        Rig::on_sim(sim(), |rig| {
            let outcome = scenario(rig, status, Some(nth));
            failed = rig.sim().unwrap().failed_call().expect("a call has failed");
            Ok(outcome.map(drop).map_err(|error| format!("call {nth}, {failed}: {error}"))?)
        });
        failed
    };
    for nth in 0..calls {
        let failed = fail(nth, Status::UNKNOWN);
        if ["allocate", "page_create", "map", "grant_access"].contains(&failed) {
            fail(nth, Status::OUT_OF_MEMORY);
        }
    }
    Ok(())
}

#[test]
fn a_failure_among_the_threads_that_stage_loses_nothing() {
    Rig::on_sim(Sim::builder().call_sites(false), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let (weights, sim) = (filled(&region, 20 * MIB, 1, &stream)?, rig.sim().unwrap());
        let steps: [&dyn Fn() -> Result<(), Error>; 2] =
            [&|| region.sleep(Contents::Keep), &|| region.wake()];
        for nth in [22, 35] {
            for step in steps {
                sim.fail_call(nth, Status::UNKNOWN);
                step().or_else(|_| step())?;
            }
            assert!(sim.failed_call().is_some() && holds(&weights, 1, &stream)?);
        }
        Ok(())
    });
}

#[test]
fn a_broken_context_gives_its_error_in_either_state() {
    for asleep in [false, true] {
        Rig::on_sim(Sim::builder(), |rig| {
            let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
            let _weights = filled(&region, 4 * MIB, 1, &stream)?;
            asleep.then(|| region.sleep(Contents::Keep)).transpose()?;
            rig.sim().unwrap().poison(0, Status::ILLEGAL_ADDRESS);
            let error =
                if asleep { region.wake() } else { region.sleep(Contents::Keep) }.unwrap_err();
            assert!(matches!(error, Error::Driver(it) if it.status == Status::ILLEGAL_ADDRESS));
            assert_eq!(region.is_asleep(), asleep);
            Ok(())
        });
    }
}
