//! Memory that NCCL registers, asked or unasked.

use std::time::Duration;

use gpu_alloc::{Contents, Direct, Memory, Region};
use gpu_nccl::Reduction::Sum;
use gpu_nccl::{Buffer, Communicator, Error, Heap};
use gpu_sim::ReportKind;
use gpu_testkit::Sim;

use crate::arguments::refused;
use crate::job::{Outcome, Rank, on_both, on_sim, on_sim_with, options};

on_both!(
    reductions_from_registered_memory,
    a_window_of_one_rank,
    heap_buffers_across_mappings,
    a_graph_after_a_sleep
);

const MIB: usize = 1 << 20;

/// Sums 1 to `size` in a buffer from `memory`, at once and then from a graph.
fn reduce_from(at: &Rank, comm: &Communicator, memory: &Memory) -> Outcome {
    let (mut x, sum) =
        (memory.alloc::<u8>(1 << 12, &at.stream)?, (1..=comm.size() as u8).sum::<u8>());
    x.fill_bytes(at.rank as u8 + 1, &at.stream)?;
    comm.all_reduce_in_place(&mut x, Sum, &at.stream)?.synchronize()?;
    assert_eq!(at.download(&x), [sum; 1 << 12]);
    let (graph, y) = at.stream.capture(|stream| {
        let mut y = memory.alloc::<u8>(1 << 12, stream)?;
        comm.all_reduce(&x, &mut y, Sum, stream).map(|_| y)
    })?;
    graph.replay()?;
    comm.synchronize()?;
    assert_eq!(at.download(&y), [sum * comm.size() as u8; 1 << 12]);
    Ok(())
}

fn reductions_from_registered_memory(at: &Rank) -> Outcome {
    for (name, uniform) in [("uniform", true), ("plain", false)] {
        let comm = options().name(name).uniform(uniform).join(&at.rendezvous, &at.device)?;
        let source = comm.registered_memory()?;
        let heap = Heap::over(&source);
        reduce_from(at, &comm, &heap)?;
        at.stream.synchronize()?;
        heap.trim()?;
        assert_eq!(source.usage()?.held, 0);
        let too_much = source.alloc::<u8>(1 << 40, &at.stream).unwrap_err();
        assert!(matches!(too_much, gpu_nccl::CoreError::OutOfMemory(_)), "{too_much}");

        reduce_from(at, &comm, &comm.symmetric_memory(8 * MIB)?)?;
        // This window and its buffer outlive the communicator.
        let window = Heap::over(&comm.symmetric_memory(8 * MIB)?);
        reduce_from(at, &comm, &window)?;
        let kept = window.zeroed::<u8>(8, &at.stream)?;
        comm.shutdown()?;
        assert_eq!(at.download(&kept), [0; 8]);
        refused(
            source.alloc::<u8>(1, &at.stream).map_err(Error::from),
            "the communicator has been shut down",
        );
    }
    Ok(())
}

/// A rank alone has every peer within reach, so here NCCL makes a true window on one GPU.
fn a_window_of_one_rank(at: &Rank) -> Outcome {
    if at.rank == 0 {
        let comm = options().join_members(&at.rendezvous, &[0], &at.device)?;
        reduce_from(at, &comm, &comm.symmetric_memory(8 * MIB)?)?;
        comm.shutdown()?;
    }
    Ok(())
}

/// A heap's buffer, and the start of 64 bytes of it that lie on two mappings.
fn across_mappings(at: &Rank) -> gpu_nccl::Result<(Buffer<u8>, usize)> {
    // A heap that grows in steps maps each by itself, and one buffer then spans them.
    let steps = [(); 4].map(|()| at.memory.alloc::<u8>(16 * MIB, &at.stream));
    drop(steps);
    let buffer = at.memory.zeroed::<u8>(48 * MIB, &at.stream)?;
    let first = at.device.driver()?.allocation_at(at.device.ordinal(), buffer.address() + 32)?;
    let seam = (first.start + first.bytes as u64 - buffer.address()) as usize;
    assert!(first.mapped && seam + 32 <= buffer.len(), "{first:?} holds all of {buffer:?}");
    Ok((buffer, seam - 32))
}

