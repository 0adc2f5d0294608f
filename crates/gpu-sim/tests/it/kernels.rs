//! Closures as kernels.

use gpu_sim::MemoryKind::{Device, Pinned};
use gpu_sim::{Access, Driver, RawStream, ReportKind, Schedule, Sim, Status};

use crate::rig::{MIB, Outcome, Rig, kinds, pattern, status};

#[test]
fn sees_aligned_contiguous_bytes_across_pages() -> Outcome {
    let rig = Rig::sim(Schedule::Background);
    let (stream, mut bytes, output) = (rig.stream(), pattern(100), rig.memory(Pinned, 100));
    let input = rig.window(&[rig.page(2 * MIB), rig.page(2 * MIB)], 2 * MIB) + 2 * MIB as u64 - 33;
    rig.write(input, &bytes, stream);
    let accesses = [Access::read_write(input, 100), Access::write(output, 100), Access::read(0, 0)];
    unsafe {
        rig.launch(0, stream, "reverse", &accesses, |kernel| {
            assert!(kernel.bytes(0).as_ptr().addr().is_multiple_of(256));
            assert!(kernel.bytes(2).is_empty());
            let before = kernel.bytes(0).to_vec();
            kernel.bytes_mut(1).copy_from_slice(&before);
            kernel.bytes_mut(0).reverse();
        })
    }?;
    assert_eq!(rig.read(output, 100, stream), bytes);
    bytes.reverse();
    assert_eq!(rig.read(input, 100, stream), bytes);
    assert_eq!(kinds(&rig.end()), []);
    Ok(())
}

#[test]
fn writing_through_a_read_fails_the_launch_for_good() -> Outcome {
    let rig = Rig::sim(Schedule::Background);
    let access = [Access::read(rig.memory(Pinned, 1), 1)];
    unsafe { rig.launch(0, rig.stream(), "sly", &access, |kernel| kernel.bytes_mut(0)[0] = 1) }?;
    assert_eq!(status(rig.synchronize(0)), Status::LAUNCH_FAILED);
    assert_eq!(status(rig.stream_create(0, 0)), Status::LAUNCH_FAILED);
    let text = rig.end()[0].to_string();
    assert!(text.contains("access 0 was declared as a read") && text.contains("`sly`"), "{text}");
    Ok(())
}

#[test]
fn reaches_pageable_memory_only_where_the_device_can() -> Outcome {
    for able in [false, true] {
        let sim =
            Sim::builder().configure(|_, device| device.pageable_memory_access = able).build();
        let mut byte = 0u8;
        let access = [Access::write(&raw mut byte as u64, 1)];
        unsafe { sim.launch(0, RawStream::LEGACY, "set", &access, |k| k.bytes_mut(0)[0] = 1) }?;
        assert_eq!((sim.synchronize(0).is_ok(), byte), (able, u8::from(able)));
    }
    Ok(())
}

#[test]
fn cannot_reach_another_devices_memory() -> Outcome {
    let sim = Sim::builder().devices(2).build();
    let memory = sim.allocate(0, Device, 1)?;
    unsafe { sim.launch(1, RawStream::LEGACY, "far", &[Access::write(memory, 1)], |_| {}) }?;
    assert_eq!(status(sim.synchronize(1)), Status::ILLEGAL_ADDRESS);
    unsafe { sim.free(0, Device, memory) }?;
    assert_eq!(kinds(&sim.finish()), [ReportKind::OutOfBounds]);
    Ok(())
}

#[test]
fn a_closure_that_never_runs_may_use_the_simulator_as_it_is_dropped() {
    let sim = Sim::builder().schedule(Schedule::Manual).build();
    let launch = |sim: &Sim| {
        let (hold, token) = (sim.hold(0, RawStream::PER_THREAD), std::sync::Arc::new(()));
        let alive = std::sync::Arc::downgrade(&token);
        _ = unsafe { sim.launch(0, RawStream::LEGACY, "owner", &[], move |_| drop((hold, token))) };
        move || alive.strong_count() > 0
    };
    let skipped = launch(&sim);
    sim.poison(0, Status::UNKNOWN);
    let refused = launch(&sim);
    assert!(skipped() && !refused());
    assert!(sim.finish().is_empty() && !skipped());

    let sim = Sim::builder().schedule(Schedule::Manual).build();
    let discarded = launch(&sim);
    drop(sim);
    assert!(!discarded());
}
