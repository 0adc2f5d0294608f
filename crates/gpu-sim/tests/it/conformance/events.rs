use std::sync::mpsc;
use std::time::Duration;

use gpu_sys::{EventFlags, Status, Version};

use crate::rig::{Outcome, Rig, status};

on_both!(
    an_unrecorded_event_is_complete,
    completes_with_the_work_before_it,
    a_wait_keeps_the_record_that_it_was_given,
    a_wait_outlives_its_event,
    a_device_record_covers_destroyed_streams,
    measures_time,
    rejects_timing_across_processes,
    rejects_elapsed_time_without_two_timestamps,
);

fn an_unrecorded_event_is_complete(rig: &Rig) -> Outcome {
    let stream = rig.stream();
    for flags in [EventFlags::NONE, EventFlags::TIMING, EventFlags::INTERPROCESS] {
        let event = rig.event(flags);
        unsafe {
            assert!(rig.event_query(0, event)?);
            rig.event_synchronize(0, event)?;
            rig.stream_wait(0, stream, event)?;
            rig.stream_synchronize(0, stream)?;
        }
    }
    Ok(())
}

fn completes_with_the_work_before_it(rig: &Rig) -> Outcome {
    let stream = rig.stream();
    for flags in [EventFlags::NONE, EventFlags::TIMING, EventFlags::BLOCKING_SYNC] {
        let (event, (log, ran)) = (rig.event(flags), mpsc::channel());
        let stall = rig.stall(stream);
        rig.call(stream, move || _ = log.send(()));
        unsafe {
            rig.event_record(0, event, stream)?;
            assert!(!rig.event_query(0, event)?);
            drop(stall);
            rig.event_synchronize(0, event)?;
            assert!(rig.event_query(0, event)?);
        }
        assert_eq!(ran.try_recv(), Ok(()));
    }
    Ok(())
}

fn a_wait_keeps_the_record_that_it_was_given(rig: &Rig) -> Outcome {
    let (slow, waiting, idle) = (rig.stream(), rig.stream(), rig.stream());
    let (event, after) = (rig.event(EventFlags::NONE), rig.event(EventFlags::NONE));
    let stall = rig.stall(slow);
    unsafe {
        rig.event_record(0, event, slow)?;
        rig.stream_wait(0, waiting, event)?;
        rig.event_record(0, event, idle)?;
        rig.event_record(0, after, waiting)?;
        assert!(!rig.event_query(0, after)?);
        drop(stall);
        rig.event_synchronize(0, after)
    }
}

fn a_wait_outlives_its_event(rig: &Rig) -> Outcome {
    let (slow, waiting, (log, ran)) = (rig.stream(), rig.stream(), mpsc::channel());
    let (event, after) = (rig.event_create(0, EventFlags::NONE)?, rig.event(EventFlags::NONE));
    let stall = rig.stall(slow);
    rig.call(slow, move || _ = log.send(()));
    unsafe {
        rig.event_record(0, event, slow)?;
        rig.stream_wait(0, waiting, event)?;
        rig.event_destroy(0, event)?;
        rig.event_record(0, after, waiting)?;
        assert!(!rig.event_query(0, after)?);
        drop(stall);
        rig.stream_synchronize(0, waiting)?;
    }
    assert_eq!(ran.try_recv(), Ok(()));
    Ok(())
}

fn a_device_record_covers_destroyed_streams(rig: &Rig) -> Outcome {
    let event = rig.event(EventFlags::NONE);
    if rig.version() < Version::new(12, 5) {
        assert_eq!(status(unsafe { rig.event_record_device(0, event) }), Status::NOT_SUPPORTED);
        return Ok(());
    }
    let (stream, (log, ran)) = (rig.stream_create(0, 0)?, mpsc::channel());
    let stall = rig.stall(stream);
    rig.call(stream, move || _ = log.send(()));
    unsafe {
        rig.stream_destroy(0, stream)?;
        rig.event_record_device(0, event)?;
        assert!(!rig.event_query(0, event)?);
        drop(stall);
        rig.event_synchronize(0, event)?;
    }
    assert_eq!(ran.try_recv(), Ok(()));
    Ok(())
}

fn measures_time(rig: &Rig) -> Outcome {
    let stream = rig.stream();
    let (start, end) = (rig.event(EventFlags::TIMING), rig.event(EventFlags::TIMING));
    unsafe {
        rig.event_record(0, start, stream)?;
        rig.event_synchronize(0, start)?;
        rig.call(stream, || std::thread::sleep(Duration::from_millis(10)));
        rig.event_record(0, end, stream)?;
        rig.event_synchronize(0, end)?;
        let milliseconds = rig.event_elapsed(0, start, end)?;
        assert!((9.0..60_000.0).contains(&milliseconds), "{milliseconds}");
    }
    Ok(())
}

fn rejects_timing_across_processes(rig: &Rig) -> Outcome {
    let error = rig.event_create(0, EventFlags::TIMING | EventFlags::INTERPROCESS).unwrap_err();
    assert_eq!((error.call, error.status), ("cuEventCreate", Status::INVALID_VALUE));
    Ok(())
}

fn rejects_elapsed_time_without_two_timestamps(rig: &Rig) -> Outcome {
    let stream = rig.stream();
    let (start, end) = (rig.event(EventFlags::TIMING), rig.event(EventFlags::TIMING));
    let untimed = rig.recorded(stream);
    unsafe {
        rig.event_record(0, start, stream)?;
        rig.stream_synchronize(0, stream)?;
        assert_eq!(status(rig.event_elapsed(0, start, untimed)), Status::INVALID_HANDLE);
        assert_eq!(status(rig.event_elapsed(0, start, end)), Status::INVALID_HANDLE);
        let _stall = rig.stall(stream);
        rig.event_record(0, end, stream)?;
        assert_eq!(status(rig.event_elapsed(0, start, end)), Status::NOT_READY);
    }
    Ok(())
}