fn heap_buffers_across_mappings(at: &Rank) -> Outcome {
    let (comm, size) = (at.join()?, at.size as u8);
    let ((mut x, i), (mut y, j)) = (across_mappings(at)?, across_mappings(at)?);
    // Rank 1's output lies on one mapping, which is what hangs NCCL 2.28.
    let j = j + if at.rank == 1 { 32 } else { 0 };
    let (graph, _) = at.stream.capture(|stream| {
        comm.all_reduce(&x.view(i..i + 64)?, &mut y.view_mut(j..j + 64)?, Sum, stream)?;
        comm.all_reduce_in_place(&mut y.view_mut(j..j + 64)?, Sum, stream)
    })?;
    for round in 1..3 {
        x.fill_bytes(round, &at.stream)?;
        graph.replay()?;
        comm.synchronize()?;
        let expected = [&[0][..], &[round * size * size; 64], &[0]].concat();
        assert_eq!(at.download(&y.view(j - 1..j + 65)?), expected);
    }
    drop(graph);
    let mut x = comm.register(x)?;
    let mut part = gpu_nccl::AsViewMut::as_view_mut(&mut x).narrow(i..i + 64)?;
    comm.all_reduce_in_place(&mut part, Sum, &at.stream)?.synchronize()?;
    assert_eq!(at.download(&part), [2 * size; 64]);
    Ok(())
}

/// Only rank 1 gets new pages, so that the others would go on using its old ones.
fn a_graph_after_a_sleep(at: &Rank) -> Outcome {
    let (comm, region) = (at.join()?, Region::new(&at.device, "model")?);
    let mut x = comm.register(region.zeroed::<u8>(MIB, &at.stream)?)?;
    let mut y = region.zeroed::<u8>(MIB, &at.stream)?;
    let (graph, _) = at.stream.capture(|stream| comm.all_reduce(&x, &mut y, Sum, stream))?;
    // The simulator's ranks share a process, where no region can sleep during another rank's capture.
    at.signal("captured");
    at.await_signal("captured", 0..at.size);
    for round in 1..3 {
        gpu_nccl::AsViewMut::as_view_mut(&mut x).fill_bytes(round, &at.stream)?;
        if at.rank == 1 {
            region.sleep(Contents::Keep)?;
            let asleep = |error| matches!(error, gpu_nccl::CoreError::Asleep { .. });
            assert!(graph.replay().is_err_and(asleep));
            refused(
                comm.all_reduce(&x, &mut y, Sum, &at.stream),
                "the region \"model\" is asleep: wake it first",
            );
            region.wake()?;
            at.signal(&format!("awake-{round}"));
        }
        at.await_signal(&format!("awake-{round}"), 1..2);
        graph.replay()?;
        comm.synchronize()?;
        assert_eq!(at.download(&y.view(MIB - 8..)?), [round * at.size as u8; 8]);
    }
    Ok(())
}

#[test]
fn a_regions_buffers_are_staged_though_nccl_handles_several_mappings() {
    on_sim_with(Sim::builder().devices(2).nccl_version(2, 29), |at| {
        a_graph_after_a_sleep(at)?;
        assert_eq!(at.sim.as_ref().unwrap().calls_to("comm_register"), 0);
        Ok(())
    });
}

#[test]
fn a_graph_copies_only_where_this_nccl_needs_it() {
    let version = |minor| Sim::builder().devices(2).nccl_version(2, minor);
    for (sim, staged) in [
        (version(19), true),
        (version(27), true),
        (version(28).nccl_variable("NCCL_GRAPH_REGISTER", 0), false),
        (version(29), false),
        (version(29).nccl_variable("NCCL_MULTI_SEGMENT_REGISTER", 0), true),
    ] {
        on_sim_with(sim, |at| {
            heap_buffers_across_mappings(at)?;
            // Each rank reads three results back.
            at.signal("done");
            at.await_signal("done", 0..2);
            assert_eq!(at.sim.as_ref().unwrap().calls_to("copy") > 6, staged);
            Ok(())
        });
    }
}

