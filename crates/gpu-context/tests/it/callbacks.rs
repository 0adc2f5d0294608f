use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use gpu_context::*;
use gpu_sim::Status;
use gpu_testkit::{Rig, Sim, on_both};

use crate::words::*;

/// It only keeps a failing test from hanging.
const LONG: Duration = Duration::from_secs(20);

on_both! {
    fn callbacks_run_in_order_and_only_after_the_work(rig) {
        let (context, mut event) = (Context::new(rig.device())?, Event::new());
        let (sender, seen) = channel();
        let stall = rig.stall(context.stream());
        for number in 0..100 {
            let sender = sender.clone();
            let callback = move |outcome: Result<(), _>| sender.send((number, outcome.is_ok())).unwrap();
            match number % 2 {
                0 => context.add_callback(callback)?,
                _ => context.record_with_callback(&mut event, callback)?,
            }
        }
        assert!(seen.recv_timeout(Duration::from_millis(20)).is_err() && !event.is_complete()?);
        drop(stall);
        context.synchronize_callbacks()?;
        assert!(seen.try_iter().eq((0..100).map(|number| (number, true))) && event.is_complete()?);
    }

    fn a_blocked_callback_does_not_stall_the_stream(rig) {
        let (context, axpy) = setup(rig)?;
        let (open, gate) = channel();
        context.add_callback(move |_| gate.recv_timeout(LONG).unwrap())?;
        let x = upload(&context, &[2; 8])?;
        assert_eq!(download(&context, &axpy.of(&context, 2, &x, &x)?)?, [6; 8]);
        open.send(())?;
        context.synchronize_callbacks()?;
    }

    fn a_callback_may_use_the_gpu_drop_buffers_and_add_callbacks(rig) {
        let (context, axpy) = setup(rig)?;
        let (context, (sender, seen)) = (Arc::new(context), channel());
        let (inner, x) = (context.clone(), upload(&context, &[2; 8])?);
        context.add_callback(move |_| {
            let out = download(&inner, &axpy.of(&inner, 3, &x, &x).unwrap()).unwrap();
            let itself = inner.synchronize_callbacks();
            assert!(matches!(itself, Err(Error::Core(CoreError::WouldDeadlock { .. }))));
            inner.add_callback(move |_| sender.send(out).unwrap()).unwrap();
        })?;
        assert_eq!(seen.recv_timeout(LONG)?, [8; 8]);
        context.synchronize_callbacks()?;
        assert_eq!(context.memory().usage()?.live, 0);
    }

    fn a_panic_reaches_the_waiter_once_and_later_callbacks_run(rig) {
        let (context, (sender, seen)) = (Context::new(rig.device())?, channel());
        context.add_callback(|_| panic!("on purpose {}", 1))?;
        context.add_callback(move |_| sender.send(()).unwrap())?;
        let error = context.synchronize_callbacks().unwrap_err();
        assert_eq!((error.to_string(), seen.try_recv()), ("a callback panicked: on purpose 1".into(), Ok(())));
        context.synchronize_callbacks()?;
    }

    fn a_sleeping_worker_wakes_for_each_of_many_threads(rig) {
        let context = Context::new(rig.device())?;
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let context = &context;
                scope.spawn(move || {
                    for round in 0..20 {
                        let (sender, seen) = channel();
                        context.add_callback(move |_| sender.send(()).unwrap()).unwrap();
                        context.synchronize_callbacks().unwrap();
                        assert_eq!(seen.try_recv(), Ok(()));
                        std::thread::sleep(Duration::from_millis((thread + round) % 5));
                    }
                });
            }
        });
    }

    fn waiting_for_callbacks_under_a_guard_is_an_error(rig) {
        let context = Context::new(rig.device())?;
        let waited = context.with_workspace(1, |_| context.synchronize_callbacks());
        assert!(matches!(waited, Err(Error::Core(CoreError::WouldDeadlock { .. }))));
    }
}

#[test]
fn a_callback_outlives_its_stream() {
    let (sim, (sender, seen)) = (Sim::new(), channel());
    let stream = Device::with_driver(sim.clone(), 0).unwrap().stream().unwrap();
    let hold = sim.hold(0, stream.raw());
    stream.add_callback(move |outcome| sender.send(outcome.is_ok()).unwrap()).unwrap();
    drop((stream, hold));
    assert_eq!(seen.recv_timeout(LONG), Ok(true));
}

#[test]
fn callbacks_are_told_of_a_failed_device() {
    Rig::on_sim(Sim::builder(), |rig| {
        let (context, (sender, seen)) = (Context::new(rig.device())?, channel());
        let _stall = rig.stall(context.stream());
        for sender in [sender.clone(), sender] {
            context.add_callback(move |outcome| sender.send(outcome).unwrap())?;
        }
        rig.sim().unwrap().poison(0, Status::ILLEGAL_ADDRESS);
        context.synchronize_callbacks()?;
        let told = |outcome: &_| matches!(outcome, Err(CoreError::Driver(error)) if error.status == Status::ILLEGAL_ADDRESS);
        assert_eq!(seen.try_iter().filter(told).count(), 2);
        assert!(context.add_callback(drop).is_err());
        Ok(())
    });
}
