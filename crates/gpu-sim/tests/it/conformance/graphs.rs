//! A wait for the whole device, which other cases make, spoils every capture on it. So these cases
//! rely on the GPU tests running one at a time.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use gpu_sys::{CaptureMode, MemoryKind, RawGraph, RawStream, Status};

use crate::rig::{Outcome, Rig, status};

on_both!(
    captured_work_runs_at_each_replay_and_not_before,
    a_capture_follows_events_to_other_streams,
    memory_can_come_and_go_during_a_capture,
    rejects_host_waits_in_a_capture_and_recovers,
    rejects_a_wait_for_work_outside_the_capture,
    rejects_a_branch_that_never_joins,
    rejects_capturing_twice_or_the_legacy_stream,
    a_capture_is_empty_until_it_has_work,
    probes_a_strict_capture_with_and_without_a_relaxed_thread,
    probes_the_legacy_stream_for_a_capture_that_it_would_wait_for,
);

fn end(rig: &Rig, stream: RawStream) -> RawGraph {
    let graph = unsafe { rig.capture_end(0, stream) }.unwrap();
    rig.at_end(move |driver| unsafe { driver.graph_destroy(0, graph) });
    graph
}

fn captured_work_runs_at_each_replay_and_not_before(rig: &Rig) -> Outcome {
    unsafe extern "C" fn count(runs: *mut c_void) {
        unsafe { &*runs.cast::<AtomicU32>() }.fetch_add(1, SeqCst);
    }
    let (recorder, player, runs) = (rig.stream(), rig.stream(), AtomicU32::new(0));
    let [from, to] = [(); 2].map(|()| rig.memory(MemoryKind::Device, 4));
    rig.write(to, &[0; 4], player);
    unsafe {
        rig.capture_begin(0, recorder)?;
        rig.copy(0, to, from, 4, recorder)?;
        rig.host_function(0, recorder, count, runs.as_ptr().cast())?;
        assert!(rig.stream_is_capturing(0, recorder)? && !rig.stream_is_capturing(0, player)?);
    }
    let graph = end(rig, recorder);
    assert_eq!(rig.read(to, 4, recorder), [0; 4]);
    for round in 1..4 {
        rig.write(from, &[round; 4], player);
        unsafe { rig.graph_launch(0, graph, player) }?;
        assert_eq!((rig.read(to, 4, player), runs.load(SeqCst)), (vec![round; 4], round.into()));
    }
    Ok(())
}

fn a_capture_follows_events_to_other_streams(rig: &Rig) -> Outcome {
    let (main, side, memory) = (rig.stream(), rig.stream(), rig.memory(MemoryKind::Device, 12));
    unsafe {
        rig.capture_begin(0, main)?;
        rig.fill(0, memory, 7, 4, main)?;
        rig.fence(main, side);
        assert!(rig.stream_is_capturing(0, side)?);
        rig.copy(0, memory + 4, memory, 4, side)?;
        rig.fence(side, main);
        rig.copy(0, memory + 8, memory + 4, 4, main)?;
        let graph = end(rig, main);
        assert!(!rig.stream_is_capturing(0, side)?);
        rig.graph_launch(0, graph, main)?;
    }
    assert_eq!(rig.read(memory, 12, main), [7; 12]);
    Ok(())
}

fn memory_can_come_and_go_during_a_capture(rig: &Rig) -> Outcome {
    let (stream, other) = (rig.stream(), rig.stream());
    unsafe { rig.capture_begin(0, stream) }?;
    let kept = rig.memory(MemoryKind::Device, 4);
    unsafe { rig.fill(0, kept, 3, 4, stream) }?;
    for kind in [MemoryKind::Device, MemoryKind::Pinned] {
        let passing = rig.allocate(0, kind, 4)?;
        rig.write(passing, &[1; 4], other);
        assert!(unsafe { rig.event_query(0, rig.recorded(other)) }.is_ok());
        unsafe { rig.free(0, kind, passing) }?;
    }
    unsafe { rig.graph_launch(0, end(rig, stream), stream) }?;
    assert_eq!(rig.read(kept, 4, stream), [3; 4]);
    Ok(())
}

