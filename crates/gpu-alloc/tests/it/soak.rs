//! The random programs, for as long as `cargo xtask soak` asks.

use std::time::Instant;

use gpu_alloc::Device;

use crate::programs;

fn soak(program: impl Fn(u64)) {
    let setting = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let (first, seconds) = (setting("GPURT_SOAK_SEED").unwrap_or(0), setting("GPURT_SOAK_SECONDS"));
    let programs = setting("GPURT_SOAK_PROGRAMS").unwrap_or(if seconds.is_some() {
        u64::MAX
    } else {
        100_000
    });
    let start = Instant::now();
    let in_time = |_: &u64| seconds.is_none_or(|seconds| start.elapsed().as_secs() < seconds);
    let done = (first..first.saturating_add(programs)).take_while(in_time).map(program).count();
    assert!(done > 0, "no program ran");
    println!("{done} programs from seed {first} were clean, in {:.0?}", start.elapsed());
}

#[test]
#[ignore = "takes minutes"]
fn sim() {
    soak(programs::run_on_sim);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu() {
    let devices = Device::all().unwrap();
    soak(|seed| {
        programs::run(&devices, seed, false).unwrap_or_else(|error| panic!("seed {seed}: {error}"))
    });
}
