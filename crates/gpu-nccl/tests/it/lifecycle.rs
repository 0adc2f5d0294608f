//! Waiting, sharing, shutting down, and what is kept alive meanwhile.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use gpu_alloc::Direct;
use gpu_nccl::{Cause, CoreError, Error, Manager, OperationState, Reduction, UniqueId};
use gpu_sys::nccl::{Collectives, Membership};
use gpu_testkit::{Rig, Sim};

use crate::features::sum_of_ranks;
use crate::job::{Rank, on_sim, options, until};

fn hold(at: &Rank) -> gpu_sim::Hold {
    at.sim.as_ref().unwrap().hold(at.device.ordinal(), at.stream.raw())
}

#[test]
fn work_can_be_polled_timed_and_ordered_before_another_stream() {
    on_sim(1, |at| {
        let (comm, other, held) = (at.join()?, at.device.stream()?, hold(at));
        let work = comm.barrier(&at.stream)?;
        work.make_wait(&other)?;
        assert!(!work.is_complete()? && !other.is_idle()?);
        let waited = work.synchronize_timeout(Duration::from_millis(20));
        assert!(matches!(waited, Err(Error::Core(CoreError::Timeout { .. }))));
        assert_eq!(comm.dump()?.operations[0].state, OperationState::Queued);
        drop(held);
        other.synchronize()?;
        assert!(work.is_complete()?);
        // What had finished stays a success.
        comm.abort();
        Ok(work.synchronize()?)
    });
}

#[test]
fn a_failure_wakes_a_task_whose_stream_stays_stuck() {
    on_sim(1, |at| {
        let (comm, _held) = (at.join()?, hold(at));
        let work = comm.barrier(&at.stream)?;
        let task = thread::spawn(|| pollster::block_on(work.into_future()));
        thread::sleep(Duration::from_millis(20));
        comm.abort();
        let outcome = task.join().unwrap();
        assert!(matches!(outcome, Err(Error::Failed(f)) if matches!(f.cause, Cause::Aborted)));
        Ok(())
    });
}

#[test]
fn a_shutdown_finishes_queued_work_and_takes_no_more() {
    on_sim(2, |at| {
        let (comm, mut x) = (at.join()?, at.upload(&[at.rank + 1]));
        let work = comm.all_reduce_in_place(&mut x, Reduction::Sum, &at.stream)?;
        comm.clone().shutdown()?;
        assert!(work.is_complete()? && at.download(&x) == [3]);
        assert!(matches!(comm.barrier(&at.stream), Err(Error::Closed)));
        assert!(matches!(
            comm.all_gather_in_place(&mut at.upload(&[0; 2]), &at.stream),
            Err(Error::Closed)
        ));
        Ok(comm.shutdown()?)
    });
}

#[test]
fn a_panic_aborts_rather_than_waits() {
    on_sim(2, |at| {
        let comm = at.join()?;
        sum_of_ranks(at, &comm)?;
        if at.rank == 0 {
            let mut work = None;
            let panicked = catch_unwind(AssertUnwindSafe(|| {
                let comm = comm;
                work = comm.barrier(&at.stream).ok();
                std::panic::resume_unwind(Box::new(()));
            }));
            assert!(
                panicked.is_err() && matches!(work.unwrap().is_complete(), Err(Error::Failed(_)))
            );
        }
        at.signal("over");
        at.await_signal("over", [0]);
        Ok(())
    });
}

#[test]
fn threads_share_a_communicator_and_the_ring_stays_bounded() {
    on_sim(2, |at| {
        let comm = at.join()?;
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let stream = at.device.stream().unwrap();
                    (0..50).for_each(|_| drop(comm.barrier(&stream).unwrap()));
                    comm.synchronize().unwrap();
                });
            }
        });
        let numbers: Vec<_> = comm.dump()?.operations.iter().map(|o| o.number).collect();
        assert_eq!(numbers, Vec::from_iter(72..200));
        Ok(())
    });
}

#[test]
fn a_registered_buffer_outlives_the_operations_queued_before_its_drop() {
    on_sim(1, |at| {
        let (comm, sim) = (at.join()?, at.sim.as_ref().unwrap());
        let (mut x, held) = (comm.register(at.upload(&[1u8; 8]))?, hold(at));
        comm.all_reduce_in_place(&mut x, Reduction::Sum, &at.stream)?;
        drop(x);
        let polls = sim.calls_to("comm_poll");
        until(|| sim.calls_to("comm_poll") > polls + 2);
        assert_eq!(sim.calls_to("comm_deregister"), 0);
        let relaxed = sim.calls_to("relax_thread");
        drop(held);
        until(|| sim.calls_to("comm_deregister") == 1);
        // The thread that frees it must not spoil another library's capture.
        until(|| sim.calls_to("relax_thread") > relaxed);
        Ok(())
    });
}

