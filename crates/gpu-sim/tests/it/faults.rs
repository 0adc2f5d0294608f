//! Injected failures and missing abilities.

use gpu_sim::MemoryKind::{Device, Managed, Pinned};
use gpu_sim::{Capability, Driver, RawStream, Schedule, Sim, Status};
use gpu_sys::{EventFlags, Version};

use crate::rig::{MIB, Outcome, Rig, kinds, status};

#[test]
fn counts_calls_by_method() {
    let rig = Rig::sim(Schedule::Manual);
    _ = (rig.name(), rig.version(), rig.device_count(), rig.wants_annotations());
    unsafe { rig.launch(0, RawStream::LEGACY, "idle", &[], |_| {}) }.unwrap();
    assert_eq!(rig.calls(), 0);
    _ = (rig.memory(Device, 1), rig.memory(Pinned, 1), rig.properties(9));
    assert_eq!(rig.calls(), 3);
    assert_eq!(["allocate", "properties", "map"].map(|name| rig.calls_to(name)), [2, 1, 0]);
}

#[test]
#[should_panic = "no counted driver method is named \"mapp\""]
fn a_misspelt_method_cannot_pass_for_zero_calls() {
    Sim::new().calls_to("mapp");
}

#[test]
fn a_planned_call_fails_once_and_does_nothing() -> Outcome {
    let rig = Rig::sim(Schedule::Seeded(0));
    let (stream, memory) = (rig.stream(), rig.memory(Device, 1));
    let free = rig.memory_info(0)?;
    rig.fail_call(1, Status::UNKNOWN);
    rig.fail_call(2, Status::OUT_OF_MEMORY);
    unsafe { rig.fill(0, memory, 1, 1, stream) }?;
    assert_eq!(rig.failed_call(), None);
    let error = unsafe { rig.fill(0, memory, 2, 1, stream) }.unwrap_err();
    assert_eq!((error.call, error.status), ("cuMemsetD8Async", Status::UNKNOWN));
    assert_eq!(rig.failed_call(), Some("fill"));
    assert_eq!(status(rig.allocate(0, Device, MIB)), Status::OUT_OF_MEMORY);
    assert_eq!((rig.read(memory, 1, stream), rig.memory_info(0)?), (vec![1], free));
    assert_eq!(kinds(&rig.end()), []);
    Ok(())
}

#[test]
fn every_source_runs_out_at_the_limit() -> Outcome {
    let rig = Rig::sim(Schedule::Manual);
    let (pool, stream) = (rig.pool_create(0)?, rig.stream());
    rig.out_of_memory_at(4 * MIB);
    _ = (rig.page(2 * MIB), rig.memory(Device, MIB), rig.memory(Pinned, 4 * MIB));
    assert_eq!(rig.memory_info(0)?, (MIB, 80 << 30));
    for bytes in [2 * MIB, usize::MAX - (2 * MIB - 1)] {
        let statuses = [
            status(rig.allocate(0, Device, bytes)),
            status(rig.allocate(0, Pinned, bytes)),
            status(rig.allocate(0, Managed, bytes)),
            status(rig.page_create(0, bytes)),
            status(unsafe { rig.pool_allocate(0, pool, bytes, stream) }),
        ];
        assert_eq!(statuses, [Status::OUT_OF_MEMORY; 5]);
    }
    assert_eq!(status(rig.reserve(0, 1 << 62)), Status::OUT_OF_MEMORY);
    rig.out_of_memory_at(usize::MAX);
    rig.memory(Device, 2 * MIB);
    unsafe { rig.pool_destroy(0, pool) }?;
    assert_eq!(kinds(&rig.end()), []);
    assert_eq!(rig.memory_info(0)?, (80 << 30, 80 << 30));
    Ok(())
}

