//! Each driver call fails in turn.

use gpu_sim::Status;
use gpu_testkit::{Outcome, Rig, Schedule};

use crate::world::{BLOCK, WEIGHT, World, read, receive, send, two_processes, until};

/// The checker must find nothing after any failure, and unless a free was what failed, all memory is back.
fn sweep(scenario: fn(&World<'_>) -> Outcome, must_fail: &[&str]) {
    let mut failed = Vec::new();
    for nth in 0.. {
        let mut call = None;
        Rig::on_sim(two_processes().schedule(Schedule::Seeded(nth)), |rig| {
            let (world, sim) = (World::new(rig), rig.sim().unwrap());
            sim.fail_call(nth, Status::UNKNOWN);
            let outcome = scenario(&world);
            call = sim.failed_call();
            assert!(outcome.is_ok() || call.is_some(), "{outcome:?}");
            until(|| rig.device().memory_info().is_ok_and(|memory| memory.free == memory.total));
            Ok(())
        });
        let Some(call) = call else { break };
        failed.push(call);
    }
    assert!(must_fail.iter().all(|call| failed.contains(call)), "{failed:?}");
}

#[test]
fn publishing_and_attaching_lose_nothing() {
    let scenario = |world: &World<'_>| {
        let (_published, attached) = (world.publish()?, world.attach()?);
        assert_eq!(gpu_copy::to_vec(&attached.view::<f32>("weight")?, &world.second)?, WEIGHT);
        Ok(())
    };
    sweep(scenario, &["device_uuid", "page_export", "page_import", "grant_read_access", "unmap"]);
}

#[test]
fn a_channel_loses_nothing_and_works_after_a_failed_send_or_receive() {
    let scenario = |world: &World<'_>| {
        let (ours, theirs) = world.channel()?;
        send(&ours, 2, 5, &world.first).or_else(|_| send(&ours, 2, 5, &world.first)).unwrap();
        let again = |_| receive(&theirs, &world.second);
        let mut delivery = receive(&theirs, &world.second).or_else(again).unwrap();
        assert_eq!(read(&delivery.blocks[1], &world.second)?, [5; BLOCK]);
        theirs.send(&mut delivery.blocks, 0, &world.second)?;
        Ok(receive(&ours, &world.first).map(drop)?)
    };
    sweep(scenario, &["stream_write_value32", "stream_wait_value64", "host_unregister"]);
}