#[test]
fn an_adopted_handle_is_destroyed_and_a_borrowed_one_never() {
    Rig::on_sim(Sim::builder().devices(2), |rig| {
        let (sim, [device, wrong]) = (rig.sim().unwrap(), rig.devices()) else { panic!() };
        let raw = sim.comm_init(
            UniqueId::new(device)?.as_bytes(),
            Membership { rank: 0, size: 1, device: 0 },
        )?;
        // SAFETY: the handle is formed, and used by one communicator at a time.
        unsafe {
            assert!(matches!(
                options().adopt(raw, wrong),
                Err(Error::Core(CoreError::WrongDevice { .. }))
            ));
            options().borrow(raw, device, ())?.abort();
            assert_eq!(sim.calls_to("comm_abort") + sim.calls_to("comm_destroy"), 0);
            options().adopt(raw, device)?.barrier(&device.stream()?)?.synchronize()?;
        }
        assert_eq!(sim.calls_to("comm_destroy"), 1);
        Ok(())
    });
}

#[test]
fn a_manager_forms_each_communicator_once() {
    on_sim(4, |at| {
        let manager = Manager::new(at.rendezvous.clone(), &at.device, options());
        let pair = [at.rank % 2 + 2, at.rank % 2];
        let [first, second] = thread::scope(|scope| {
            [(); 2].map(|()| scope.spawn(|| manager.get("pair", &pair))).map(|t| t.join().unwrap())
        });
        let first = first?;
        assert_eq!(
            (first.id(), first.name(), first.rank()),
            (second?.id(), "pair", 1 - at.rank / 2)
        );
        assert_eq!(sum_of_ranks(at, &first)?, pair.iter().sum::<u32>());
        assert_ne!(manager.get("other", &pair)?.id(), first.id());
        assert_eq!(sum_of_ranks(at, &manager.world()?)?, 6);
        assert_eq!(manager.remove("pair", &pair).unwrap().id(), first.id());
        assert_ne!(manager.get("pair", &pair)?.id(), first.id());
        Ok(())
    });
}

#[test]
fn a_registered_buffer_whose_free_blocks_does_not_stop_the_watchdog() {
    on_sim(1, |at| {
        let options = options().timeout(Duration::from_millis(200));
        let (comm, _held) = (options.join(&at.rendezvous, &at.device)?, hold(at));
        drop(comm.register(Direct::device(&at.device)?.zeroed::<u32>(8, &at.stream)?)?);
        let outcome = comm.barrier(&at.stream)?.synchronize_timeout(Duration::from_secs(5));
        assert!(matches!(outcome, Err(Error::Failed(_))), "{outcome:?}");
        Ok(())
    });
}

#[test]
fn a_replay_beside_a_shutdown_is_refused_or_watched() {
    on_sim(1, |at| {
        for round in 0..10 {
            let (comm, mut x) = (at.join()?, at.upload(&[1u32]));
            let (graph, _) =
                at.stream.capture(|on| comm.all_reduce_in_place(&mut x, Reduction::Sum, on))?;
            let queued = thread::scope(|scope| {
                let replays = scope.spawn(|| (0..).take_while(|_| graph.replay().is_ok()).count());
                thread::sleep(Duration::from_micros(500 + round));
                comm.shutdown().map(|()| replays.join().unwrap())
            })?;
            assert_eq!(comm.dump()?.collectives, queued as u64);
        }
        Ok(())
    });
}

#[test]
fn events_are_reused_and_work_that_is_kept_stays_its_own() {
    on_sim(1, |at| {
        let (comm, sim) = (at.join()?, at.sim.as_ref().unwrap());
        let (kept, made) = (comm.barrier(&at.stream)?, sim.calls_to("event_create"));
        kept.synchronize()?;
        (0..50).try_for_each(|_| comm.barrier(&at.stream)?.synchronize())?;
        assert!(sim.calls_to("event_create") - made <= 3);
        let _held = hold(at);
        assert!(!comm.barrier(&at.stream)?.is_complete()? && kept.is_complete()?);
        Ok(())
    });
}
