//! What a report says.

use gpu_core::Device;
use gpu_sim::{Access, Driver, MemoryKind, Sim};

use crate::rig::{Outcome, Rig, kinds};

/// The text of a race, and the lines of its two operations.
fn race(rig: &Rig<Sim>) -> (String, [u32; 2]) {
    let (first, second, memory) = (rig.stream(), rig.stream(), rig.memory(MemoryKind::Device, 64));
    let access = [Access::read(memory + 8, 16)];
    let fill = (unsafe { rig.fill(0, memory, 1, 64, first) }, line!());
    let read = (unsafe { rig.launch(0, second, "scale", &access, |_| {}) }, line!());
    fill.0.and(read.0).unwrap();
    (rig.end().iter().map(ToString::to_string).collect(), [fill.1, read.1])
}

#[test]
fn names_both_operations_their_streams_and_call_sites() {
    let (text, lines) = race(&Rig::new(Sim::new()));
    assert!(text.starts_with("race: "), "{text}");
    assert!(text.contains("fill on stream 2 of device 0 writes 64 bytes at 0x"), "{text}");
    assert!(text.contains("kernel `scale` on stream 3 of device 0 reads 16 bytes"), "{text}");
    // A release build has no line tables, and names functions instead.
    if cfg!(debug_assertions) {
        assert!(lines.iter().all(|line| text.contains(&format!("text.rs:{line}:"))), "{text}");
    }
    assert!(!text.contains("src/"), "{text}");
}

#[test]
fn skips_the_frames_of_the_libraries_above() -> gpu_core::Result<()> {
    let sim = Sim::new();
    let _stream = Device::with_driver(sim.clone(), 0)?.stream()?;
    let text = sim.finish()[0].to_string();
    assert!(text.starts_with("leak: stream") && !text.contains("gpu-core"), "{text}");
    assert!(!cfg!(debug_assertions) || text.contains("text.rs"), "{text}");
    Ok(())
}

#[test]
fn call_sites_and_the_checker_can_be_turned_off() {
    let (text, _) = race(&Rig::new(Sim::builder().call_sites(false).build()));
    assert_eq!(text.lines().count(), 3, "{text}");
    let unchecked = Rig::new(Sim::builder().checker(false).build());
    assert!(!unchecked.wants_annotations());
    assert_eq!(race(&unchecked).0, "");
}

#[test]
fn a_bug_in_a_loop_gives_a_bounded_list() -> Outcome {
    let rig = Rig::new(Sim::builder().call_sites(false).build());
    let (streams, memory) = ([rig.stream(), rig.stream()], rig.memory(MemoryKind::Device, 1));
    (0..1500).try_for_each(|turn| unsafe { rig.fill(0, memory, 0, 1, streams[turn % 2]) })?;
    assert_eq!(kinds(&rig.end()).len(), 1000);
    Ok(())
}
