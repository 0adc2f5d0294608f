//! Attempts to reach sleeping memory from safe code.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use gpu_alloc::{Contents, Error, GraphError, GraphPool, Heap, Region, Result};
use gpu_core::sys::CaptureMode;
use gpu_testkit::{ForeignCapture, Rig, Sim, on_both};

use super::{filled, holds, is_asleep};
use crate::MIB;
use crate::transfer::copy;

on_both! {
    fn every_use_while_asleep_is_refused_though_it_was_prepared_before(rig) {
        let (region, [stream, other]) = (Region::new(rig.device(), "weights")?, rig.streams());
        let counted = region.counted().tracked();
        let (mut whole, mut split) = (filled(&counted, MIB, 1, &stream)?, filled(&region, MIB, 2, &stream)?);
        let cast = filled(&region, MIB, 3, &stream)?.into_cast::<u32>()?;
        let (view, (mut left, right)) = (cast.view(4..)?, split.split_at_mut(64)?);
        left.fill_bytes(2, &other)?;
        let mut pool = GraphPool::new(&stream);
        let temporary = |stream: &_| region.zeroed::<u8>(MIB, stream).map(drop);
        let graphs = [stream.capture(temporary)?.0, pool.capture(temporary)?.0];
        let (_, result) = stream.capture(|stream| region.zeroed::<u8>(64, stream))?;

        region.sleep(Contents::Keep)?;
        for stream in [&stream, &other] {
            assert!(is_asleep(whole.fill_bytes(0, stream)) && is_asleep(view.read_on(stream)));
            assert!(is_asleep(left.write_on(stream)) && is_asleep(right.read_on(stream)));
            assert!(is_asleep(result.read_on(stream)) && is_asleep(counted.alloc::<u8>(1, stream)));
            assert!(is_asleep(stream.capture(|stream| whole.fill_bytes(0, stream))));
        }
        assert!(graphs.iter().all(|graph| is_asleep(graph.replay())) && is_asleep(pool.capture(temporary)));
        let message = view.read_on(&stream).unwrap_err().to_string();
        assert_eq!(message, "the region \"weights\" is asleep: wake it first");
        whole.hand_off()?;

        region.wake()?;
        graphs.iter().try_for_each(|graph| graph.replay())?;
        assert!(holds(&whole, 1, &stream)? && holds(&right, 2, &other)? && holds(&view.cast()?, 3, &other)?);
    }

    fn everything_can_be_dropped_while_asleep_in_any_order(rig) {
        for first in 0..4 {
            let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
            let (mut buffer, mut pool) = (filled(&region, 5 * MIB, 1, &stream)?, GraphPool::new(&stream));
            let graph = pool.capture(|stream| {
                buffer.fill_bytes(2, stream).and_then(|()| region.zeroed::<u8>(3 * MIB, stream))
            })?;
            graph.0.replay()?;
            region.sleep(Contents::Keep)?;
            let mut parts: [Box<dyn Send>; 4] =
                [Box::new(region), Box::new(buffer), Box::new(graph), Box::new(pool)];
            parts.rotate_left(first);
        }
    }

    fn threads_that_use_a_region_meet_a_sleep_with_an_error_or_not_at_all(rig) {
        let region = Region::new(rig.device(), "busy")?;
        let (done, steps) = (AtomicBool::new(false), AtomicUsize::new(0));
        let work = || -> Result<()> {
            let stream = rig.device().stream()?;
            let mut seen = Heap::pinned(rig.device())?.alloc::<u8>(16, &stream)?;
            let (mut own, mut expected) = (None, 0);
            while !done.load(SeqCst) {
                let mut step = || {
                    if own.is_none() || expected % 8 == 0 {
                        own = Some(filled(&region, 3 * MIB, expected, &stream)?);
                    }
                    let own = own.as_mut().unwrap();
                    copy(&own.view(2 * MIB..2 * MIB + 16)?, &mut seen, &stream)?;
                    assert_eq!(seen.as_slice()?, [expected; 16]);
                    own.fill_bytes(expected.wrapping_add(1), &stream)?;
                    expected = expected.wrapping_add(1);
                    Ok(steps.fetch_add(1, SeqCst))
                };
                match step() {
                    Ok(_) | Err(Error::Asleep { .. }) => thread::yield_now(),
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        };
        thread::scope(|scope| {
            let workers = [scope.spawn(work), scope.spawn(work)];
            let cycles = (0..12).try_for_each(|cycle| {
                let before = steps.load(SeqCst);
                while steps.load(SeqCst) < before + 2 && !workers.iter().any(|it| it.is_finished()) {
                    thread::yield_now();
                }
                match region.sleep([Contents::Keep, Contents::Unchanged][cycle % 3 % 2]) {
                    // A worker was kept from its core for that long.
                    Ok(()) | Err(Error::RegionInUse { .. }) => region.wake(),
                    Err(error) => Err(error),
                }
            });
            done.store(true, SeqCst);
            workers.into_iter().fold(cycles, |outcome, worker| outcome.and(worker.join().unwrap()))
        })?;
    }

    fn a_sleep_is_refused_during_a_capture_and_a_wake_spoils_none(rig) {
        let (region, [stream, theirs]) = (Region::new(rig.device(), "model")?, rig.streams());
        let mut buffer = filled(&region, 4 * MIB, 1, &stream)?;
        let is_refused = |error| matches!(error, Error::Graph(GraphError::DeviceCapturing { .. }));
        let (graph, ()) = stream.capture(|stream| {
            assert!(region.sleep(Contents::Keep).is_err_and(is_refused));
            buffer.view_mut(..MIB)?.fill_bytes(2, stream)
        })?;
        let foreign = ForeignCapture::begin(&theirs, CaptureMode::Global)?;
        assert!(region.sleep(Contents::Keep).is_err_and(is_refused));
        assert!(foreign.end()?);

        region.sleep(Contents::Keep)?;
        let (woken, ()) = stream.capture(|stream| {
            region.wake()?;
            buffer.view_mut(3 * MIB..)?.fill_bytes(3, stream)
        })?;
        graph.replay().and_then(|()| woken.replay())?;
        assert_eq!(crate::transfer::runs(&buffer, &stream)?, [(2, MIB), (1, 2 * MIB), (3, MIB)]);
    }
}

#[test]
fn an_access_keeps_its_region_awake_even_if_it_is_forgotten() {
    Rig::on_sim(Sim::builder(), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let mut buffer = filled(&region, MIB, 1, &stream)?;
        std::mem::forget(buffer.write_on(&stream)?);
        let _held = buffer.read_on(&stream)?;
        let error = region.sleep(Contents::Discard).unwrap_err();
        assert!(matches!(error, Error::RegionInUse { uses: 2, .. }), "{error}");
        // Though `_held` is in scope, its borrow has ended, as it did before it had a permit.
        buffer.view_mut(..64)?.fill_bytes(1, &stream)?;
        assert!(!region.is_asleep() && holds(&buffer, 1, &stream)?);
        Ok(())
    });
}

#[test]
fn work_that_was_declared_before_a_sleep_is_waited_for_and_kept() {
    Rig::on_sim(Sim::builder(), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let mut buffer = filled(&region, MIB, 1, &stream)?;
        let source = filled(&Heap::new(rig.device())?.into(), MIB, 2, &stream)?;
        let (from, to) = (source.read_on(&stream)?, buffer.write_on(&stream)?);
        let slept = thread::scope(|scope| {
            let sleep = scope.spawn(|| region.sleep(Contents::Keep));
            while !region.is_asleep() && !sleep.is_finished() {
                thread::yield_now();
            }
            // SAFETY: both accesses are in scope.
            unsafe { crate::transfer::copy_raw(from.address(), to.address(), MIB, &stream) }?;
            drop(to);
            sleep.join().unwrap()
        });
        assert!(matches!(slept, Ok(()) | Err(Error::RegionInUse { .. })));
        region.wake()?;
        assert!(holds(&buffer, 2, &stream)?);
        Ok(())
    });
}

