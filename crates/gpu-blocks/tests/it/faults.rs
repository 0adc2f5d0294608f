//! Each driver call of a random program, failed in turn. The program goes on, and must end with the right bytes.

use std::sync::Arc;

use fastrand::Rng;
use gpu_blocks::*;
use gpu_sim::{Schedule, Sim, Status};

use crate::kit::*;
use crate::programs::{Growing, Program, Serving};

/// Says whether any call gave an error.
fn scenario<P: Program>(sim: &Arc<Sim>, seed: u64) -> bool {
    let device = Device::with_driver(sim.clone(), 0).map_err(Error::from);
    let Ok(mut program) = device.and_then(|device| P::new(&device)) else { return true };
    let mut random = Rng::with_seed(seed);
    let errors = (0..30).filter(|_| program.step(&mut random).is_err()).count();
    let checked = program.check().inspect_err(|_| program.check().unwrap());
    errors > 0 || checked.is_err()
}

fn sim() -> Arc<Sim> {
    let sim = Sim::builder().schedule(Schedule::Manual).call_sites(false).build();
    define(&sim);
    sim
}

fn sweep<P: Program>(seed: u64, status: Status) {
    let clean = sim();
    assert!(!scenario::<P>(&clean, seed));
    let mut errors = 0;
    for nth in 0..clean.calls() {
        let sim = sim();
        sim.fail_call(nth, status);
        errors += u64::from(scenario::<P>(&sim, seed));
        let reports = sim.finish();
        assert!(reports.is_empty(), "call {nth}, {:?}: {reports:#?}", sim.failed_call());
    }
    assert!(errors > clean.calls() / 10, "{errors} of {}", clean.calls());
}

#[test]
fn any_call_of_a_growable_buffer_may_fail() {
    sweep::<Growing>(1, Status::UNKNOWN);
}

#[test]
fn any_call_of_a_growable_buffer_may_run_out_of_memory() {
    sweep::<Growing>(2, Status::OUT_OF_MEMORY);
}

#[test]
fn any_call_of_a_pool_may_fail() {
    sweep::<Serving>(3, Status::UNKNOWN);
}

#[test]
fn a_broken_context_gives_errors_and_no_hang() -> Result<()> {
    for healthy in [0, 10, 25] {
        let sim = sim();
        let device = Device::with_driver(sim.clone(), 0)?;
        let (mut growing, mut serving) = (Growing::new(&device)?, Serving::new(&device)?);
        let (mut random, mut errors) = (Rng::with_seed(healthy), 0);
        for step in 0..60 {
            if step == healthy {
                sim.poison(0, Status::ILLEGAL_ADDRESS);
            }
            errors +=
                u32::from(growing.step(&mut random).is_err() | serving.step(&mut random).is_err());
        }
        drop((growing, serving, device));
        assert!(errors > 0 && sim.finish().is_empty(), "{:#?}", sim.finish());
    }
    Ok(())
}