#[test]
fn memory_returns_only_when_its_last_holder_lets_go() -> Outcome {
    let rig = Rig::sim(Schedule::Manual);
    let used = || rig.memory_info(0).map(|(free, total)| total - free);
    let (address, page) = (rig.reserved(2 * MIB), rig.page_create(0, 2 * MIB)?);
    let (pool, stream) = (rig.pool_create(0)?, rig.stream());
    unsafe {
        rig.map(0, address, 2 * MIB, page)?;
        rig.page_release(0, page)?;
        assert_eq!(used()?, 2 * MIB);
        rig.unmap(0, address, 2 * MIB)?;
        assert_eq!(used()?, 0);

        let (memory, hold) = (rig.pool_allocate(0, pool, 2 * MIB, stream)?, rig.hold(0, stream));
        rig.pool_free(0, memory, stream)?;
        rig.pool_trim(0, pool, 0)?;
        rig.pool_destroy(0, pool)?;
        assert_eq!(used()?, 2 * MIB);
        drop(hold);
        assert_eq!(used()?, 0);
    }
    Ok(())
}

#[test]
fn poison_sticks_to_one_device_and_drops_its_work() -> Outcome {
    let rig = Rig::new(Sim::builder().devices(2).schedule(Schedule::Manual).build());
    let (stream, memory) = (rig.stream(), rig.memory(Pinned, 1));
    unsafe {
        *(memory as *mut u8) = 7;
        rig.fill(0, memory, 1, 1, stream)?;
        rig.stream_wait(1, RawStream::LEGACY, rig.recorded(stream))?;
        rig.poison(0, Status::ECC_UNCORRECTABLE);
        rig.poison(0, Status::UNKNOWN);
        let statuses = [
            status(rig.stream_query(0, stream)),
            status(rig.synchronize(0)),
            status(rig.allocate(0, Device, 1)),
            status(rig.stream_destroy(0, stream)),
        ];
        assert_eq!(statuses, [Status::ECC_UNCORRECTABLE; 4]);
        rig.properties(0)?;
        rig.synchronize(1)?;
        assert_eq!((kinds(&rig.finish()), *(memory as *const u8)), (vec![], 7));
    }
    Ok(())
}

#[test]
fn poison_ends_a_blocked_synchronize() {
    let sim = Sim::new();
    let _hold = sim.hold(0, RawStream::LEGACY);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| sim.synchronize(0));
        while sim.calls() == 0 {
            std::thread::yield_now();
        }
        sim.poison(0, Status::LAUNCH_FAILED);
        assert_eq!(status(waiter.join().unwrap()), Status::LAUNCH_FAILED);
    });
}

#[test]
fn each_capability_can_be_left_out_alone() -> Outcome {
    use Capability::*;
    let all = [VirtualMemory, MemoryPools, ManagedMemory, NewerSymbols];
    for missing in all {
        let sim = Sim::builder().without(missing).build();
        let (device, event) = (sim.properties(0)?, sim.event_create(0, EventFlags::NONE)?);
        let newer = sim.version() > Version::new(12, 0);
        let flags = [device.virtual_memory, device.memory_pools, device.managed_memory, newer];
        assert_eq!(flags, all.map(|capability| capability != missing));
        let statuses = [
            status(sim.page_granularity(0).or(sim.reserve(0, 2 * MIB).map(|_| 0))),
            status(sim.pool_create(0)),
            status(sim.allocate(0, Managed, 1)),
            status(unsafe { sim.event_record_device(0, event) }),
        ];
        let expected = flags.map(|has| if has { Status::SUCCESS } else { Status::NOT_SUPPORTED });
        assert_eq!(statuses, expected);
    }
    Ok(())
}

#[test]
fn a_peer_can_be_granted_access_only_with_the_capability() {
    let two = || Sim::builder().devices(2);
    for (builder, granted) in [(two(), true), (two().without(Capability::PeerAccess), false)] {
        let rig = Rig::new(builder.build());
        let address = rig.window(&[rig.page(2 * MIB)], 2 * MIB);
        assert_eq!(unsafe { rig.grant_access(1, address, 2 * MIB) }.is_ok(), granted);
    }
}
