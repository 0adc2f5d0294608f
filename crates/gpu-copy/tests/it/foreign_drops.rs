//! Memory that is dropped or given back while another library is capturing.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use gpu_alloc::{Buffered, DriverPool};
use gpu_copy::*;
use gpu_core::sys::CaptureMode;
use gpu_sim::{Sim, Status};
use gpu_testkit::{ForeignCapture, Outcome, Rig, on_both};

use crate::foreign_capture::{capturable, refusal};
use crate::world::{World, quick};

fn allocators(device: &Device) -> Result<[Memory; 5]> {
    let (heap, pool, direct) =
        (Heap::new(device)?, DriverPool::new(device)?, Direct::device(device)?);
    let (cache, limited) =
        (Buffered::new(&*Direct::device(device)?), Heap::new(device)?.limit(1 << 30));
    Ok([heap.into(), pool.into(), direct.into(), cache.into(), limited])
}

/// Drops, inside a capture on `stream`: buffers that it has written, read or never met, and then their
/// allocators.
fn drop_everything(rig: &Rig, stream: &Stream, mode: CaptureMode) -> Outcome {
    let ([other], memories) = (&rig.streams(), allocators(rig.device())?);
    let mut buffers = Vec::new();
    for memory in &memories {
        let [at_home, mut moved, read, apart] =
            [stream, other, other, other].map(|home| memory.zeroed::<u8>(64, home));
        moved.iter_mut().try_for_each(|moved| moved.fill_bytes(1, stream))?;
        read.iter().try_for_each(|read| read.read_on(stream).map(drop))?;
        buffers.extend([at_home?, moved?, read?, apart?]);
    }
    let (mut pinned, apart) = (pin(vec![0u8; 64], stream)?, pin(vec![0u8; 64], other)?);
    let copier = Copier::builder().threads(1).build();
    copier.copy(&buffers[0], &mut pinned, stream)?;
    copier.copy_batch(
        &[1; 8],
        &mut buffers[0],
        &[Part { from: 0, to: 0, len: 1 }, Part { from: 4, to: 2, len: 1 }],
        stream,
    )?;
    let graph = stream.capture(|stream| memories[0].zeroed::<u8>(64, stream).map(drop))?.0;
    graph.replay()?;

    let capture = ForeignCapture::begin(stream, mode)?;
    drop((buffers, pinned, apart, graph, copier));
    drop(memories);
    assert!(capture.end()?, "something was captured on {stream:?} in {mode:?}");
    Ok(stream.synchronize()?)
}

on_both! {
    /// The simulator's checker finds what leaks, and what is freed early.
    fn a_drop_of_any_owner_leaves_the_capture_empty_and_valid(rig) {
        for stream in &capturable(rig) {
            ForeignCapture::MODES.into_iter().try_for_each(|mode| drop_everything(rig, stream, mode))?;
        }
    }

    fn the_last_buffer_of_an_allocator_that_has_gone_can_be_dropped(rig) {
        let [stream] = &rig.streams();
        for memory in allocators(rig.device())? {
            let last = memory.zeroed::<u8>(64, stream)?;
            drop(memory);
            let capture = ForeignCapture::begin(stream, CaptureMode::Global)?;
            drop(last);
            assert!(capture.end()?);
            stream.synchronize()?;
        }
    }

    fn a_deferred_free_is_neither_early_nor_lost(rig) {
        let [stream, reader] = &rig.streams();
        for memory in &allocators(rig.device())? {
            let (x, mut seen) = (upload(memory, &[7u8; 64], stream)?, memory.zeroed(64, reader)?);
            rig.delay(reader);
            copy(&x, &mut seen, reader)?;
            let capture = ForeignCapture::begin(reader, CaptureMode::Relaxed)?;
            x.free()?;
            assert_eq!(memory.usage()?.live, 128);
            let next = memory.zeroed::<u8>(64, stream)?;
            assert!(capture.end()?);
            drop(next);
            assert_eq!((memory.usage()?.live, to_vec(&seen, reader)?), (64, vec![7; 64]));
        }
    }

    fn another_threads_look_at_the_usage_frees_nothing_but_its_trim_does(rig) {
        let ([stream], pool) = (&rig.streams(), DriverPool::new(rig.device())?);
        let x = pool.zeroed::<u8>(64, stream)?;
        let capture = ForeignCapture::begin(stream, CaptureMode::Relaxed)?;
        drop(x);
        assert!(capture.end()?);
        let look = || [pool.usage(), pool.trim().and_then(|_| pool.usage())].map(|usage| usage.unwrap().live);
        assert_eq!(thread::scope(|scope| scope.spawn(look).join()).unwrap(), [64, 0]);
    }

    fn the_owner_of_borrowed_memory_is_dropped_after_the_capture(rig) {
        let (World { stream, memory, .. }, owner) = (&World::new(rig)?, Arc::new(()));
        let theirs = memory.zeroed::<u8>(4, stream)?;
        // SAFETY: `theirs` outlives the buffer, and is at home on the stream.
        let ours = unsafe { Buffer::<u8>::from_raw(theirs.address(), 4, stream, owner.clone()) }?;
        let capture = ForeignCapture::begin(stream, CaptureMode::Global)?;
        drop(ours);
        assert_eq!((Arc::strong_count(&owner), capture.end()?), (2, true));
        theirs.read_on(stream)?;
        assert_eq!(Arc::strong_count(&owner), 1);
    }

    fn a_pinned_slice_is_not_given_back_with_a_copy_in_flight(rig) {
        let World { stream, memory, .. } = &World::new(rig)?;
        let sevens = upload(memory, &[7u8; 64], stream)?;
        for mode in [CaptureMode::Relaxed, CaptureMode::Global] {
            let (mut mine, mut capture) = ([0u8; 64], None);
            let outcome = with_pinned(&mut mine, stream, |mut view| {
                // It is still held when the capture is ended for us, a second from now.
                rig.delay_for(stream, Duration::from_millis(1300));
                copy(&sevens, &mut view, stream).unwrap();
                capture = Some(ForeignCapture::begin(stream, mode).unwrap());
            });
            assert_eq!((mine, refusal(outcome)), ([7; 64], GraphError::Spoiled));
            assert!(!stream.is_capturing()?);
        }
    }

    fn a_pinned_slice_waits_for_another_thread_to_end_its_capture(rig) {
        let World { stream, memory, .. } = &World::new(rig)?;
        let (sevens, mut mine) = (upload(memory, &[7u8; 64], stream)?, [0u8; 64]);
        let ending = with_pinned(&mut mine, stream, |mut view| {
            rig.delay(stream);
            copy(&sevens, &mut view, stream).unwrap();
            let capture = ForeignCapture::begin(stream, CaptureMode::Relaxed).unwrap();
            thread::spawn(move || (thread::sleep(Duration::from_millis(20)), capture.end()).1)
        })?;
        assert_eq!((mine, ending.join().unwrap()?), ([7; 64], true));
    }

    fn a_view_whose_own_stream_is_capturing_ends_with_a_wait_by_the_host(rig) {
        let (World { stream, memory, .. }, [other]) = (&World::new(rig)?, &rig.streams());
        let theirs = memory.zeroed::<u8>(4, stream)?;
        let work = |mut view: ViewMut<'_, u8>| {
            rig.delay(other);
            view.fill_bytes(1, other).and_then(|()| ForeignCapture::begin(stream, CaptureMode::Global))
        };
        // SAFETY: `theirs` outlives the call, and is at home on the stream.
        assert!(unsafe { ViewMut::with_raw(theirs.address(), 4, stream, work) }??.end()?);
        assert_eq!(to_vec(&theirs, stream)?, [1; 4]);
    }
}

