//! Shared memory that is made or let go while a graph is being captured.

use gpu_alloc::Heap;
use gpu_testkit::ForeignCapture;

use crate::world::{WEIGHT, fill, on_sim, receive, send};

#[test]
fn the_last_block_of_a_channel_spoils_no_foreign_capture() {
    for mode in ForeignCapture::MODES {
        on_sim(|world| {
            let ((ours, theirs), other) = (world.channel()?, world.first.device().stream()?);
            send(&ours, 1, 1, &other)?;
            let block = ours.take("kv", 1)?;
            drop((ours, theirs));
            let capture = ForeignCapture::begin(&other, mode)?;
            drop(block);
            assert!(capture.end()?);
            Ok(other.synchronize()?)
        });
    }
}

#[test]
fn any_end_can_be_dropped_during_a_foreign_capture() {
    for mode in ForeignCapture::MODES {
        on_sim(|world| {
            let ((ours, theirs), published) = (world.channel()?, world.publish()?);
            let attached = world.attach()?;
            gpu_copy::to_vec(&attached.view::<f32>("weight")?, &world.second)?;
            send(&ours, 1, 1, &world.first)?;
            let delivery = receive(&theirs, &world.second)?;
            let capture = ForeignCapture::begin(&world.second, mode)?;
            drop((theirs, attached, delivery));
            assert!(capture.end()?);
            drop((ours, published));
            Ok(world.second.synchronize()?)
        });
    }
}

/// A channel looks at the streams that it has seen, to forget those that are idle.
#[test]
fn sends_on_new_streams_spoil_no_foreign_capture_of_an_old_one() {
    for mode in ForeignCapture::MODES {
        on_sim(|world| {
            let (ours, theirs) = world.channel()?;
            let streams: [_; 12] = world.rig.streams();
            let bounce = |stream| -> gpu_share::Result<()> {
                ours.send(&mut ours.take("whole", 1)?, 0, stream)?;
                theirs.send(&mut receive(&theirs, &world.second)?.blocks, 0, &world.second)?;
                receive(&ours, stream).map(drop)
            };
            [&world.first, &streams[0]].into_iter().try_for_each(bounce)?;
            let capture = ForeignCapture::begin(&world.first, mode)?;
            streams.iter().try_for_each(bounce)?;
            assert!(capture.end()?);
            Ok(())
        });
    }
}

#[test]
fn any_end_can_be_made_and_dropped_during_our_own_capture() {
    on_sim(|world| {
        let ((ours, theirs), _published) = (world.channel()?, world.publish()?);
        let stream = &world.second;
        let mut out = Heap::new(stream.device())?.zeroed::<f32>(6, stream)?;
        world.rig.delay(&world.first);
        send(&ours, 1, 1, &world.first)?;
        let mut delivery = receive(&theirs, stream)?;
        let (graph, ()) = stream.capture(|stream| -> gpu_core::Result<()> {
            fill(&mut delivery.blocks, 2, stream)?;
            drop((delivery, theirs, world.attach()?));
            gpu_copy::copy(&world.attach()?.view::<f32>("weight")?, &mut out, stream)?;
            Ok(())
        })?;
        graph.replay()?;
        assert_eq!(gpu_copy::to_vec(&out, stream)?, WEIGHT);
        Ok(())
    });
}
