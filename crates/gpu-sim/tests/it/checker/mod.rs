//! Each kind of report: it fires on the bug and is silent on the mended program, in any schedule.

mod blocks;
mod graphs;
mod lifetimes;
mod races;
mod text;

use gpu_sim::{ReportKind, Schedule, Sim};

use crate::rig::{Outcome, Rig, kinds};

/// Runs `program` with its bug, expecting exactly one report, and mended, expecting none.
#[track_caller]
fn finds(kind: ReportKind, program: impl Fn(&Rig<Sim>, bool) -> Outcome) {
    for schedule in (0..12).map(Schedule::Seeded).chain([Schedule::Manual, Schedule::Background]) {
        let rig = Rig::sim(schedule);
        // Some bugs make a call fail as well.
        _ = program(&rig, false);
        let reports = rig.end();
        assert_eq!(kinds(&reports), [kind], "{schedule:?}: {reports:#?}");

        let rig = Rig::sim(schedule);
        program(&rig, true).unwrap();
        let reports = rig.end();
        assert!(reports.is_empty(), "{schedule:?}, mended: {reports:#?}");
    }
}