fn rejects_host_waits_in_a_capture_and_recovers(rig: &Rig) -> Outcome {
    let (stream, memory) = (rig.stream(), rig.memory(MemoryKind::Device, 4));
    let unsupported = Status::STREAM_CAPTURE_UNSUPPORTED;
    let calls: [(&dyn Fn() -> Status, _); 4] = [
        (&|| status(unsafe { rig.stream_synchronize(0, stream) }), unsupported),
        (&|| status(unsafe { rig.stream_query(0, stream) }), unsupported),
        (&|| status(rig.synchronize(0)), unsupported),
        (&|| status(unsafe { rig.event_query(0, rig.recorded(stream)) }), Status::CAPTURED_EVENT),
    ];
    for (call, expected) in calls {
        unsafe { rig.capture_begin(0, stream) }?;
        let refused = call();
        let later = status(unsafe { rig.fill(0, memory, 1, 4, stream) });
        let ended = status(unsafe { rig.capture_end(0, stream) });
        let spoiled = Status::STREAM_CAPTURE_INVALIDATED;
        assert_eq!([refused, later, ended], [expected, spoiled, spoiled]);
        unsafe { rig.fill(0, memory, 2, 4, stream) }?;
        assert_eq!(rig.read(memory, 4, stream), [2; 4]);
    }
    Ok(())
}

fn rejects_a_wait_for_work_outside_the_capture(rig: &Rig) -> Outcome {
    let (stream, other, memory) = (rig.stream(), rig.stream(), rig.memory(MemoryKind::Device, 4));
    unsafe {
        rig.fill(0, memory, 1, 4, other)?;
        let _stall = rig.stall(other);
        let event = rig.recorded(other);
        rig.capture_begin(0, stream)?;
        let (waited, ended) = (rig.stream_wait(0, stream, event), rig.capture_end(0, stream));
        assert_eq!(status(waited), Status::STREAM_CAPTURE_ISOLATION);
        assert_eq!(status(ended), Status::STREAM_CAPTURE_INVALIDATED);
    }
    Ok(())
}

fn rejects_a_branch_that_never_joins(rig: &Rig) -> Outcome {
    let (main, side, memory) = (rig.stream(), rig.stream(), rig.memory(MemoryKind::Device, 4));
    unsafe {
        rig.capture_begin(0, main)?;
        rig.fence(main, side);
        rig.fill(0, memory, 1, 4, side)?;
        assert_eq!(status(rig.capture_end(0, main)), Status::STREAM_CAPTURE_UNJOINED);
    }
    Ok(())
}

fn rejects_capturing_twice_or_the_legacy_stream(rig: &Rig) -> Outcome {
    let stream = rig.stream();
    let begin = |stream| status(unsafe { rig.capture_begin(0, stream) });
    assert_eq!(begin(RawStream::LEGACY), Status::STREAM_CAPTURE_UNSUPPORTED);
    let twice = [begin(stream), begin(stream)];
    end(rig, stream);
    assert_eq!(twice, [Status::SUCCESS, Status::ILLEGAL_STATE]);
    Ok(())
}

fn a_capture_is_empty_until_it_has_work(rig: &Rig) -> Outcome {
    let (stream, memory) = (rig.stream(), rig.memory(MemoryKind::Device, 4));
    let empty = || unsafe { rig.capture_is_empty(0, stream) };
    let outside = empty();
    unsafe { rig.capture_begin(0, stream) }?;
    rig.recorded(stream);
    let before = empty();
    let after = unsafe { rig.fill(0, memory, 1, 4, stream) }.and_then(|()| empty());
    end(rig, stream);
    assert_eq!([outside?, before?, after?], [false, true, false]);
    Ok(())
}

fn probes_a_strict_capture_with_and_without_a_relaxed_thread(rig: &Rig) -> Outcome {
    let (stream, event) = (rig.stream(), rig.recorded(rig.stream()));
    let query = || status(unsafe { rig.event_query(0, event) });
    for mode in [CaptureMode::Global, CaptureMode::ThreadLocal] {
        unsafe { rig.capture_begin_in(0, stream, mode) }?;
        let before = rig.exchange_capture_mode(0, CaptureMode::Relaxed)?;
        let relaxed = query();
        let during = rig.exchange_capture_mode(0, before)?;
        let statuses = [relaxed, query(), status(unsafe { rig.capture_end(0, stream) })];
        assert_eq!([before, during], [CaptureMode::Global, CaptureMode::Relaxed]);
        assert_eq!(
            statuses,
            [
                Status::SUCCESS,
                Status::STREAM_CAPTURE_UNSUPPORTED,
                Status::STREAM_CAPTURE_INVALIDATED
            ]
        );
    }
    Ok(())
}

fn probes_the_legacy_stream_for_a_capture_that_it_would_wait_for(rig: &Rig) -> Outcome {
    let ask =
        || unsafe { rig.stream_is_capturing(0, RawStream::LEGACY) }.map_err(|error| error.status);
    for (stream, expected) in
        [(RawStream::PER_THREAD, Err(Status::STREAM_CAPTURE_IMPLICIT)), (rig.stream(), Ok(false))]
    {
        unsafe { rig.capture_begin(0, stream) }?;
        let answer = ask();
        end(rig, stream);
        assert_eq!(answer, expected);
    }
    Ok(())
}
