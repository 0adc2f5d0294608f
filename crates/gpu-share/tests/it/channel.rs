//! Handing blocks over between two healthy sides.

use std::thread;
use std::time::Duration;

use gpu_share::{Block, Error, Result};

use crate::world::{BLOCK, BLOCKS, WEIGHT, fill, on_sim, read, receive, send};

on_both! {
    fn the_receiver_runs_after_the_sender_and_no_host_waits(world) {
        let (ours, theirs) = world.channel()?;
        // A first fill may wait for the device.
        send(&ours, 1, 1, &world.first)?;
        receive(&theirs, &world.second)?.arrival.synchronize()?;
        let stall = world.rig.stall(&world.first);
        send(&ours, 3, 7, &world.first)?;
        let delivery = receive(&theirs, &world.second)?;
        assert!(!delivery.arrival.is_complete()? && !world.second.is_idle()?);
        drop(stall);
        let other = world.second.device().stream()?;
        for block in &delivery.blocks {
            assert_eq!(read(block, &other)?, [7; BLOCK]);
        }
        assert!(delivery.arrival.is_complete()? && delivery.tag == 7);
        assert_eq!(Vec::from_iter(delivery.blocks.iter().map(Block::index)), [1, 2, 3]);
    }

    fn a_send_covers_uses_on_other_streams(world) {
        let ((ours, theirs), other) = (world.channel()?, world.first.device().stream()?);
        let mut blocks = ours.take("kv", 1)?;
        world.rig.delay(&other);
        fill(&mut blocks, 9, &other)?;
        ours.send(&mut blocks, u64::MAX - 1, &world.first)?;
        let delivery = receive(&theirs, &world.second)?;
        assert_eq!(read(&delivery.blocks[0], &world.second)?, [9; BLOCK]);
        assert!(blocks.is_empty() && delivery.tag == u64::MAX - 1);
    }

    fn blocks_come_back_for_reuse(world) {
        let (ours, theirs) = world.channel()?;
        for round in 0..20 {
            send(&ours, BLOCKS, round, &world.first)?;
            fails!(ours.take("kv", 1), Error::TooFewBlocks { wanted: 1, free: 0, .. });
            let mut delivery = receive(&theirs, &world.second)?;
            fill(&mut delivery.blocks[..1], round + 100, &world.second)?;
            theirs.send(&mut delivery.blocks, 0, &world.second)?;
            drop(receive(&ours, &world.first)?);
        }
        let blocks = ours.take("kv", 2)?;
        assert_eq!(read(&blocks[0], &world.first)?, [119; BLOCK]);
        assert_eq!(read(&blocks[1], &world.first)?, [19; BLOCK]);
        assert_eq!([ours.free_blocks("kv")?, theirs.free_blocks("kv")?], [BLOCKS - 2, 0]);
    }

    fn a_whole_buffer_goes_with_its_type(world) {
        let (ours, theirs) = world.channel()?;
        let mut blocks = ours.take("whole", 1)?;
        gpu_copy::copy(&WEIGHT, &mut blocks[0].view_mut::<f32>()?, &world.first)?;
        blocks.extend(ours.take("kv", 2)?);
        ours.send(&mut blocks, 0, &world.first)?;
        let blocks = receive(&theirs, &world.second)?.blocks;
        assert_eq!(gpu_copy::to_vec(&blocks[0].view::<f32>()?, &world.second)?, WEIGHT);
        fails!(blocks[0].view::<u8>(), Error::WrongType { .. });
        assert_eq!(blocks[2].bytes()?.address(), theirs.address("kv")? + BLOCK as u64);
        assert_eq!(theirs.peer().id, std::process::id());
        assert!(theirs.receive(&world.second, Duration::ZERO)?.is_none());
    }

    fn what_was_sent_before_a_drop_still_arrives(world) {
        let (ours, theirs) = world.channel()?;
        world.rig.delay(&world.first);
        send(&ours, 1, 4, &world.first)?;
        send(&ours, 1, 5, &world.first)?;
        drop(ours);
        let deliveries = [receive(&theirs, &world.second)?, receive(&theirs, &world.second)?];
        fails!(receive(&theirs, &world.second), Error::PeerGone);
        drop(theirs);
        for delivery in deliveries {
            assert!(delivery.arrival.is_complete()?);
            assert_eq!(read(&delivery.blocks[0], &world.second)?, [delivery.tag as u8; BLOCK]);
        }
    }

    fn threads_with_their_own_streams_share_one_channel(world) {
        let (ours, theirs) = world.channel()?;
        (0..BLOCKS).try_for_each(|_| send(&ours, 1, 0, &world.first))?;
        let bounce = |channel: &gpu_share::Channel| -> Result<()> {
            for _ in 0..30 {
                let stream = channel.device().stream()?;
                let mut delivery = receive(channel, &stream)?;
                assert_eq!(read(&delivery.blocks[0], &stream)?, [delivery.tag as u8; BLOCK]);
                fill(&mut delivery.blocks, delivery.tag as u8 + 1, &stream)?;
                channel.send(&mut delivery.blocks, delivery.tag + 1, &stream)?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let threads = [&ours, &ours, &theirs, &theirs].map(|end| scope.spawn(|| bounce(end)));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
    }
}

#[test]
fn a_round_trip_costs_two_writes_and_two_waits() {
    on_sim(|world| {
        let ((ours, theirs), sim) = (world.channel()?, world.rig.sim().unwrap());
        send(&ours, BLOCKS, 1, &world.first)?;
        let mut delivery = receive(&theirs, &world.second)?;
        let before = sim.calls();
        for (from, to) in [(&theirs, &ours), (&ours, &theirs)] {
            let stream = |end| if std::ptr::eq(end, &ours) { &world.first } else { &world.second };
            from.send(&mut delivery.blocks, 0, stream(from))?;
            delivery = receive(to, stream(to))?;
        }
        assert_eq!(sim.calls() - before, 4);
        Ok(())
    });
}
