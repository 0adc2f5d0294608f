//! Seeded random programs, checked against a model on the host.
//!
//! The model knows the value of each block or cell, or that it has none. A call that fails may have written
//! part of its destination, so the fault sweep can run the same programs and go on after the failure.

mod growing;
mod serving;

use std::ops::Range;

use fastrand::Rng;
use gpu_blocks::*;
use gpu_testkit::{Rig, Schedule, Sim, on_both};
pub(crate) use growing::Growing;
pub(crate) use serving::Serving;

use crate::kit::*;

pub(crate) trait Program: Sized {
    fn new(device: &Device) -> Result<Self>;
    fn step(&mut self, random: &mut Rng) -> Result<()>;
    /// Compares all that has a value with the model.
    fn check(&mut self) -> Result<()>;
}

fn some_range(random: &mut Rng, len: usize) -> Range<usize> {
    let start = random.usize(..len);
    start..random.usize(start + 1..=len)
}

fn run<P: Program>(rig: &Rig, seed: u64) -> Result<()> {
    rig.sim().into_iter().for_each(|sim| define(sim));
    let (mut program, mut random) = (P::new(rig.device())?, Rng::with_seed(seed));
    for _ in 0..3 {
        (0..50).try_for_each(|_| program.step(&mut random))?;
        program.check()?;
    }
    Ok(())
}

on_both! {
    fn random_programs_agree_with_the_model(rig) {
        for seed in 100..106 {
            run::<Growing>(rig, seed)?;
            run::<Serving>(rig, seed)?;
        }
    }
}

#[test]
fn random_programs_agree_with_the_model_in_any_order_of_work() {
    for seed in 0..24 {
        let schedule = if seed % 4 == 0 { Schedule::Manual } else { Schedule::Seeded(seed) };
        Rig::on_sim(Sim::builder().schedule(schedule).call_sites(false), |rig| {
            println!("seed {seed}");
            run::<Growing>(rig, seed)?;
            Ok(run::<Serving>(rig, seed)?)
        });
    }
}
