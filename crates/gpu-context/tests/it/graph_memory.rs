//! What graphs keep, reuse and share.

use gpu_alloc::{Buffered, Direct, DriverPool};
use gpu_context::*;
use gpu_testkit::on_both;

use crate::graphs::{reference, step};
use crate::words::*;

const MIB: usize = 1 << 20;

on_both! {
    fn memory_freed_inside_is_reused_inside_and_by_nobody_else(rig) {
        let memory = Heap::new(rig.device())?.counted();
        let context = Context::builder(rig.device()).memory(memory.clone()).build()?;
        let mut before = context.alloc::<u8>(MIB)?;
        let kept = before.address();
        let (graph, inside) = context.capture(move |inner| {
            before.fill_bytes(1, inner.stream())?;
            drop(before);
            (0..10).map(|_| Ok(inner.zeroed::<u8>(4 * MIB)?.address())).collect::<Result<Vec<_>>>()
        })?;
        assert_eq!(inside, [inside[0]; 10]);
        memory.trim()?;
        let others = (0..8).map(|_| context.alloc::<u8>(MIB)).collect::<Result<Vec<_>>>()?;
        let taken = |address| address == kept || (inside[0]..inside[0] + 4 * MIB as u64).contains(&address);
        assert!(!others.into_iter().any(|other| taken(other.address())));

        let (sizes, statistics) = (GraphMemory::of(&graph)?, memory.statistics()?);
        assert_eq!((sizes.pool, sizes.buffers), (4 * MIB, MIB));
        assert_eq!((statistics.in_graph_pools, statistics.live), (4 * MIB, 5 * MIB));
        graph.replay()?;
        drop(graph);
        let statistics = memory.statistics()?;
        assert_eq!((statistics.in_graph_pools, statistics.live), (0, 0));
    }

    fn every_allocator_serves_a_capture_and_a_result_outlives_its_graph(rig) {
        let ((_, axpy), device) = (setup(rig)?, rig.device());
        let direct = Direct::device(device)?;
        let allocators: [Memory; 4] = [Buffered::new(&direct).into(), direct.into(), DriverPool::new(device)?.into(), Heap::new(device)?.limit(MIB)];
        for memory in allocators {
            let context = Context::builder(device).memory(memory).build()?;
            let (values, x) = ([random(1, 99)], random(2, 99));
            let inputs = ([upload(&context, &values[0])?], upload(&context, &x)?);
            let (graph, out) = context.capture(|context| step(context, &axpy, &inputs.0, &inputs.1))?;
            graph.replay()?;
            drop((inputs, graph));
            assert_eq!(download(&context, &out)?, reference(&values, &x));
            drop(out);
            assert_eq!(context.memory().usage()?.live, 0);
        }
    }

    fn running_out_inside_a_capture_is_an_error_that_it_can_survive(rig) {
        let context = Context::builder(rig.device()).memory(Heap::new(rig.device())?.limit(4 * MIB)).build()?;
        let (graph, out) = context.capture(|inner| {
            assert!(inner.alloc::<u8>(5 * MIB).is_err_and(|error| error.is_out_of_memory()));
            let _odd = inner.alloc::<u8>(1)?;
            let mut aligned = inner.memory().alloc_aligned::<u8>(3, 4096, inner.stream())?;
            aligned.fill_bytes(4, inner.stream())?;
            Result::<_>::Ok(aligned)
        })?;
        graph.replay()?;
        assert_eq!((out.address() % 4096, download(&context, &out)?), (0, vec![4; 3]));
    }

    fn graphs_for_several_batch_sizes_share_one_pool(rig) {
        let (context, axpy) = setup(rig)?;
        let (mut pool, mut graphs, mut held) = (GraphPool::new(context.stream()), Vec::new(), Vec::new());
        let values = [random(1, MIB / 16), random(2, MIB / 16)];
        let weights = [upload(&context, &values[0])?, upload(&context, &values[1])?];
        for len in [MIB / 16, MIB / 32, 1000] {
            let (x, mut out) = (upload(&context, &random(3, len))?, context.alloc::<u32>(len)?);
            let (graph, ()) = context.capture_in(&mut pool, |context| {
                let _activations = context.zeroed::<u8>(len * 128)?;
                axpy.to(context, &mut out, 0, &x, &step(context, &axpy, &weights, &x)?)
            })?;
            graphs.push((graph, out));
            held.push(pool.held()?);
        }
        assert_eq!(held, [10 * MIB; 3]);
        drop(pool);
        [2, 0, 1].into_iter().try_for_each(|index| graphs[index].0.replay())?;
        for (_, out) in &graphs {
            assert!(download(&context, out)? == reference(&values, &random(3, out.len())));
        }
        let elsewhere = context.capture_in(&mut GraphPool::new(&rig.device().stream()?), |_| Ok(()));
        assert!(matches!(elsewhere, Err(Error::WrongPool)));
    }

    fn a_result_that_another_graph_has_overwritten_cannot_be_read(rig) {
        let ((context, axpy), other) = (setup(rig)?, Context::new(rig.device())?);
        let (mut pool, x) = (GraphPool::new(context.stream()), upload(&context, &[2; 8])?);
        let (first, ()) = context.capture_in(&mut pool, |inner| inner.zeroed::<u32>(8).map(drop))?;
        let (second, mut out) = context.capture_in(&mut pool, |inner| axpy.of(inner, 2, &x, &x))?;
        let (third, last) = context.capture_in(&mut pool, |inner| axpy.of(inner, 1, &out, &x))?;
        [&first, &second].into_iter().try_for_each(Graph::replay)?;
        let stall = rig.stall(other.stream());
        let copy = axpy.of(&other, 0, &x, &out)?;
        out.hand_off()?;
        first.replay()?;
        drop(stall);
        assert_eq!(download(&other, &copy)?, [6; 8]);

        let overwritten = GraphError::Overwritten { address: out.address() };
        assert_eq!([refusal(download(&context, &out)), refusal(third.replay())], [overwritten; 2]);
        [&second, &third, &first].into_iter().try_for_each(Graph::replay)?;
        assert_eq!(download(&context, &last)?, [8; 8]);
        drop((out, second, third));
        first.replay()?;
    }
}
