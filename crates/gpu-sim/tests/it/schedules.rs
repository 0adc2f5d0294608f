//! When work runs.

use std::collections::HashSet;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use gpu_sim::{Driver, MemoryKind, RawStream, ReportKind, Schedule, Sim, Status};

use crate::rig::{LONG, Outcome, Rig, kinds, status};

fn note(rig: &Rig<Sim>, stream: RawStream, log: &mpsc::Sender<usize>, value: usize) {
    let log = log.clone();
    rig.call(stream, move || _ = log.send(value));
}

#[test]
fn background_work_runs_with_no_further_call() {
    let (rig, (log, ran)) = (Rig::sim(Schedule::Background), mpsc::channel());
    rig.call(rig.stream(), move || _ = log.send(thread::current().id()));
    assert_ne!(ran.recv_timeout(LONG).unwrap(), thread::current().id());
}

#[test]
fn blocked_work_stalls_only_its_own_stream() {
    let (rig, (log, ran)) = (Rig::sim(Schedule::Background), mpsc::channel());
    let stalls: Vec<_> = (0..20).map(|_| rig.stall(rig.stream())).collect();
    note(&rig, rig.stream(), &log, 1);
    assert_eq!(ran.recv_timeout(LONG / 2), Ok(1));
    drop(stalls);
    assert_eq!(kinds(&rig.end()), []);
}

#[test]
fn a_seed_fixes_the_order_and_seeds_differ() {
    let order = |seed| {
        let (rig, (log, ran)) = (Rig::sim(Schedule::Seeded(seed)), mpsc::channel());
        let streams = [rig.stream(), rig.stream(), rig.stream()];
        (0..12).for_each(|index| note(&rig, streams[index % 3], &log, index));
        rig.synchronize(0).unwrap();
        ran.try_iter().collect::<Vec<_>>()
    };
    let orders: Vec<_> = (0..20).map(order).collect();
    assert!((0..20).map(order).eq(orders.clone()));
    assert!(orders.iter().collect::<HashSet<_>>().len() >= 10);
    for (order, stream) in orders.iter().flat_map(|order| [0, 1, 2].map(|s| (order, s))) {
        assert!(order.iter().copied().filter(|i| i % 3 == stream).eq((stream..12).step_by(3)));
    }
}

#[test]
fn seeded_work_stays_on_the_callers_thread() {
    let (rig, (log, ran)) = (Rig::sim(Schedule::Seeded(3)), mpsc::channel());
    rig.call(rig.stream(), move || _ = log.send(thread::current().id()));
    rig.synchronize(0).unwrap();
    assert_eq!(ran.try_recv(), Ok(thread::current().id()));
}

#[test]
fn manual_work_runs_a_step_at_a_time() -> Outcome {
    let (rig, (log, ran)) = (Rig::sim(Schedule::Manual), mpsc::channel());
    let (a, b, c) = (rig.stream(), rig.stream(), rig.stream());
    assert!(unsafe { rig.event_query(0, rig.recorded(a)) }?);
    note(&rig, a, &log, 1);
    rig.fence(a, b);
    note(&rig, b, &log, 2);
    (3..6).for_each(|value| note(&rig, c, &log, value));
    assert!(!unsafe { rig.stream_query(0, a) }? && !rig.step_stream(0, b));
    assert!(rig.step_stream(0, c) && rig.step() && rig.step_stream(0, b));
    assert!(ran.try_iter().eq([3, 1, 2]));

    note(&rig, a, &log, 6);
    unsafe { rig.stream_synchronize(0, a) }?;
    assert!(ran.try_iter().eq([6]));
    assert!(rig.step() && rig.step() && !rig.step());
    assert!(ran.try_iter().eq([4, 5]));
    Ok(())
}

#[test]
fn a_pageable_copy_may_read_its_source_late() -> Outcome {
    let rig = Rig::sim(Schedule::Manual);
    let (stream, memory, mut source) = (rig.stream(), rig.memory(MemoryKind::Device, 1), 1u8);
    let source = &raw mut source;
    unsafe {
        rig.copy(0, memory, source as u64, 1, stream)?;
        source.write(2);
    }
    assert_eq!(rig.read(memory, 1, stream), [2]);
    Ok(())
}

#[test]
fn a_hold_stalls_later_work_until_another_thread_drops_it() -> Outcome {
    for schedule in [Schedule::Background, Schedule::Seeded(1), Schedule::Manual] {
        let (rig, (log, ran)) = (Rig::sim(schedule), mpsc::channel());
        let (held, waiting) = (rig.stream(), rig.stream());
        note(&rig, held, &log, 1);
        let (before, hold) = (rig.recorded(held), rig.hold(0, held));
        rig.fence(held, waiting);
        note(&rig, waiting, &log, 2);
        unsafe { rig.event_synchronize(0, before) }?;
        assert!(!rig.step() && !unsafe { rig.stream_query(0, waiting) }?);
        assert!(ran.try_iter().eq([1]));

        let sim = rig.driver.clone();
        let release = thread::spawn(move || {
            while sim.calls_to("synchronize") == 0 {
                thread::yield_now();
            }
            drop(hold);
        });
        rig.synchronize(0)?;
        release.join().unwrap();
        assert!(ran.try_iter().eq([2]));
        assert_eq!(kinds(&rig.end()), []);
    }
    Ok(())
}

#[test]
fn a_synchronize_behind_a_lasting_hold_is_a_deadlock() {
    for schedule in [Schedule::Background, Schedule::Seeded(1), Schedule::Manual] {
        let patience = Duration::from_millis(10);
        let rig = Rig::new(Sim::builder().schedule(schedule).patience(patience).build());
        let (held, waiting) = (rig.stream(), rig.stream());
        let hold = rig.hold(0, held);
        rig.fence(held, waiting);
        assert_eq!(status(unsafe { rig.stream_synchronize(0, waiting) }), Status::LAUNCH_TIMEOUT);
        drop(hold);
        assert_eq!(kinds(&rig.end()), [ReportKind::Deadlock]);
    }
}

#[test]
fn finish_runs_held_work_too() {
    let (rig, (log, ran)) = (Rig::sim(Schedule::Manual), mpsc::channel());
    let _hold = rig.hold(0, RawStream::LEGACY);
    note(&rig, RawStream::LEGACY, &log, 1);
    assert_eq!((kinds(&rig.finish()), ran.try_recv()), (vec![], Ok(1)));
}

#[test]
fn holding_or_stepping_an_unknown_stream_is_reported() {
    let sim = Sim::new();
    drop(sim.hold(0, RawStream(12345)));
    assert!(!sim.step_stream(1, RawStream::LEGACY));
    assert_eq!(kinds(&sim.finish()), [ReportKind::InvalidHandle; 2]);
}
