//! What the simulator and CUDA must agree on. Cases share a process on CUDA, so none may break the
//! context or count on how much memory is free. Those that make a call fail start with `rejects_`, or
//! with `probes_` if the failure is only an answer, which the simulator must not report.

use std::sync::Arc;

use gpu_sim::{ReportKind, Schedule, Sim};
use gpu_sys::{Cuda, Driver};

use crate::rig::{Outcome, Rig};

/// Turns each named function into `NAME::sim` and `NAME::cuda`, or `NAME::cuda_two_gpus`.
macro_rules! on_both {
    (@ $cuda:ident, $devices:literal, $($case:ident)*) => {$(
        mod $case {
            #[test]
            fn sim() {
                crate::conformance::on_sim(stringify!($case), $devices, super::$case);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn $cuda() {
                crate::conformance::on_cuda($devices, super::$case);
            }
        }
    )*};
    (two_gpus: $($case:ident),* $(,)?) => { on_both!(@ cuda_two_gpus, 2, $($case)*); };
    ($($case:ident),* $(,)?) => { on_both!(@ cuda, 1, $($case)*); };
}

mod current_context;
mod devices;
mod events;
mod graphs;
#[cfg(target_os = "linux")]
mod host_pages;
mod memory;
mod modules;
mod paging;
mod pools;
#[cfg(target_os = "linux")]
mod sharing;
mod streams;
mod transfers;

fn on_sim(name: &str, devices: u32, case: fn(&Rig) -> Outcome) {
    for schedule in (0..4).map(Schedule::Seeded).chain([Schedule::Background]) {
        let sim = Sim::builder().devices(devices).schedule(schedule).call_sites(false).build();
        modules::define(&sim);
        let mut rig: Rig = Rig::new(sim.clone());
        rig.inline = (schedule != Schedule::Background).then(|| sim.clone());
        case(&rig).unwrap();
        rig.clean_up(&*sim, devices);
        let mut reports = sim.finish();
        if name.starts_with("rejects_") {
            let provoked = [ReportKind::OutOfBounds, ReportKind::InvalidHandle];
            reports.retain(|report| !provoked.contains(&report.kind()));
        }
        assert!(reports.is_empty(), "{schedule:?}: {reports:#?}");
    }
}

fn on_cuda(devices: u32, case: fn(&Rig) -> Outcome) {
    let cuda: Arc<dyn Driver> = Cuda::load().unwrap();
    let rig = Rig::new(cuda.clone());
    case(&rig).unwrap();
    rig.clean_up(&*cuda, devices);
}
