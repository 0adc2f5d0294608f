//! Bugs that the driver's own calls show.

use gpu_sim::MemoryKind::{Device, Managed, Pinned};
use gpu_sim::ReportKind::*;
use gpu_sim::{Access, Driver, Schedule, Sim, Status};
use gpu_sys::EventFlags;

use super::finds;
use crate::rig::{MIB, Outcome, Rig, kinds, status};

#[test]
fn use_after_a_driver_free() {
    for (kind, bytes) in [(Device, 64), (Pinned, 64), (Managed, 1024 * MIB)] {
        finds(UseAfterFree, |rig, mended| unsafe {
            let (stream, live, dead) =
                (rig.stream(), rig.memory(Pinned, 64), rig.allocate(0, kind, bytes)?);
            rig.free(0, kind, dead)?;
            let result = rig.copy(0, if mended { live + 32 } else { dead }, live, 32, stream);
            assert_eq!(result.is_ok(), mended);
            result
        });
    }
}

#[test]
fn use_after_a_queued_pool_free() {
    finds(UseAfterFree, |rig, mended| unsafe {
        let (pool, stream) = (rig.pool_create(0)?, rig.stream());
        let (memory, _hold) = (rig.pool_allocate(0, pool, 64, stream)?, rig.hold(0, stream));
        rig.fill(0, memory, 1, 64, stream)?;
        rig.pool_free(0, memory, stream)?;
        rig.pool_destroy(0, pool)?;
        if mended { Ok(()) } else { rig.fill(0, memory, 2, 64, stream) }
    });
}

#[test]
fn a_free_under_queued_work() {
    finds(FreeInFlight, |rig, mended| unsafe {
        let (stream, memory) = (rig.stream(), rig.allocate(0, Device, 64)?);
        rig.fill(0, memory, 1, 64, stream)?;
        if mended {
            rig.stream_synchronize(0, stream)?;
        }
        rig.free(0, Device, memory)?;
        // The free waits, as the real one does, so the context survives.
        rig.synchronize(0).unwrap();
        Ok(())
    });
}

#[test]
fn a_pool_free_on_the_wrong_stream() {
    finds(FreeInFlight, |rig, mended| unsafe {
        let (pool, user, other) = (rig.pool_create(0)?, rig.stream(), rig.stream());
        let memory = rig.pool_allocate(0, pool, 64, user)?;
        rig.fill(0, memory, 1, 64, user)?;
        rig.pool_free(0, memory, if mended { user } else { other })?;
        rig.pool_destroy(0, pool)
    });
}

#[test]
fn an_unmap_endangers_only_work_on_its_own_addresses() {
    finds(UnmapInFlight, |rig, mended| unsafe {
        let (stream, page, second) = (rig.stream(), rig.page(2 * MIB), rig.reserved(2 * MIB));
        let main = rig.window(&[page], 2 * MIB);
        rig.map(0, second, 2 * MIB, page)?;
        rig.grant_access(0, second, 2 * MIB)?;
        rig.fill(0, second, 1, 64, stream)?;
        if mended {
            rig.stream_synchronize(0, stream)?;
        }
        rig.fill(0, main, 2, 64, stream)?;
        rig.unmap(0, second, 2 * MIB)
    });
}

#[test]
fn work_whose_mapping_was_replaced_faults_and_writes_nothing() -> Outcome {
    let rig = Rig::sim(Schedule::Manual);
    let (stream, result) = (rig.stream(), rig.memory(Pinned, 1));
    let address = rig.window(&[rig.page(2 * MIB)], 2 * MIB);
    unsafe {
        *(result as *mut u8) = 7;
        rig.fill(0, address, 1, 1, stream)?;
        rig.copy(0, result, address, 1, stream)?;
        rig.unmap(0, address, 2 * MIB)?;
        rig.map(0, address, 2 * MIB, rig.page(2 * MIB))?;
        assert_eq!(status(rig.synchronize(0)), Status::ILLEGAL_ADDRESS);
        assert_eq!(kinds(&rig.end()), [UnmapInFlight]);
        assert_eq!(*(result as *const u8), 7);
    }
    Ok(())
}

#[test]
fn a_mapping_needs_access_granted() {
    finds(OutOfBounds, |rig, mended| unsafe {
        let address = rig.reserved(2 * MIB);
        rig.map(0, address, 2 * MIB, rig.page(2 * MIB))?;
        rig.at_end(move |driver| driver.unmap(0, address, 2 * MIB));
        if mended {
            rig.grant_access(0, address, 2 * MIB)?;
        }
        rig.fill(0, address, 1, 64, rig.stream())
    });
}

#[test]
fn a_kernel_past_its_allocation_does_not_run() {
    finds(OutOfBounds, |rig, mended| unsafe {
        let access = Access::write(rig.memory(Device, 64), if mended { 64 } else { 65 });
        rig.launch(0, rig.stream(), "write", &[access], move |_| assert!(mended))?;
        let expected = if mended { Status::SUCCESS } else { Status::ILLEGAL_ADDRESS };
        assert_eq!(status(rig.synchronize(0)), expected);
        Ok(())
    });
}

