use gpu_sys::{EventFlags, MemoryKind, RawStream, Status, Version};

use crate::rig::{MIB, Outcome, Rig, pattern, status};

on_both!(describes_itself, has_one_context, reports_its_memory, rejects_a_missing_device);
on_both!(names_the_device_of_a_stream, an_event_on_an_idle_stream_completes_beside_a_busy_one);
on_both!(two_gpus: waits_and_copies_across_devices, rejects_an_event_of_another_device);
on_both!(two_gpus: names_the_device_of_another_devices_stream);

fn describes_itself(rig: &Rig) -> Outcome {
    assert!(["sim", "cuda"].contains(&rig.name()));
    assert_eq!(rig.wants_annotations(), rig.name() == "sim");
    assert!(rig.version() >= Version::new(12, 0));
    assert!(rig.device_count() >= 1);
    let device = rig.properties(0)?;
    assert!(!device.name.is_empty() && device.sm_count > 0);
    assert!(device.compute_capability >= (5, 0).into());
    assert_eq!(device.driver_version, rig.version());
    assert_eq!((device.warp_size, device.max_threads_per_block), (32, 1024));
    assert_eq!(device.max_block, [1024, 1024, 64]);
    assert_eq!(device.max_grid, [i32::MAX as u32, 65535, 65535]);
    assert_eq!(device.shared_memory_per_block, 48 << 10);
    Ok(())
}

fn has_one_context(rig: &Rig) -> Outcome {
    let (context, driver) = (rig.context(0)?, &rig.driver);
    assert_ne!(context.0, 0);
    assert!(rig.context_is_active(0)?);
    assert_eq!(std::thread::scope(|s| s.spawn(|| driver.context(0)).join().unwrap())?, context);
    Ok(())
}

fn reports_its_memory(rig: &Rig) -> Outcome {
    rig.memory(MemoryKind::Device, 64 * MIB);
    let (free, total) = rig.memory_info(0)?;
    assert!(free > 0 && free <= total - 64 * MIB, "{free} of {total}");
    assert_eq!(total, rig.properties(0)?.total_memory);
    Ok(())
}

fn rejects_a_missing_device(rig: &Rig) -> Outcome {
    let missing = rig.device_count();
    let statuses = [
        status(rig.properties(missing)),
        status(rig.context(missing)),
        status(rig.context_is_active(missing)),
        status(rig.device_uuid(missing)),
        status(unsafe { rig.stream_device(missing, RawStream::LEGACY) }),
        status(rig.memory_info(missing)),
        status(rig.synchronize(missing)),
        status(rig.stream_priorities(missing)),
        status(rig.stream_create(missing, 0)),
        status(rig.event_create(missing, EventFlags::NONE)),
        status(rig.allocate(missing, MemoryKind::Device, 1)),
        status(rig.pool_create(missing)),
        status(rig.page_granularity(missing)),
        status(rig.reserve(missing, 2 * MIB)),
        status(rig.page_create(missing, 2 * MIB)),
    ];
    assert_eq!(statuses, [Status::INVALID_DEVICE; 15]);
    Ok(())
}

fn waits_and_copies_across_devices(rig: &Rig) -> Outcome {
    let (near, far, bytes) = (rig.stream(), rig.stream_on(1), pattern(4096));
    let here = rig.memory(MemoryKind::Device, 4096);
    let there = rig.allocate(1, MemoryKind::Device, 4096)?;
    let mut back = vec![0u8; 4096];
    assert_ne!(rig.context(0)?, rig.context(1)?);
    unsafe {
        rig.copy(0, here, bytes.as_ptr() as u64, 4096, near)?;
        rig.stream_wait(1, far, rig.recorded(near))?;
        rig.copy(1, there, here, 4096, far)?;
        rig.copy(1, back.as_mut_ptr() as u64, there, 4096, far)?;
        rig.stream_synchronize(1, far)?;
        rig.free(1, MemoryKind::Device, there)?;
    }
    assert_eq!(back, bytes);
    Ok(())
}

fn rejects_an_event_of_another_device(rig: &Rig) -> Outcome {
    let (event, far) = (rig.event(EventFlags::NONE), rig.stream_on(1));
    assert_eq!(status(unsafe { rig.event_record(1, event, far) }), Status::INVALID_HANDLE);
    Ok(())
}

fn names_the_device_of_a_stream(rig: &Rig) -> Outcome {
    let (stream, memory) = (rig.stream(), rig.memory(MemoryKind::Device, 1));
    unsafe {
        for stream in [stream, RawStream::NULL, RawStream::LEGACY, RawStream::PER_THREAD] {
            assert_eq!(rig.stream_device(0, stream)?, 0);
        }
        rig.capture_begin(0, stream)?;
        rig.fill(0, memory, 1, 1, stream)?;
        let during_capture = rig.stream_device(0, stream);
        rig.graph_destroy(0, rig.capture_end(0, stream)?)?;
        assert_eq!(during_capture?, 0);
    }
    Ok(())
}

fn names_the_device_of_another_devices_stream(rig: &Rig) -> Outcome {
    let (near, far) = (rig.stream(), rig.stream_on(1));
    let asked = [(0, far), (1, near), (1, RawStream::NULL)];
    let owners = asked.map(|(device, stream)| unsafe { rig.stream_device(device, stream) });
    assert_eq!(owners, [Ok(1), Ok(0), Ok(1)]);
    Ok(())
}

/// CUDA may take some microseconds over it.
fn an_event_on_an_idle_stream_completes_beside_a_busy_one(rig: &Rig) -> Outcome {
    let (idle, busy, event) = (rig.stream(), rig.stream(), rig.event(EventFlags::NONE));
    let _stall = rig.stall(busy);
    unsafe {
        rig.event_record(0, event, idle)?;
        rig.event_synchronize(0, event)?;
        assert!(!rig.stream_query(0, busy)?);
    }
    Ok(())
}
