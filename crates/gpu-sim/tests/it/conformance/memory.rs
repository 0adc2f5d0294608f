use gpu_sys::MemoryKind::{Device, Managed, Pinned};
use gpu_sys::{Advice, Location, Status};

use crate::rig::{MIB, Outcome, Rig, pattern, status};

on_both!(
    allocations_are_aligned_and_apart,
    copies_between_all_kinds,
    fills_and_copies_parts,
    the_host_can_use_pinned_and_managed_memory,
    empty_work_changes_nothing,
    a_wait_orders_bytes,
    hints_keep_the_contents,
    rejects_empty_allocations,
    rejects_more_than_the_device_has,
    rejects_work_past_the_end_of_an_allocation,
    rejects_hints_on_device_memory,
);

fn allocations_are_aligned_and_apart(rig: &Rig) -> Outcome {
    let mut ranges = Vec::new();
    for kind in [Device, Pinned, Managed] {
        for bytes in [1, 255, 257, 4097, 3 * MIB] {
            let address = rig.memory(kind, bytes);
            assert!(address != 0 && address.is_multiple_of(256), "{kind}: {address:#x}");
            ranges.push((address, address + bytes as u64));
        }
    }
    ranges.sort_unstable();
    assert!(ranges.windows(2).all(|pair| pair[0].1 <= pair[1].0));
    Ok(())
}

fn copies_between_all_kinds(rig: &Rig) -> Outcome {
    let (stream, bytes) = (rig.stream(), pattern(200_001));
    for from in [Device, Pinned, Managed] {
        for to in [Device, Pinned, Managed] {
            let (source, target) = (rig.memory(from, bytes.len()), rig.memory(to, bytes.len()));
            rig.write(source, &bytes, stream);
            unsafe { rig.copy(0, target, source, bytes.len(), stream) }?;
            assert!(rig.read(target, bytes.len(), stream) == bytes, "{from} to {to}");
        }
    }
    assert!(rig.read(bytes.as_ptr() as u64, bytes.len(), stream) == bytes);
    Ok(())
}

fn fills_and_copies_parts(rig: &Rig) -> Outcome {
    let stream = rig.stream();
    for kind in [Device, Pinned, Managed] {
        let (memory, mut expected) = (rig.memory(kind, 1000), pattern(1000));
        rig.write(memory, &expected, stream);
        unsafe {
            rig.fill(0, memory + 3, 7, 101, stream)?;
            rig.stream_synchronize(0, stream)?;
            rig.copy(0, memory + 501, memory + 50, 333, stream)?;
            rig.stream_synchronize(0, stream)?;
        }
        expected[3..104].fill(7);
        expected.copy_within(50..383, 501);
        assert_eq!(rig.read(memory, 1000, stream), expected, "{kind}");
    }
    Ok(())
}

fn the_host_can_use_pinned_and_managed_memory(rig: &Rig) -> Outcome {
    let (stream, device) = (rig.stream(), rig.memory(Device, 4));
    for kind in [Pinned, Managed] {
        let memory = rig.memory(kind, 8);
        unsafe {
            (memory as *mut [u8; 8]).write([1, 2, 3, 4, 0, 0, 0, 0]);
            rig.copy(0, device, memory, 4, stream)?;
            rig.copy(0, memory + 4, device, 4, stream)?;
            rig.stream_synchronize(0, stream)?;
            assert_eq!((memory as *const [u8; 8]).read(), [1, 2, 3, 4, 1, 2, 3, 4]);
        }
    }
    Ok(())
}

fn empty_work_changes_nothing(rig: &Rig) -> Outcome {
    let (stream, memory) = (rig.stream(), rig.memory(Device, 2));
    rig.write(memory, &[1, 2], stream);
    unsafe {
        rig.fill(0, memory, 9, 0, stream)?;
        rig.copy(0, memory, memory + 1, 0, stream)?;
    }
    assert_eq!(rig.read(memory, 2, stream), [1, 2]);
    Ok(())
}

fn a_wait_orders_bytes(rig: &Rig) -> Outcome {
    let (writer, reader, memory) = (rig.stream(), rig.stream(), rig.memory(Device, 64 * MIB));
    for value in 1..=8 {
        unsafe { rig.fill(0, memory, value, 64 * MIB, writer) }?;
    }
    rig.fence(writer, reader);
    assert_eq!(rig.read(memory + 64 * MIB as u64 - 16, 16, reader), [8; 16]);
    Ok(())
}

fn hints_keep_the_contents(rig: &Rig) -> Outcome {
    let (stream, memory, bytes) = (rig.stream(), rig.memory(Managed, MIB), pattern(MIB));
    rig.write(memory, &bytes, stream);
    for place in [Location::Device(0), Location::Host] {
        for advice in [
            Advice::ReadMostly(true),
            Advice::ReadMostly(false),
            Advice::PreferredLocation(Some(place)),
            Advice::PreferredLocation(None),
            Advice::AccessedBy(place),
            Advice::NotAccessedBy(place),
        ] {
            unsafe { rig.advise(0, memory, MIB, advice) }?;
        }
        unsafe { rig.prefetch(0, memory, MIB, place, stream) }?;
        assert!(rig.read(memory, MIB, stream) == bytes);
    }
    Ok(())
}

fn rejects_empty_allocations(rig: &Rig) -> Outcome {
    assert_eq!(status(rig.allocate(0, Device, 0)), Status::INVALID_VALUE);
    assert_eq!(status(rig.allocate(0, Managed, 0)), Status::INVALID_VALUE);
    Ok(())
}

fn rejects_more_than_the_device_has(rig: &Rig) -> Outcome {
    let error = rig.allocate(0, Device, 4 * rig.memory_info(0)?.1).unwrap_err();
    assert_eq!((error.call, error.status), ("cuMemAlloc_v2", Status::OUT_OF_MEMORY));
    // The error is not sticky.
    assert_ne!(rig.memory(Device, MIB), 0);
    Ok(())
}

fn rejects_work_past_the_end_of_an_allocation(rig: &Rig) -> Outcome {
    let stream = rig.stream();
    let (large, small) = (rig.memory(Device, 4 * MIB), rig.memory(Device, 2 * MIB));
    unsafe {
        rig.fill(0, large, 1, 4 * MIB, stream)?;
        rig.fill(0, small, 2, 2 * MIB, stream)?;
        assert_eq!(status(rig.copy(0, small, large, 4 * MIB, stream)), Status::INVALID_VALUE);
        assert_eq!(status(rig.copy(0, large, small, 4 * MIB, stream)), Status::INVALID_VALUE);
        assert_eq!(status(rig.fill(0, small, 3, 4 * MIB, stream)), Status::INVALID_VALUE);
    }
    assert_eq!([rig.read(large, 1, stream), rig.read(small, 1, stream)], [[1], [2]]);
    Ok(())
}

fn rejects_hints_on_device_memory(rig: &Rig) -> Outcome {
    let (stream, memory) = (rig.stream(), rig.memory(Device, MIB));
    let advised = unsafe { rig.advise(0, memory, MIB, Advice::ReadMostly(true)) };
    let prefetched = unsafe { rig.prefetch(0, memory, MIB, Location::Host, stream) };
    assert_eq!([status(advised), status(prefetched)], [Status::INVALID_VALUE; 2]);
    Ok(())
}