#[test]
fn wild_ranges_are_refused() {
    let rig = Rig::sim(Schedule::Manual);
    let (stream, device, pinned) = (rig.stream(), rig.memory(Device, 64), rig.memory(Pinned, 64));
    let wild = [(0, 8), (u64::MAX, 8), (device, usize::MAX), (pinned - 1, 8), (4096, usize::MAX)];
    for (to, bytes) in wild {
        let result =
            unsafe { rig.fill(0, to, 0, bytes, stream).or(rig.copy(0, to, pinned, bytes, stream)) };
        assert_eq!(status(result), Status::INVALID_VALUE, "{bytes} at {to:#x}");
    }
    assert_eq!(kinds(&rig.end()), [OutOfBounds; 10]);
}

#[test]
fn fresh_device_memory_is_uninitialised_and_not_zero() {
    finds(UninitializedRead, |rig, mended| {
        let (stream, memory) = (rig.stream(), rig.memory(Device, 2));
        rig.write(memory, if mended { &[1, 1] } else { &[1] }, stream);
        assert!(!rig.read(memory, 2, stream).contains(&0));
        Ok(())
    });
}

#[test]
fn a_driver_call_in_a_host_function() {
    finds(CallInHostFunction, |rig, mended| {
        let (sim, (answer, answered)) = (rig.driver.clone(), std::sync::mpsc::channel());
        rig.call(rig.stream(), move || {
            // It would wait for itself.
            _ = answer.send(if mended {
                Status::NOT_PERMITTED
            } else {
                status(sim.synchronize(0))
            });
        });
        rig.synchronize(0).map(|()| assert_eq!(answered.recv(), Ok(Status::NOT_PERMITTED)))
    });
}

#[test]
fn a_kernel_that_panics() {
    finds(KernelPanic, |rig, mended| unsafe {
        rig.launch(0, rig.stream(), "check", &[], move |_| assert!(mended))
    });
}

type Release = Box<dyn Fn(&Sim) -> Outcome>;

/// Each makes one resource and returns the way to free it.
const RESOURCES: [fn(&Rig<Sim>) -> Release; 8] = [
    |rig| with(rig.stream_create(0, 0).unwrap(), |sim, it| unsafe { sim.stream_destroy(0, it) }),
    |rig| {
        let event = rig.event_create(0, EventFlags::NONE).unwrap();
        with(event, |sim, it| unsafe { sim.event_destroy(0, it) })
    },
    |rig| with(rig.allocate(0, Device, 1).unwrap(), |sim, it| unsafe { sim.free(0, Device, it) }),
    |rig| with(rig.allocate(0, Pinned, 1).unwrap(), |sim, it| unsafe { sim.free(0, Pinned, it) }),
    |rig| with(rig.pool_create(0).unwrap(), |sim, it| unsafe { sim.pool_destroy(0, it) }),
    |rig| with(rig.page_create(0, 2 * MIB).unwrap(), |sim, it| unsafe { sim.page_release(0, it) }),
    |rig| with(rig.reserve(0, 2 * MIB).unwrap(), |s, it| unsafe { s.unreserve(0, it, 2 * MIB) }),
    |rig| unsafe {
        let (pool, stream) = (rig.pool_create(0).unwrap(), rig.stream());
        rig.at_end(move |driver| driver.pool_destroy(0, pool));
        let memory = rig.pool_allocate(0, pool, 1, stream).unwrap();
        with((memory, stream), |sim, (memory, stream)| sim.pool_free(0, memory, stream))
    },
];

fn with<T: Copy + 'static>(resource: T, release: fn(&Sim, T) -> Outcome) -> Release {
    Box::new(move |sim| release(sim, resource))
}

#[test]
fn each_resource_is_freed_exactly_once() {
    for make in RESOURCES {
        for (kind, times) in [(Leak, 0), (InvalidHandle, 2)] {
            finds(kind, |rig, mended| {
                let release = make(rig);
                (0..if mended { 1 } else { times }).try_for_each(|_| release(rig))
            });
        }
    }
}

#[test]
fn a_resource_whose_release_was_made_to_fail_is_no_leak() {
    for make in RESOURCES {
        let rig = Rig::sim(Schedule::Manual);
        let release = make(&rig);
        rig.fail_call(0, Status::UNKNOWN);
        assert_eq!(status(release(&rig)), Status::UNKNOWN);
        assert_eq!(kinds(&rig.end()), []);
    }
}

#[test]
fn a_failed_unmap_excuses_its_mapping_page_and_reservation() -> Outcome {
    let sim = Sim::new();
    let (address, page) = (sim.reserve(0, 2 * MIB)?, sim.page_create(0, 2 * MIB)?);
    unsafe { sim.map(0, address, 2 * MIB, page) }?;
    assert_eq!(kinds(&sim.finish()), [Leak; 3]);
    sim.fail_call(0, Status::UNKNOWN);
    assert!(unsafe { sim.unmap(0, address, 2 * MIB) }.is_err());
    assert_eq!(kinds(&sim.finish()), []);
    Ok(())
}
