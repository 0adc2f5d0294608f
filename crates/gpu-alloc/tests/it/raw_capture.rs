//! The heap by address, in graph captures that it did not begin.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each call passes a live stream and block")]

use gpu_alloc::{Address, Error, GraphError, Heap, RawHeap, Result, Stream};
use gpu_core::sys::RawGraph;
use gpu_testkit::{ForeignCapture, Rig, Sim, on_both};

use crate::MIB;
use crate::raw::fill;

/// Captures `work` by raw calls.
fn graph_of<T>(stream: &Stream, work: impl FnOnce() -> Result<T>) -> Result<(RawGraph, T)> {
    let driver = stream.device().driver()?;
    unsafe { driver.capture_begin(0, stream.raw()) }?;
    let result = work();
    Ok((unsafe { driver.capture_end(0, stream.raw()) }?, result?))
}

fn launch_once(graph: RawGraph, stream: &Stream) -> Result<()> {
    let driver = stream.device().driver()?;
    unsafe { driver.graph_launch(0, graph, stream.raw()) }?;
    Ok(unsafe { driver.graph_destroy(0, graph) }?)
}

fn is_refused(result: Result<()>) -> bool {
    matches!(result, Err(Error::WrongAllocator { .. }))
}

on_both! {
    fn a_graph_has_its_memory_until_its_last_launch_has_run(rig) {
        let (heap, [stream, elsewhere]) = (Heap::new(rig.device())?, rig.streams());
        let (raw, handle) = (RawHeap::new(&heap), stream.raw());
        let [input, weights] = [0; 2].map(|_| unsafe { raw.allocate(4 * MIB, handle) }.unwrap());
        let memory = unsafe { raw.begin_capture(&[handle]) }?;
        let (graph, (temporary, output)) = graph_of(&stream, || unsafe {
            let temporary = raw.allocate(4 * MIB, handle)?;
            [temporary, input, weights].iter().try_for_each(|&block| fill(block, 4 * MIB, &stream))?;
            raw.free(temporary, handle).and(raw.free(input, handle))?;
            Ok((temporary, raw.allocate(MIB, handle)?))
        })?;
        memory.keep(weights).and(memory.end())?;
        unsafe { raw.free(weights, handle) }?;
        assert_eq!(output, temporary);

        let is_apart = |block: Address| [temporary, input, weights].iter().all(|&it| it.abs_diff(block) >= 4 << 20);
        let take = || unsafe { raw.allocate(4 * MIB, handle) };
        rig.device().synchronize()?;
        let beside = take()?;
        let stall = rig.stall(&elsewhere);
        launch_once(graph, &elsewhere)?;
        drop(memory);
        let after = take()?;
        assert!(is_apart(beside) && is_apart(after));
        drop(stall);
        [beside, after].into_iter().try_for_each(|block| unsafe { raw.free(block, handle) })?;
        assert_eq!(heap.usage()?.blocks, 1, "the output outlives the graph");
        unsafe { raw.free(output, handle) }?;
        raw.release_all()?;
        assert_eq!(heap.usage()?.held, 0);
    }

    fn no_call_spoils_the_capture_in_any_mode(rig) {
        for (mode, early) in ForeignCapture::MODES.into_iter().zip([true, false, true]) {
            let (raw, [stream, other]) = (RawHeap::new(&Heap::new(rig.device())?), rig.streams());
            unsafe { raw.free(raw.allocate(8 * MIB, other.raw())?, other.raw()) }?;
            let begin = || unsafe { raw.begin_capture(&[stream.raw()]) };
            let memory = early.then(begin).transpose()?;
            let capture = ForeignCapture::begin(&stream, mode)?;
            let memory = memory.map_or_else(begin, Ok)?;
            for (bytes, on) in [(64 * MIB, &stream), (128 * MIB, &other), (1, &stream), (1, &other)] {
                unsafe { raw.free(raw.allocate(bytes, on.raw())?, on.raw()) }?;
            }
            let _ = raw.release_all();
            capture.end()?;
            drop(memory);
        }
    }

    fn a_graph_can_have_what_its_warm_up_has_cached(rig) {
        let (heap, [stream]) = (Heap::new(rig.device())?, rig.streams());
        let (raw, handle) = (RawHeap::new(&heap), stream.raw());
        let step = || unsafe { raw.free(raw.allocate_within(96 * MIB, handle, Some(128 * MIB))?, handle) };
        step()?;
        let _memory = unsafe { raw.begin_capture(&[handle]) }?;
        let capture = ForeignCapture::begin(&stream, ForeignCapture::MODES[2])?;
        step().and(step())?;
        assert!(unsafe { raw.allocate_within(200 * MIB, handle, Some(128 * MIB)) }.is_err_and(|it| it.is_out_of_memory()));
        capture.end()?;
    }
}

#[test]
fn only_its_own_stream_reuses_a_temporary() {
    Rig::on_sim(Sim::builder(), |rig| {
        let (raw, [first, second]) = (RawHeap::new(&Heap::new(rig.device())?), rig.streams());
        let (one, two) = (first.raw(), second.raw());
        let memory = unsafe { raw.begin_capture(&[one]) }?;
        let _open = [&first, &second].map(|it| ForeignCapture::begin(it, ForeignCapture::MODES[0]));
        let refused = unsafe { raw.allocate(256, two) };
        assert!(matches!(refused, Err(Error::Graph(GraphError::ForeignCapture { .. }))));
        memory.add_stream(two)?;
        let mut seen = std::collections::HashSet::new();
        for (from, recorded, to) in
            [(one, false, two), (one, true, one), (one, false, one), (two, false, two)]
        {
            let block = unsafe { raw.allocate(256, from) }?;
            assert!(seen.insert(block));
            if recorded {
                raw.record_stream(block, two)?;
            }
            unsafe { raw.free(block, to) }?;
        }
        memory.add_stream(two)?;
        let block = unsafe { raw.allocate(256, two) }?;
        assert!(seen.insert(block), "a new stream with an old handle has nothing to reuse");
        Ok(unsafe { raw.free(block, two) }?)
    });
}

#[test]
fn a_second_free_takes_nothing_from_a_graph() {
    Rig::on_sim(Sim::builder(), |rig| {
        let (heap, [stream]) = (Heap::new(rig.device())?, rig.streams());
        let (raw, handle) = (RawHeap::new(&heap), stream.raw());
        let older = unsafe { raw.allocate(MIB, handle) }?;
        let memory = unsafe { raw.begin_capture(&[handle]) }?;
        let capture = ForeignCapture::begin(&stream, ForeignCapture::MODES[0])?;
        let inside = unsafe { raw.allocate(MIB, handle) }?;
        [older, inside].into_iter().try_for_each(|block| unsafe { raw.free(block, handle) })?;
        let refuses_all = || {
            [older, inside, 512].into_iter().all(|block| {
                is_refused(unsafe { raw.free(block, handle) })
                    && is_refused(memory.keep(block))
                    && is_refused(raw.record_stream(block, handle))
            })
        };
        assert!(refuses_all());
        capture.end().and(memory.end())?;
        assert!(refuses_all() && memory.add_stream(handle).is_err());
        assert_eq!(heap.usage()?.blocks, 2);
        drop(memory);
        assert_eq!(heap.usage()?.blocks, 0);
        Ok(())
    });
}
