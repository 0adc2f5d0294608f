use std::collections::HashSet;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use gpu_sys::{EventFlags, RawStream};

use crate::rig::{LONG, Outcome, Rig};

on_both!(
    clamps_priorities,
    never_reuses_an_id,
    is_busy_until_its_work_has_run,
    runs_host_functions_in_order,
    polling_ends,
    a_destroyed_stream_finishes_its_work,
    null_is_the_legacy_stream,
    each_thread_has_its_own_default_stream,
    default_streams_wait_for_each_other,
    created_streams_ignore_the_legacy_stream,
);

fn clamps_priorities(rig: &Rig) -> Outcome {
    let (urgent, lax) = rig.stream_priorities(0)?.into_inner();
    assert!(urgent < lax && lax == 0);
    for (asked, given) in [(urgent, urgent), (lax, lax), (urgent - 100, urgent), (100, lax)] {
        let stream = rig.stream_create(0, asked)?;
        assert_eq!(unsafe { rig.stream_priority(0, stream) }?, given);
        unsafe { rig.stream_destroy(0, stream) }?;
    }
    assert_eq!(unsafe { rig.stream_priority(0, RawStream::LEGACY) }?, 0);
    Ok(())
}

fn never_reuses_an_id(rig: &Rig) -> Outcome {
    let mut ids = HashSet::from([unsafe { rig.stream_id(0, RawStream::LEGACY) }?]);
    for _ in 0..20 {
        let stream = rig.stream_create(0, 0)?;
        assert!(!stream.is_default());
        assert!(ids.insert(unsafe { rig.stream_id(0, stream) }?));
        unsafe { rig.stream_destroy(0, stream) }?;
    }
    Ok(())
}

fn is_busy_until_its_work_has_run(rig: &Rig) -> Outcome {
    let stream = rig.stream();
    unsafe {
        assert!(rig.stream_query(0, stream)?);
        let stall = rig.stall(stream);
        assert!(!rig.stream_query(0, stream)?);
        assert!(!rig.stream_is_capturing(0, stream)?);
        drop(stall);
        rig.stream_synchronize(0, stream)?;
        assert!(rig.stream_query(0, stream)?);
    }
    Ok(())
}

fn runs_host_functions_in_order(rig: &Rig) -> Outcome {
    let (stream, (log, ran)) = (rig.stream(), mpsc::channel());
    for index in 0..50 {
        let log = log.clone();
        rig.call(stream, move || _ = log.send(index));
    }
    unsafe { rig.stream_synchronize(0, stream) }?;
    assert!(ran.try_iter().eq(0..50));
    Ok(())
}

fn polling_ends(rig: &Rig) -> Outcome {
    let (stream, (log, ran), start) = (rig.stream(), mpsc::channel(), Instant::now());
    rig.call(stream, move || _ = log.send(()));
    while !unsafe { rig.stream_query(0, stream) }? {
        assert!(start.elapsed() < LONG);
        thread::yield_now();
    }
    assert_eq!(ran.try_recv(), Ok(()));
    Ok(())
}

fn a_destroyed_stream_finishes_its_work(rig: &Rig) -> Outcome {
    let (stream, (log, ran)) = (rig.stream_create(0, 0)?, mpsc::channel());
    let stall = rig.stall(stream);
    rig.call(stream, move || _ = log.send(()));
    let id = unsafe { rig.stream_id(0, stream) }?;
    unsafe { rig.stream_destroy(0, stream) }?;
    // It may well have the same handle.
    let next = rig.stream();
    assert!(unsafe { rig.stream_query(0, next)? && rig.stream_id(0, next)? != id });
    assert!(ran.try_recv().is_err());
    drop(stall);
    rig.synchronize(0)?;
    assert_eq!(ran.try_recv(), Ok(()));
    Ok(())
}

fn null_is_the_legacy_stream(rig: &Rig) -> Outcome {
    unsafe {
        assert_eq!(rig.stream_id(0, RawStream::NULL)?, rig.stream_id(0, RawStream::LEGACY)?);
        let _stall = rig.stall(RawStream::NULL);
        assert!(!rig.stream_query(0, RawStream::LEGACY)?);
    }
    Ok(())
}

fn each_thread_has_its_own_default_stream(rig: &Rig) -> Outcome {
    let driver = &rig.driver;
    let id = || unsafe { driver.stream_id(0, RawStream::PER_THREAD) };
    assert_eq!(id()?, id()?);
    assert_ne!(id()?, unsafe { rig.stream_id(0, RawStream::LEGACY) }?);
    assert_ne!(id()?, thread::scope(|scope| scope.spawn(id).join().unwrap())?);
    Ok(())
}

fn default_streams_wait_for_each_other(rig: &Rig) -> Outcome {
    let (legacy, per_thread) = (RawStream::LEGACY, RawStream::PER_THREAD);
    for (first, second) in [(legacy, per_thread), (per_thread, legacy)] {
        let (event, (log, ran)) = (rig.event(EventFlags::NONE), mpsc::channel());
        let (stall, earlier) = (rig.stall(first), log.clone());
        rig.call(first, move || _ = earlier.send(1));
        rig.call(second, move || _ = log.send(2));
        unsafe {
            rig.event_record(0, event, second)?;
            assert!(!rig.event_query(0, event)?);
            drop(stall);
            rig.event_synchronize(0, event)?;
        }
        assert!(ran.try_iter().eq([1, 2]));
    }
    Ok(())
}

fn created_streams_ignore_the_legacy_stream(rig: &Rig) -> Outcome {
    let stream = rig.stream();
    for (busy, other) in [(RawStream::LEGACY, stream), (stream, RawStream::LEGACY)] {
        let stall = rig.stall(busy);
        assert!(unsafe { rig.stream_query(0, other) }?);
        drop(stall);
        rig.synchronize(0)?;
    }
    Ok(())
}