#[test]
fn a_trim_inside_a_call_that_a_sleep_waits_for_lets_both_end() {
    Rig::on_sim(Sim::builder(), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let buffer = filled(&region, MIB, 1, &stream)?;
        // An allocation that makes room, as `retry_with` or a growable buffer does, is such a call.
        let attempt = |_| {
            let access = buffer.read_on(&stream).unwrap();
            thread::scope(|scope| {
                let sleep = scope.spawn(|| region.sleep(Contents::Keep));
                while !region.is_asleep() && !sleep.is_finished() {
                    thread::yield_now();
                }
                region.trim().unwrap();
                drop(access);
                sleep.join().unwrap().is_ok()
            })
        };
        // One may fail because this thread was kept from its core.
        assert!((0..3).any(attempt));
        assert_eq!(region.usage()?.held, 0);
        region.wake()?;
        assert!(holds(&buffer, 1, &stream)?);
        Ok(())
    });
}

#[test]
fn freeing_the_host_memory_of_a_region_spoils_no_capture_on_another_device() {
    for contents in [Contents::Keep, Contents::Unchanged] {
        Rig::on_sim(Sim::builder().devices(2), |rig| {
            let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
            let buffer = filled(&region, MIB, 1, &stream)?;
            region.sleep(contents)?;
            drop(buffer);
            region.trim()?;
            let foreign = ForeignCapture::begin(&rig.devices()[1].stream()?, CaptureMode::Global)?;
            drop(region);
            assert!(foreign.end()?);
            Ok(())
        });
    }
}
