use gpu_sys::{MemoryKind, Pitched, RawStream, Status, Version};

use crate::rig::{Outcome, Rig, pattern, status};

on_both!(
    a_pitched_copy_leaves_the_gaps_alone,
    a_batch_moves_every_range,
    a_pattern_fills_whole_elements,
    registered_memory_is_reached_at_its_own_address,
    rejects_a_pitch_below_the_width,
    rejects_a_batch_on_the_legacy_stream,
    rejects_registering_twice,
);
on_both!(two_gpus: rejects_enabling_a_peer_twice);

fn a_pitched_copy_leaves_the_gaps_alone(rig: &Rig) -> Outcome {
    let (stream, memory) = (rig.stream(), rig.memory(MemoryKind::Device, 32));
    rig.write(memory, &Vec::from_iter(0..32), stream);
    let (to, from) =
        (Pitched { address: memory + 21, pitch: 3 }, Pitched { address: memory, pitch: 7 });
    unsafe { rig.copy_2d(0, to, from, 2, 3, stream) }?;
    assert_eq!(rig.read(memory + 20, 10, stream), [20, 0, 1, 23, 7, 8, 26, 14, 15, 29]);
    Ok(())
}

fn a_batch_moves_every_range(rig: &Rig) -> Outcome {
    let (stream, at) = (rig.stream(), rig.memory(MemoryKind::Device, 16));
    rig.write(at, &Vec::from_iter(0..16), stream);
    let queued = unsafe { rig.copy_batch(0, &[at + 13, at + 9], &[at, at + 5], &[3, 1], stream) };
    if rig.version() < Version::new(12, 8) {
        assert_eq!(status(queued), Status::NOT_SUPPORTED);
        return Ok(());
    }
    assert_eq!(rig.read(at + 8, 8, stream), [8, 5, 10, 11, 12, 0, 1, 2]);
    queued
}

fn a_pattern_fills_whole_elements(rig: &Rig) -> Outcome {
    let (stream, at) = (rig.stream(), rig.memory(MemoryKind::Device, 12));
    unsafe {
        rig.fill_pattern(0, at, &[1, 2, 3, 4], 3, stream)?;
        rig.fill_pattern(0, at + 2, &[8, 9], 3, stream)?;
    }
    assert_eq!(rig.read(at, 12, stream), [1, 2, 8, 9, 8, 9, 8, 9, 1, 2, 3, 4]);
    Ok(())
}

fn registered_memory_is_reached_at_its_own_address(rig: &Rig) -> Outcome {
    let (stream, mut bytes) = (rig.stream(), pattern(10_000));
    let at = bytes.as_mut_ptr() as u64 + 3;
    unsafe {
        rig.host_register(0, at, 9001)?;
        rig.fill(0, at, 7, 9001, stream)?;
        rig.stream_synchronize(0, stream)?;
        rig.host_unregister(0, at)?;
    }
    let mut expected = pattern(10_000);
    expected[3..9004].fill(7);
    assert_eq!(bytes, expected);
    Ok(())
}

fn rejects_a_pitch_below_the_width(rig: &Rig) -> Outcome {
    let (stream, at) = (rig.stream(), rig.memory(MemoryKind::Device, 64));
    let (to, from) = (Pitched { address: at + 32, pitch: 3 }, Pitched { address: at, pitch: 4 });
    assert_eq!(status(unsafe { rig.copy_2d(0, to, from, 4, 2, stream) }), Status::INVALID_VALUE);
    Ok(())
}

fn rejects_a_batch_on_the_legacy_stream(rig: &Rig) -> Outcome {
    let at = rig.memory(MemoryKind::Device, 16);
    assert!(unsafe { rig.copy_batch(0, &[at + 8], &[at], &[8], RawStream::LEGACY) }.is_err());
    Ok(())
}

fn rejects_registering_twice(rig: &Rig) -> Outcome {
    let mut bytes = pattern(8192);
    let at = bytes.as_mut_ptr() as u64;
    unsafe {
        rig.host_register(0, at, 8192)?;
        assert_eq!(status(rig.host_register(0, at, 8192)), Status::HOST_MEMORY_ALREADY_REGISTERED);
        rig.host_unregister(0, at)
    }
}

fn rejects_enabling_a_peer_twice(rig: &Rig) -> Outcome {
    assert!(!rig.peer_possible(0, 0)?);
    let first = status(rig.peer_enable(0, 1));
    if rig.peer_possible(0, 1)? {
        assert_eq!(status(rig.peer_enable(0, 1)), Status::PEER_ACCESS_ALREADY_ENABLED);
    } else {
        assert_eq!(first, Status::PEER_ACCESS_UNSUPPORTED);
    }
    Ok(())
}