#[test]
fn a_plain_allocation_is_still_registered_and_a_slab_only_once() {
    on_sim(2, |at| {
        let (comm, sim) = (at.join()?, at.sim.as_ref().unwrap());
        let _plain = comm.register(Direct::device(&at.device)?.zeroed::<u8>(8, &at.stream)?)?;
        let heap = Heap::over(&comm.registered_memory()?);
        for _ in 0..20 {
            comm.all_reduce_in_place(&mut heap.zeroed::<f32>(256, &at.stream)?, Sum, &at.stream)?;
        }
        comm.synchronize()?;
        assert_eq!(sim.calls_to("comm_register"), 2 * 2);
        Ok(())
    });
}

#[test]
fn before_windows_symmetric_memory_is_only_registered() {
    on_sim_with(Sim::builder().devices(2).nccl_version(2, 26), |at| {
        let (comm, sim) = (at.join()?, at.sim.as_ref().unwrap());
        reduce_from(at, &comm, &comm.symmetric_memory(4 * MIB)?)?;
        assert_eq!((sim.calls_to("comm_register"), sim.calls_to("comm_window_register")), (2, 0));
        Ok(())
    });
}

#[test]
fn ranks_that_cannot_make_equal_windows_all_hear_of_it_and_go_on() {
    on_sim(2, |at| {
        let comm = at.join()?;
        let expected = [
            "rank 1 asked for 2 bytes of symmetric memory, and this one for 1",
            "rank 0 asked for 1 bytes of symmetric memory, and this one for 2",
        ];
        refused(comm.symmetric_memory(at.rank as usize + 1), expected[at.rank as usize]);
        let error = comm.symmetric_memory(if at.rank == 0 { 1 << 50 } else { 8 }).unwrap_err();
        assert_eq!(error.is_out_of_memory(), at.rank == 0);
        assert!(at.rank == 0 || matches!(error, Error::Asymmetric { rank: 0, bytes: 0, .. }));
        refused(comm.symmetric_memory(0), "symmetric memory cannot be of that size");
        reduce_from(at, &comm, &comm.symmetric_memory(4 * MIB)?)
    });
}

#[test]
fn offsets_in_a_window_follow_from_the_calls_and_not_from_the_timing() {
    on_sim(2, |at| {
        let (comm, other) = (at.join()?, at.device.stream()?);
        let (window, mut random) = (comm.symmetric_memory(2 * MIB)?, fastrand::Rng::with_seed(7));
        let held = (at.rank == 0).then(|| at.sim.as_ref().unwrap().hold(0, other.raw()));
        let mut live = Vec::new();
        for _ in 0..200 {
            let stream = if random.bool() { &other } else { &at.stream };
            live.push(window.zeroed::<u8>(random.usize(1..20_000), stream)?);
            if live.len() > 20 {
                live.swap_remove(random.usize(..live.len()));
            }
        }
        drop(held);
        // The simulator reports a reduction whose offsets differ.
        live.iter_mut()
            .try_for_each(|x| comm.all_reduce_in_place(x, Sum, &at.stream)?.synchronize())?;
        assert!(window.alloc::<u8>(2 * MIB, &at.stream).unwrap_err().is_out_of_memory());
        drop(live);
        window.zeroed::<u8>(2 * MIB, &at.stream)?;
        Ok(())
    });
}

#[test]
fn the_simulator_reports_offsets_that_differ() {
    let sim = Sim::builder().devices(2).build();
    let devices = gpu_nccl::Device::list(sim.clone(), (0, 0)).unwrap();
    let comms = options().timeout(Duration::from_secs(2)).local(&devices).unwrap();
    std::thread::scope(|scope| {
        for comm in comms {
            scope.spawn(move || -> gpu_nccl::Result<()> {
                let (window, stream) = (comm.symmetric_memory(1)?, comm.device().stream()?);
                let mut x = window.zeroed::<u8>(8, &stream)?;
                let mut part = x.view_mut(comm.rank() as usize..)?.narrow(..4)?;
                comm.all_reduce_in_place(&mut part, Sum, &stream)?.synchronize()
            });
        }
    });
    drop(devices);
    let kinds: Vec<_> = sim.finish().iter().map(|report| report.kind()).collect();
    assert_eq!(kinds, [ReportKind::CollectiveMismatch]);
}
