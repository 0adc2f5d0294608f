//! Attempts to reach freed or foreign memory from safe code.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{mem, thread};

use gpu_blocks::*;
use gpu_copy::{fill, to_vec};
use gpu_core::{Graph, GraphError};
use gpu_sim::ReportKind;
use gpu_testkit::{ForeignCapture, Rig, Schedule, Sim, on_both};

use crate::kit::*;

/// A graph that sets each byte of `view` to 1.
fn filling<K: Kind>(mut view: ViewMut<'_, u32, K>, stream: &Stream) -> Result<Graph> {
    Ok(stream.capture(|stream| view.fill_bytes(1, stream))?.0)
}

on_both! {
    fn a_drop_does_not_block_and_its_memory_is_not_reused_early(rig) {
        let ([stream, other], heap) = (rig.streams(), Heap::new(rig.device())?);
        let memory = heap.limit(8 * MIB);
        let (mut buffer, pool) = (paged(&memory, 2)?, BlockPool::<u32>::new(&memory, 2, PAGE)?);
        buffer.commit(..)?;
        let stall = rig.stall(&stream);
        buffer.view_mut(..)?.fill_bytes(1, &stream)?;
        pool.take(&[1])?.view_mut(0)?.fill_bytes(1, &stream)?;
        drop((buffer, pool));
        assert!(!stream.is_idle()?);

        let next = [memory.zeroed::<u32>(2 * PAGE, &other)?, memory.zeroed(2 * PAGE, &other)?];
        drop(stall);
        stream.synchronize()?;
        for buffer in next {
            assert_eq!(the_value(&to_vec(&buffer, &other)?), 0);
        }
    }

    fn graphs_and_leases_keep_the_memory_of_what_was_dropped(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut bump, mut buffer) = (Bump::on(rig, &stream)?, paged(&heap, 1)?);
        let mut pool = BlockPool::growable(paged(&heap, 1)?, BLOCK)?;
        buffer.commit(..)?;
        pool.commit(..)?;
        let graphs = [filling(buffer.view_mut(..)?, &stream)?, bump.capture(&mut pool)?];
        let (mut lease, mapper) = (pool.take(&[0])?, buffer.mapper());
        set(&mut pool.take(&[1])?, &[0], &stream)?;
        drop((buffer, pool));
        heap.trim()?;
        graphs.iter().try_for_each(|graph| bump.replay(graph, &[1]))?;
        drop(graphs);

        set(&mut lease, &[9], &stream)?;
        assert_eq!((values(&mut lease, &stream)?, heap.usage()?.live), (vec![9], 2 * MIB));
        drop(lease);
        mapper.map(..)?;
        heap.trim()?;
        assert_eq!(heap.usage()?.held, 0);
    }

    fn a_release_inside_the_capture_still_stops_its_replays(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut buffer, pool) = (paged(&heap, 1)?, numbered(&heap, 2, &stream)?);
        buffer.commit(..)?;
        let (released, ()) = stream.capture(|stream| {
            buffer.view_mut(..8)?.fill_bytes(1, stream)?;
            buffer.release(..8)
        })?;
        let (ended, ()) = stream.capture(|stream| -> Result<()> {
            Ok(pool.take(&[1])?.view_mut(0)?.fill_bytes(0, stream)?)
        })?;
        refused!(released.replay(), Error::NotCommitted { start: 0, end: 8 });
        refused!(ended.replay(), Error::GivenBack { first_block: 1 });
        assert_eq!(values(&mut pool.take(&[1])?, &stream)?, [1]);
    }

    fn a_replay_is_refused_while_the_host_may_hold_a_slice(rig) {
        let [stream] = rig.streams();
        let host = numbered(&*Heap::pinned(rig.device())?, 4, &stream)?;
        let mut lease = host.take(&[3])?;
        let graph = filling(lease.view_mut(0)?, &stream)?;
        let block = lease.view(0)?;
        let words = block.as_slice()?;
        refused!(graph.replay(), Error::Core(CoreError::Graph(GraphError::BufferLent { .. })));
        assert_eq!(words, [3; BLOCK]);
    }

    fn a_lease_that_ends_during_a_foreign_capture_is_still_waited_for(rig) {
        let ([theirs, ours], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (pool, mut buffer) = (numbered(&heap, 2, &ours)?, paged(&heap, 1)?);
        let foreign = |result: Result<()>| {
            refused!(result, Error::Core(CoreError::Graph(GraphError::ForeignCapture { .. })));
        };
        buffer.commit(..)?;
        for (value, mode) in (1..).zip(ForeignCapture::MODES) {
            let (mut lease, mut dropped) = (pool.take(&[0])?, paged(&heap, 1)?);
            dropped.commit(..)?;
            rig.delay(&theirs);
            fill(&mut lease.view_mut(0)?, value, &theirs)?;
            buffer.view_mut(..)?.fill_bytes(0, &theirs)?;
            dropped.view_mut(..)?.fill_bytes(0, &theirs)?;

            let capture = ForeignCapture::begin(&theirs, mode)?;
            drop((lease, dropped));
            let mut lease = pool.take(&[0])?;
            foreign(lease.read_on(&ours).map(drop));
            foreign(buffer.release(..));
            assert!(capture.end()?);
            assert_eq!(values(&mut lease, &ours)?, [value]);
        }
        drop((pool, buffer));
        heap.trim()?;
        assert_eq!(heap.usage()?.live, 0);
    }

    fn replays_race_with_releases_and_with_mapping_ahead(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut buffer, done) = (paged(&heap, 4)?, AtomicBool::new(false));
        buffer.commit(..)?;
        let (graph, mapper) = (filling(buffer.view_mut(PAGE..3 * PAGE)?, &stream)?, buffer.mapper());
        let rounds = || (0..2000).take_while(|_| !done.load(Relaxed));
        thread::scope(|scope| {
            scope.spawn(|| rounds().for_each(|_| mapper.map(..).unwrap()));
            scope.spawn(|| rounds().for_each(|_| match graph.replay().map_err(Error::from) {
                Ok(()) | Err(Error::NotCommitted { .. }) => thread::yield_now(),
                Err(error) => panic!("{error}"),
            }));
            let resize = |_| buffer.release(2 * PAGE..).and_then(|()| buffer.commit(..));
            let outcome = (0..40).try_for_each(resize);
            done.store(true, Relaxed);
            outcome
        })?;
        stream.synchronize()?;
        assert_eq!((buffer.held()?, heap.usage()?.live), (8 * MIB, 8 * MIB));
    }

    fn threads_pass_blocks_among_themselves_while_a_graph_replays(rig) {
        let ([compute], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut bump, mut pool) = (Bump::on(rig, &compute)?, numbered(&heap, 4, &compute)?);
        let (graph, pool) = (bump.capture(&mut pool)?, &pool);
        let count = |mut bump: Bump| -> Result<u32> {
            let leases = (0..30).filter_map(|_| pool.take(&[1, 2]).ok());
            leases.map(|mut lease| bump.run(&mut lease, &[1, 2], 1).map(|()| 1)).sum()
        };
        let [a, b, c] = rig.streams().map(|stream| Bump::on(rig, &stream));
        let total = thread::scope(|scope| -> Result<u32> {
            let threads = [a?, b?, c?].map(|bump| scope.spawn(move || count(bump)));
            (0..30).try_for_each(|_| bump.replay(&graph, &[0, 3]))?;
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        })?;
        let found = values(&mut pool.take(&[0, 1, 2, 3])?, &compute)?;
        assert_eq!(found, [30, 1 + total, 2 + total, 33]);
    }
}

