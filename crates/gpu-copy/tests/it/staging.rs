use std::thread;

use gpu_copy::{Copier, Device, Heap, to_vec, upload};
use gpu_testkit::{Rig, Schedule, on_both};

use crate::world::{World, assert_same, noise, quick, small_ring};

on_both! {
    fn a_stalled_stream_that_holds_the_whole_ring_holds_up_no_other(rig) {
        let (World { stream, memory, .. }, [stalled], copier) = (&World::new(rig)?, rig.streams(), small_ring());
        let (first, second) = (noise(256 << 10, 1), noise(300_001, 2));
        let (mut one, mut other) = (memory.alloc(first.len(), &stalled)?, memory.alloc(second.len(), stream)?);
        // On a GPU, the ring must be whole before the stall.
        while rig.sim().is_none() && copier.staging_bytes(rig.device())? < first.len() {
            let _stall = rig.stall(&stalled);
            copier.copy(&first, &mut one, &stalled)?;
        }
        stalled.synchronize()?;
        let stall = rig.stall(&stalled);
        let held = copier.copy(&first, &mut one, &stalled)?;
        assert_eq!(copier.staging_bytes(rig.device())?, first.len());
        copier.copy(&second, &mut other, stream)?;
        assert_same(&copier.to_vec(&other, stream)?, &second, "beside the stall");
        assert!(!held.is_complete()?);
        drop(stall);
        assert_same(&to_vec(&one, stream)?, &first, "after the stall");
    }

    fn hundreds_of_small_uploads_queue_without_blocking(rig) {
        let World { stream, memory, .. } = &World::new(rig)?;
        let mut buffer = upload(memory, &vec![0u32; 1 << 20], stream)?;
        stream.synchronize()?;
        let stall = rig.stall(stream);
        for at in 0..200 {
            assert!(!gpu_copy::copy(&[at as u32], &mut buffer.view_mut(at..=at)?, stream)?.is_complete()?);
        }
        drop(stall);
        assert_eq!(to_vec(&buffer.view(..200)?, stream)?, Vec::from_iter(0..200));
    }

    fn threads_share_one_ring(rig) {
        let (world, copier, streams) = (World::new(rig)?, small_ring(), rig.streams::<3>());
        thread::scope(|scope| {
            // Two threads have the same stream.
            for (seed, stream) in (0..).zip(streams.iter().chain(&streams[..1])) {
                let (memory, copier) = (&world.memory, &copier);
                scope.spawn(move || {
                    for len in [300_001, 77, 70_000, 200_003] {
                        let buffer = copier.upload(memory, &noise(len, seed), stream).unwrap();
                        assert_same(&copier.to_vec(&buffer, stream).unwrap(), &noise(len, seed), seed);
                    }
                });
            }
        });
        assert!(copier.staging_bytes(rig.device())? <= 256 << 10);
    }
}

/// Whether a round trip of `len` bytes takes any staging memory.
fn is_staged(sim: gpu_testkit::Builder<'_>, len: usize) -> bool {
    let mut staged = false;
    Rig::on_sim(sim, |rig| {
        let ([stream], bytes) = (rig.streams(), noise(len, 3));
        let buffer = upload(&*Heap::new(rig.device())?, &bytes, &stream)?;
        assert_same(&to_vec(&buffer, &stream)?, &bytes, len);
        staged = Copier::new().staging_bytes(rig.device())? > 0;
        Ok(())
    });
    staged
}

#[test]
fn small_copies_and_machines_with_fast_pageable_memory_go_direct() {
    assert!(is_staged(quick(), 1 << 20) && !is_staged(quick(), 1000));
    assert!(!is_staged(quick().configure(|_, device| device.integrated = true), 1 << 20));
    assert!(!is_staged(quick().configure(|_, device| device.host_page_tables = true), 1 << 20));
    // Reaching pageable memory through page faults is not fast.
    assert!(is_staged(
        quick().configure(|_, device| device.pageable_memory_access = true),
        1 << 20
    ));
}

#[test]
fn the_ring_is_reused_by_every_handle_to_a_device() {
    Rig::on_sim(quick(), |rig| {
        let (sim, bytes) = (rig.sim().unwrap(), noise(300_000, 4));
        for _ in 0..30 {
            let device = Device::with_driver(sim.clone(), 0)?;
            let stream = device.stream()?;
            upload(&*Heap::new(&device)?, &bytes, &stream)?.free()?;
        }
        assert_eq!(sim.calls_to("allocate"), 2, "one segment for each chunk");
        Ok(())
    });
}

#[test]
fn copies_work_where_no_memory_can_be_pinned() {
    Rig::on_sim(quick(), |rig| {
        let (World { stream, memory, .. }, bytes) = (&World::new(rig)?, noise(700_001, 5));
        let mut buffer = memory.alloc(bytes.len(), stream)?;
        rig.sim().unwrap().out_of_memory_at(0);
        gpu_copy::copy(&bytes, &mut buffer, stream)?;
        assert_same(&to_vec(&buffer, stream)?, &bytes, "unpinned");
        let error =
            Copier::new().labelled("big").upload(memory, &vec![0u8; 64 << 20], stream).unwrap_err();
        assert!(error.is_out_of_memory() && error.to_string().starts_with("big: "), "{error}");
        Ok(())
    });
}

#[test]
fn an_upload_longer_than_the_ring_waits_for_its_own_chunks_and_not_for_the_stream() {
    Rig::on_sim(quick().schedule(Schedule::Manual), |rig| {
        let (World { stream, memory, .. }, copier) = (&World::new(rig)?, small_ring());
        let buffer = copier.upload(memory, &noise(1 << 20, 6), stream)?;
        assert_eq!(rig.sim().unwrap().calls_to("stream_synchronize"), 0);
        assert_same(&to_vec(&buffer, stream)?, &noise(1 << 20, 6), "long");
        Ok(())
    });
}
