//! A channel whose other side dies or stalls.

use std::time::Duration;

use gpu_alloc::Heap;
use gpu_share::{Channel, Error};

use crate::world::{BLOCK, LONG, World, fill, on_sim, read, receive, send, until};

/// A channel on which the given side soon gives up. A loaded machine may make it do so too early, before
/// the test has begun, and then it is tried again with more patience.
fn impatient<T>(
    world: &World<'_>,
    mut begin: impl FnMut(&Channel, &Channel) -> gpu_share::Result<T>,
) -> (Channel, Channel, T) {
    let timeouts = [100, 400, 1600, 6400].map(Duration::from_millis);
    let attempt = |timeout| {
        let (ours, theirs) = world.channel_with(LONG, timeout).ok()?;
        let begun = begin(&ours, &theirs).ok()?;
        Some((ours, theirs, begun))
    };
    timeouts.into_iter().find_map(attempt).unwrap()
}

on_both! {
    fn a_stalled_sender_fails_the_channel_and_the_stream_runs_on(world) {
        let (ours, theirs, (stall, early, late)) = impatient(world, |ours, theirs| {
            send(ours, 1, 1, &world.first)?;
            let early = receive(theirs, &world.second)?;
            early.arrival.synchronize()?;
            let stall = world.rig.stall(&world.first);
            send(ours, 1, 2, &world.first)?;
            Ok((stall, early, receive(theirs, &world.second)?))
        });
        world.second.synchronize()?;
        fails!(late.arrival.is_complete(), Error::Late { .. } | Error::Silent { .. });
        // The signal comes after all, but the stream has gone on without it.
        drop(stall);
        world.first.synchronize()?;
        assert!(late.arrival.is_complete().is_err() && early.arrival.is_complete()?);
        assert_eq!(read(&early.blocks[0], &world.second)?, [1; BLOCK]);
        assert!(theirs.take("kv", 0).is_err());
        fails!(receive(&ours, &world.first), Error::PeerGone);
    }

    /// Its stream reaches the send, but with bytes that never arrived.
    fn a_side_that_gave_up_is_not_believed(world) {
        let other = world.first.device().stream()?;
        let (_ours, _theirs, (stall, returned)) = impatient(world, |ours, theirs| {
            let mut blocks = ours.take("kv", 1)?;
            fill(&mut blocks, 1, &world.first)?;
            let stall = world.rig.stall(&world.first);
            ours.send(&mut blocks, 0, &world.first)?;
            theirs.send(&mut receive(theirs, &world.second)?.blocks, 0, &world.second)?;
            Ok((stall, receive(ours, &other)?))
        });
        world.second.synchronize()?;
        fails!(returned.arrival.synchronize(), Error::PeerGone);
        drop(stall);
    }
}

/// The blocks had arrived, but the other side has reused them before our read of them has run.
#[test]
fn an_arrival_is_not_believed_once_the_other_side_runs_on_without_us() {
    on_sim(|world| {
        let mut out = Heap::new(world.first.device())?.zeroed::<u8>(BLOCK, &world.first)?;
        let (ours, _theirs, (stall, arrival, mut returned)) = impatient(world, |ours, theirs| {
            send(ours, 1, 1, &world.first)?;
            theirs.send(&mut receive(theirs, &world.second)?.blocks, 0, &world.second)?;
            let mut delivery = receive(ours, &world.first)?;
            delivery.arrival.synchronize()?;
            let stall = world.rig.stall(&world.first);
            gpu_copy::copy(&delivery.blocks[0].bytes()?, &mut out, &world.first).unwrap();
            ours.send(&mut delivery.blocks, 0, &world.first)?;
            Ok((stall, delivery.arrival, receive(theirs, &world.second)?))
        });
        fill(&mut returned.blocks, 2, &world.second)?;
        world.second.synchronize()?;
        drop(stall);
        assert_eq!(gpu_copy::to_vec(&out, &world.first)?, [2; BLOCK]);
        fails!(arrival.is_complete(), Error::PeerGone);
        fails!(ours.check(), Error::PeerGone);
        Ok(())
    });
}

#[test]
fn a_killed_sender_leaves_no_stream_waiting() {
    for killed in [0, 1] {
        on_sim(|world| {
            let ((mut from, mut to), mut streams) =
                (world.channel()?, [&world.first, &world.second]);
            if killed == 1 {
                send(&from, 4, 0, &world.first)?;
                drop(receive(&to, &world.second)?);
                (from, to, streams) = (to, from, [streams[1], streams[0]]);
            }
            send(&from, 1, 1, streams[0])?;
            streams[0].synchronize()?;
            let stall = world.rig.stall(streams[0]);
            (2..4).try_for_each(|value| send(&from, 1, value, streams[0]))?;
            let (arrived, lost) = (receive(&to, streams[1])?, receive(&to, streams[1])?);
            world.rig.sim().unwrap().kill(killed);
            drop((stall, from));

            streams[1].synchronize()?;
            fails!(lost.arrival.is_complete(), Error::PeerGone);
            fails!(receive(&to, streams[1]), Error::PeerGone);
            assert!(arrived.arrival.is_complete()?);
            assert_eq!(read(&arrived.blocks[0], streams[1])?, [1; BLOCK]);
            Ok(())
        });
    }
}

#[test]
fn a_send_to_a_dead_process_keeps_its_blocks() {
    on_sim(|world| {
        let (ours, theirs) = world.channel()?;
        let mut blocks = ours.take("kv", 2)?;
        fill(&mut blocks, 3, &world.first)?;
        world.rig.sim().unwrap().kill(1);
        drop(theirs);
        until(|| ours.check().is_err());
        fails!(ours.send(&mut blocks, 0, &world.first), Error::PeerGone);
        assert_eq!(read(&blocks[1], &world.first)?, [3; BLOCK]);
        Ok(())
    });
}