/// A pool, a lease, graphs of both and the heap, all with work queued.
fn parts(device: &Device) -> Result<Vec<Box<dyn Any>>> {
    let (heap, stream, io) = (Heap::new(device)?, device.stream()?, device.stream()?);
    let (mut bump, mut pool) = (Bump::new(&stream)?, BlockPool::growable(paged(&heap, 1)?, BLOCK)?);
    pool.commit(..2)?;
    set(&mut pool.take(&[0, 1])?, &[0, 1], &io)?;
    let (of_pool, mut lease) = (bump.capture(&mut pool)?, pool.take(&[1])?);
    let of_lease = filling(lease.view_mut(0)?, &io)?;
    bump.replay(&of_pool, &[0])?;
    of_lease.replay()?;
    Ok(vec![Box::new(heap), Box::new(pool), Box::new(lease), Box::new(of_pool), Box::new(of_lease)])
}

#[test]
fn the_parts_can_be_dropped_in_any_order() {
    for mut order in 0..120 {
        Rig::on_sim(Sim::builder().schedule(Schedule::Manual).call_sites(false), |rig| {
            rig.sim().into_iter().for_each(|sim| define(sim));
            let mut parts = parts(rig.device())?;
            for left in (1..=parts.len()).rev() {
                drop(parts.remove(order % left));
                order /= left;
            }
            Ok(())
        });
    }
}

#[test]
fn what_is_forgotten_leaks_and_does_no_other_harm() -> Result<()> {
    for forgotten in 0..5 {
        let sim = Sim::builder().schedule(Schedule::Manual).call_sites(false).build();
        define(&sim);
        let mut parts = parts(&Device::with_driver(sim.clone(), 0)?)?;
        mem::forget(parts.remove(forgotten));
        drop(parts);
        let reports = sim.finish();
        assert!(reports.iter().all(|report| report.kind() == ReportKind::Leak), "{reports:#?}");
    }
    Ok(())
}

#[test]
fn a_forgotten_lease_keeps_its_blocks_committed() -> Result<()> {
    let heap = Heap::new(&Device::with_driver(Sim::new(), 0)?)?;
    let mut pool = BlockPool::growable(paged(&heap, 1)?, BLOCK)?;
    pool.commit(..)?;
    mem::forget(pool.take(&[3])?);
    refused!(pool.release(..), Error::BlockTaken { block: 3 });
    drop(pool);
    assert_eq!(heap.usage()?.live, 2 * MIB);
    Ok(())
}

