//! Replays are checked as new work.

use gpu_sim::{Driver, MemoryKind, ReportKind, Schedule};

use crate::rig::{Rig, kinds};

#[test]
fn a_replay_after_its_memory_was_freed_is_a_use_after_free() {
    let rig = Rig::sim(Schedule::Manual);
    let (stream, memory) = (rig.stream(), rig.allocate(0, MemoryKind::Device, 4).unwrap());
    unsafe {
        rig.capture_begin(0, stream).unwrap();
        rig.fill(0, memory, 1, 4, stream).unwrap();
        let graph = rig.capture_end(0, stream).unwrap();
        rig.free(0, MemoryKind::Device, memory).unwrap();
        assert!(rig.graph_launch(0, graph, stream).is_err());
    }
    assert_eq!(kinds(&rig.end()), [ReportKind::UseAfterFree, ReportKind::Leak]);
}

#[test]
fn branches_of_one_graph_can_race() {
    let rig = Rig::sim(Schedule::Manual);
    let (main, side, memory) = (rig.stream(), rig.stream(), rig.memory(MemoryKind::Device, 4));
    unsafe {
        rig.capture_begin(0, main).unwrap();
        rig.fence(main, side);
        rig.fill(0, memory, 1, 4, main).unwrap();
        rig.fill(0, memory, 2, 4, side).unwrap();
        rig.fence(side, main);
        let graph = rig.capture_end(0, main).unwrap();
        assert!(rig.reports().is_empty());
        rig.graph_launch(0, graph, main).unwrap();
        rig.graph_destroy(0, graph).unwrap();
    }
    assert_eq!(kinds(&rig.end()), [ReportKind::Race]);
}
