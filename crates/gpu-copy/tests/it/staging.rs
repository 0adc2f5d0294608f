use std::thread;

use gpu_copy::{Copier, Device, Heap, to_vec, upload};
use gpu_testkit::{Rig, Schedule, on_both};

use crate::world::{World, assert_same, noise, quick, small_ring};

on_both! {
    fn a_stalled_stream_that_holds_the_whole_ring_holds_up_no_other(rig) {
        let (World { stream, memory, .. }, [stalled], copier) = (&World::new(rig)?, rig.streams(), small_ring());
        let (first, second) = (noise(256 << 10, 1), noise(300_001, 2));
        let (mut one, mut other) = (memory.alloc(first.len(), &stalled)?, memory.alloc(second.len(), stream)?);
        // The ring must be whole before the stall. Its finished uses must not come to wait behind the new ones.
        while copier.staging_bytes(rig.device())? < first.len() {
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

    fn a_small_upload_on_each_of_many_busy_streams_does_not_block(rig) {
        let (World { stream: gate, memory, .. }, streams) = (&World::new(rig)?, rig.streams::<64>());
        gpu_copy::prepare(rig.device())?;
        // Some devices get large copies directly, and those block.
        let properties = rig.device().properties();
        let largest = if properties.integrated || properties.host_page_tables { 256 << 10 } else { 300_000 };
        for len in [100, 16 << 10, 64 << 10, largest] {
            let (bytes, mut buffers) = (noise(len + 64, 7), Vec::new());
            for stream in &streams {
                buffers.push(memory.alloc::<u8>(len, stream)?);
            }
            let stall = rig.stall(gate);
            for (at, (buffer, stream)) in buffers.iter_mut().zip(&streams).enumerate() {
                stream.wait_for(gate)?;
                assert!(!gpu_copy::copy(&bytes[at..][..len], buffer, stream)?.is_complete()?, "stream {at}");
            }
            drop(stall);
            for (at, buffer) in buffers.iter().enumerate() {
                assert_same(&to_vec(buffer, gate)?, &bytes[at..][..len], (at, len));
            }
        }
    }

    fn a_crowd_of_threads_gets_through_a_small_ring(rig) {
        let (World { memory, .. }, copier, streams) = (&World::new(rig)?, &small_ring(), rig.streams::<24>());
        thread::scope(|scope| {
            for (seed, stream) in (0..).zip(&streams) {
                scope.spawn(move || {
                    let bytes = noise(270_000, seed);
                    let buffer = copier.upload(memory, &bytes, stream).unwrap();
                    assert_same(&copier.to_vec(&buffer, stream).unwrap(), &bytes, seed);
                });
            }
        });
        assert!(copier.staging_bytes(rig.device())? <= 256 << 10);
    }

    fn after_prepare_a_first_batch_does_not_wait_for_another_stream(rig) {
        let (World { stream, memory, .. }, [busy], copier) = (&World::new(rig)?, rig.streams(), Copier::builder().build());
        let (bytes, mut buffer) = (noise(9 << 20, 8), memory.alloc::<u8>(9 << 20, stream)?);
        copier.prepare(rig.device())?;
        assert_eq!(copier.staging_bytes(rig.device())?, 64 << 20);
        let slow_calls = || rig.sim().map(|sim| ["allocate", "host_register", "module_load"].map(|call| sim.calls_to(call)));
        let (before, _stall) = (slow_calls(), rig.stall(&busy));
        copier.copy(&bytes, &mut buffer, stream)?;
        let parts = [0, 2, 4].map(|at| gpu_copy::Part { from: at, to: at, len: 1 });
        copier.copy_batch(&bytes, &mut buffer, &parts, stream)?.synchronize()?;
        assert!(!busy.is_idle()? && slow_calls() == before);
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
        assert_eq!(sim.calls_to("allocate"), 1);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn the_ring_is_registered_memory_where_that_is_quicker() {
    Rig::on_sim(quick().configure(|_, device| device.fast_host_register = true), |rig| {
        let (World { stream, memory, .. }, bytes) = (&World::new(rig)?, noise(5 << 20, 9));
        assert_same(&to_vec(&upload(memory, &bytes, stream)?, stream)?, &bytes, "registered");
        let segments = Copier::new().staging_bytes(rig.device())? as u64 >> 22;
        let counts = ["host_register", "allocate"].map(|call| rig.sim().unwrap().calls_to(call));
        assert!(segments > 0 && counts == [segments, 0], "{segments}, {counts:?}");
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
        assert!(gpu_copy::prepare(rig.device()).unwrap_err().is_out_of_memory());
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