#[test]
fn one_graph_can_use_thousands_of_leases() {
    Rig::on_sim(Sim::builder().call_sites(false), |rig| {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let pool = BlockPool::<u32>::new(&heap, 5000, 1)?;
        let mut leases = (0..5000).map(|block| pool.take(&[block])).collect::<Result<Vec<_>>>()?;
        let (graph, ()) = stream.capture(|stream| {
            leases
                .iter_mut()
                .try_for_each(|it| Ok::<_, Error>(it.view_mut(0)?.fill_bytes(0, stream)?))
        })?;
        graph.replay()?;
        assert_eq!(values(&mut leases[4999], &stream)?, [0]);
        leases.pop();
        refused!(graph.replay(), Error::GivenBack { first_block: 4999 });
        Ok(())
    });
}

#[test]
fn a_pool_does_not_keep_every_stream_that_has_used_it() {
    Rig::on_sim(Sim::builder().call_sites(false), |rig| {
        let (sim, heap) = (rig.sim().unwrap(), Heap::new(rig.device())?);
        let pool = BlockPool::<u32>::new(&heap, 200, BLOCK)?;
        for block in 0..200 {
            let [stream] = rig.streams();
            let stall = rig.stall(&stream);
            pool.read_on(&stream)?;
            pool.take(&[block])?.view_mut(0)?.fill_bytes(1, &stream)?;
            drop(stall);
            stream.synchronize()?;
        }
        let live = |kind| {
            sim.calls_to(&format!("{kind}_create")) - sim.calls_to(&format!("{kind}_destroy"))
        };
        assert!(live("stream") < 50 && live("event") < 100, "{} {}", live("stream"), live("event"));
        Ok(())
    });
}

#[test]
fn no_call_spoils_a_foreign_capture_of_another_stream() {
    Rig::on_sim(Sim::builder(), |rig| {
        let ([theirs, ours], heap) = (rig.streams(), Heap::new(rig.device())?);
        for mode in ForeignCapture::MODES {
            let (mut buffer, mut pool) =
                (paged(&heap, 2)?, BlockPool::growable(paged(&heap, 1)?, BLOCK)?);
            pool.commit(..)?;
            let mut lease = pool.take(&[0])?;
            lease.view_mut(0)?.fill_bytes(0, &ours)?;
            let unspoiled = |name: &str, call: &mut dyn FnMut() -> Result<()>| -> Result<()> {
                let capture = ForeignCapture::begin(&theirs, mode)?;
                let outcome = call();
                assert!(matches!(capture.end(), Ok(true)), "{name} in {mode:?}");
                outcome
            };
            unspoiled("commit", &mut || buffer.commit(..PAGE))?;
            unspoiled("map", &mut || buffer.mapper().map(..))?;
            buffer.view_mut(..PAGE)?.fill_bytes(0, &ours)?;
            unspoiled("release", &mut || buffer.release(..))?;
            unspoiled("is_idle", &mut || lease.is_idle().map(drop))?;
            unspoiled("hand_off", &mut || lease.hand_off())?;
            unspoiled("take", &mut || pool.take(&[1]).map(drop))?;
            drop(lease);
            unspoiled("shrink", &mut || pool.release(..))?;
            unspoiled("new", &mut || BlockPool::growable(paged(&heap, 1)?, BLOCK).map(drop))?;
        }
        heap.trim()?;
        assert_eq!(heap.usage()?.held, 0);
        Ok(())
    });
}

#[test]
fn no_element_of_a_growable_buffer_is_misaligned() {
    #[derive(Clone, Copy)]
    #[repr(C, align(0x400_0000))]
    struct Huge([u8; 64 * MIB]);
    // SAFETY: it is bytes, with no padding.
    unsafe impl bytemuck::Zeroable for Huge {}
    // SAFETY: likewise.
    unsafe impl Pod for Huge {}

    Rig::on_sim(Sim::builder(), |rig| {
        let (heap, mut between) = (Heap::pinned(rig.device())?, Vec::new());
        for _ in 0..4 {
            between.push(paged(&heap, 1)?);
            match GrowableBuffer::<Huge, _>::new(&heap, 1) {
                Ok(buffer) => assert_eq!(buffer.address() % align_of::<Huge>() as Address, 0),
                other => refused!(other, Error::Core(CoreError::BadCast { .. })),
            }
        }
        Ok(())
    });
}

#[test]
fn a_foreign_capture_on_another_device_only_delays_a_free() {
    Rig::on_sim(Sim::builder().devices(2), |rig| {
        let (heap, far) = (Heap::pinned(rig.device())?, rig.devices()[1].stream()?);
        let (pool, mut buffer) = (BlockPool::<u32, _>::new(&heap, 1, BLOCK)?, paged(&heap, 1)?);
        let (mut lease, stall) = (pool.take(&[0])?, rig.stall(&far));
        buffer.commit(..)?;
        lease.view_mut(0)?.fill_bytes(1, &far)?;
        buffer.view_mut(..)?.fill_bytes(1, &far)?;

        let capture = ForeignCapture::begin(&far, ForeignCapture::MODES[0])?;
        drop((lease, pool, buffer));
        assert!(capture.end()?);
        drop(stall);
        far.synchronize()?;
        assert_eq!(heap.usage()?.live, 0);
        Ok(())
    });
}
