//! Attempts from safe code to write what another process owns or reads, or to use memory that has gone.

use std::mem;
use std::time::Duration;

use gpu_core::GraphError;
use gpu_share::{CoreError, Endpoint, Error, Layout};
use gpu_testkit::ForeignCapture;

use crate::world::{BLOCK, LONG, fill, read, receive, send};

on_both! {
    fn a_graph_that_could_write_a_draft_prevents_its_publication(world) {
        let mut draft = Layout::new().add::<u8>("x", &[64])?.allocate(world.first.device())?;
        let (graph, ()) = world.first.capture(|stream| -> gpu_core::Result<()> {
            draft.view_mut::<u8>("x")?.fill_bytes(1, stream)
        })?;
        fails!(draft.publish(world.endpoint.listen()?), Error::InGraph { .. });
        fails!(world.attach(), Error::NoSuchName { .. });
        graph.replay()?;
    }

    fn a_block_cannot_leave_while_a_graph_has_it(world) {
        let (ours, theirs) = world.channel()?;
        let mut blocks = ours.take("whole", 1)?;
        let (graph, ()) = world.first.capture(|stream| fill(&mut blocks, 6, stream))?;
        fails!(ours.send(&mut blocks, 0, &world.first), Error::InGraph { .. });
        // Nor by way of the free list.
        drop(blocks);
        let mut blocks = ours.take("whole", 1)?;
        fails!(ours.send(&mut blocks, 0, &world.first), Error::InGraph { .. });
        world.rig.delay(&world.first);
        graph.replay()?;
        drop(graph);
        ours.send(&mut blocks, 0, &world.first.device().stream()?)?;
        assert_eq!(read(&receive(&theirs, &world.second)?.blocks[0], &world.second)?, [6; 24]);
    }

    fn a_graph_keeps_a_block_past_its_channel(world) {
        let (ours, theirs) = world.channel()?;
        let mut blocks = ours.take("kv", 1)?;
        let (graph, ()) = world.first.capture(|stream| fill(&mut blocks, 6, stream))?;
        drop((blocks, ours, theirs));
        graph.replay()?;
        drop(graph);
        world.first.synchronize()?;
    }

    fn a_block_goes_only_through_its_own_channel(world) {
        let ((ours, _theirs), (other, _its)) = (world.channel()?, world.channel()?);
        let mut blocks = ours.take("kv", 1)?;
        fails!(other.send(&mut blocks, 0, &world.first), Error::BadSend { .. });
        drop(ours);
        fails!(other.send(&mut blocks, 0, &world.first), Error::BadSend { .. });
        fails!(other.send(&mut Vec::new(), 0, &world.first), Error::BadSend { .. });
    }

    /// A replay would signal blocks that were never sent, or pass a wait that has long been satisfied.
    fn sends_and_receives_cannot_be_captured(world) {
        let (ours, theirs) = world.channel()?;
        let mut blocks = ours.take("kv", 1)?;
        assert!(world.first.capture(|stream| ours.send(&mut blocks, 0, stream)).is_err());
        send(&ours, 1, 2, &world.first)?;
        assert!(world.second.capture(|stream| theirs.receive(stream, LONG)).is_err());
        let capture = ForeignCapture::begin(&world.second, ForeignCapture::MODES[2])?;
        let refused = theirs.receive(&world.second, LONG);
        fails!(refused, Error::Core(CoreError::Graph(GraphError::ForeignCapture { .. })));
        assert!(capture.end()?);
        assert_eq!((blocks.len(), receive(&theirs, &world.second)?.tag), (1, 2));
    }

    fn the_next_taker_of_a_dropped_block_waits_for_its_last_use(world) {
        let ((ours, theirs), other) = (world.channel()?, world.second.device().stream()?);
        world.rig.delay(&world.first);
        send(&ours, 1, 8, &world.first)?;
        drop(receive(&theirs, &world.second)?);
        assert_eq!(read(&theirs.take("kv", 1)?[0], &other)?, [8; BLOCK]);
    }

    fn a_forgotten_view_and_a_dropped_stream_hide_no_work(world) {
        let (ours, theirs) = world.channel()?;
        let (mut blocks, stream) = (ours.take("kv", 1)?, world.first.device().stream()?);
        world.rig.delay(&stream);
        let mut view = mem::ManuallyDrop::new(blocks[0].bytes_mut()?);
        view.split_at_mut(10)?.1.fill_bytes(3, &stream)?;
        drop(stream);
        ours.send(&mut blocks, 0, &world.first)?;
        let found = read(&receive(&theirs, &world.second)?.blocks[0], &world.second)?;
        assert!(found[..10] == [0; 10] && found[10..] == [3; BLOCK - 10]);
    }

    fn work_on_a_block_that_outlives_its_channel_ends_before_the_unmap(world) {
        let (ours, theirs) = world.channel()?;
        let (mut blocks, stream) = (ours.take("kv", 1)?, world.first.device().stream()?);
        drop((ours, theirs));
        world.rig.delay(&stream);
        fill(&mut blocks, 1, &stream)?;
        drop(blocks);
        assert!(stream.is_idle()?);
    }

    fn a_layout_that_grows_later_does_not_reach_past_the_page(world) {
        let mut layout = Layout::new();
        let draft = layout.add::<u8>("x", &[1])?.allocate(world.first.device())?;
        layout.add::<u8>("y", &[1 << 30])?;
        fails!(draft.bytes("y"), Error::NoSuchTensor { .. });
    }

    fn a_shape_that_does_not_match_the_size_gives_no_view(world) {
        let mut layout = Layout::new();
        let draft = layout.add_bytes("x", "F32", &[1000], 8)?.allocate(world.first.device())?;
        fails!(draft.view::<f32>("x"), Error::WrongType { bytes: 8, .. });
    }
}

#[test]
fn a_stream_of_another_device_is_refused() {
    crate::world::on_sim(|world| {
        let (ours, _theirs) = world.channel()?;
        let refused = ours.send(&mut ours.take("kv", 1)?, 0, &world.second);
        fails!(refused, Error::Core(CoreError::WrongDevice { .. }));
        Ok(())
    });
}

#[test]
fn a_forked_child_takes_nothing_from_its_parent() {
    crate::world::on_sim(|world| {
        let ((ours, theirs), published) = (world.channel()?, world.publish()?);
        let mut listener = Endpoint::new(world.folder.path().join("other"))?.listen()?;
        let child = unsafe { libc::fork() };
        if child == 0 {
            let accepted = unsafe { listener.accept(ours.layout(), ours.device(), Duration::ZERO) };
            let errors = [ours.take("kv", 1).err(), ours.check().err(), accepted.err()];
            let refused =
                errors.iter().all(|it| matches!(it, Some(Error::Core(CoreError::Forked))));
            drop((ours, theirs, published, listener));
            unsafe { libc::_exit(i32::from(!refused)) };
        }
        let mut status = -1;
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        send(&ours, 1, 2, &world.first)?;
        assert_eq!(read(&receive(&theirs, &world.second)?.blocks[0], &world.second)?, [2; BLOCK]);
        Ok(world.attach().map(drop)?)
    });
}