#[test]
fn a_wait_that_keeps_failing_on_a_healthy_device_is_not_taken_for_its_end() {
    Rig::on_sim(quick(), |rig| {
        let (World { stream, memory, .. }, sim) = (&World::new(rig)?, rig.sim().unwrap());
        let (sevens, mut mine) = (upload(memory, &[7u8; 64], stream)?, [0u8; 64]);
        let outcome = with_pinned(&mut mine, stream, |mut view| {
            rig.delay(stream);
            copy(&sevens, &mut view, stream).unwrap();
            (0..500).for_each(|nth| sim.fail_call(nth, Status::STREAM_CAPTURE_UNSUPPORTED));
        });
        assert_eq!((outcome.is_err(), mine), (true, [7; 64]));
        Ok(())
    });
}

#[test]
fn any_one_call_may_fail_in_a_refusal_or_a_drop_with_no_harm_or_leak() {
    let run = |failing: Option<u64>| {
        let mut calls = 0;
        Rig::on_sim(quick(), |rig| {
            let ([stream, other], sim) = (&rig.streams(), rig.sim().unwrap());
            let (pool, direct) = (DriverPool::new(rig.device())?, Direct::device(rig.device())?);
            let (mut x, y) = (pool.zeroed::<u8>(4, stream)?, direct.zeroed::<u8>(4, other)?);
            let (capture, start) =
                (ForeignCapture::begin(stream, CaptureMode::Global)?, sim.calls());
            failing.into_iter().for_each(|nth| sim.fail_call(nth, Status::UNKNOWN));
            assert!(x.fill_bytes(1, stream).is_err());
            drop((x, y, pool, direct));
            calls = sim.calls() - start;
            assert!(capture.end()?, "call {failing:?}, {:?}", sim.failed_call());
            Ok(stream.synchronize()?)
        });
        calls
    };
    (0..run(None)).for_each(|nth| _ = run(Some(nth)));
}

#[test]
fn a_drop_spoils_no_global_capture_on_another_device() {
    Rig::on_sim(Sim::builder().devices(2), |rig| {
        let ([stream], device) = (rig.streams(), rig.device());
        let heap = Heap::new(device)?;
        drop(heap.zeroed::<u8>(1 << 20, &stream)?);
        let direct = Direct::device(device)?.zeroed::<u8>(1 << 20, &stream)?;
        let pooled = DriverPool::new(device)?.zeroed::<u8>(1 << 20, &stream)?;
        let foreign = ForeignCapture::begin(&rig.devices()[1].stream()?, CaptureMode::Global)?;
        drop((heap, direct, pooled));
        assert!(foreign.end()?);
        Ok(())
    });
}
