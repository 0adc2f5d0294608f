//! Replays and the ownership rules.

use gpu_context::*;
use gpu_testkit::on_both;

use crate::words::*;

on_both! {
    fn a_replay_waits_for_other_streams_and_they_for_it(rig) {
        let ((context, axpy), io) = (setup(rig)?, Context::new(rig.device())?);
        let (mut x, one) = (io.zeroed(64)?, upload(&io, &[1; 64])?);
        let (graph, mut out) = context.capture(|context| axpy.of(context, 2, &x, &one))?;
        graph.replay()?;
        let mut copies = [io.alloc::<u32>(64)?, io.alloc(64)?, io.alloc(64)?];
        let stall = rig.stall(io.stream());
        for (round, copy) in (1..).zip(&mut copies) {
            axpy.to(&io, &mut x, round, &one, &one)?;
            x.hand_off()?;
            graph.replay()?;
            axpy.to(&io, copy, 0, &one, &out)?;
            out.hand_off()?;
        }
        assert!(!context.stream().is_idle()?);
        drop((x, out, stall));
        for (round, copy) in (1..).zip(&copies) {
            assert_eq!(download(&io, copy)?, [2 * (round + 1) + 1; 64]);
        }
    }

    fn a_replay_refuses_while_a_borrow_could_race_with_it(rig) {
        let ((context, axpy), [other]) = (setup(rig)?, rig.streams());
        let (mut x, mut out) = (upload(&context, &[2; 8])?, context.pinned_memory().zeroed(8, context.stream())?);
        let (graph, ()) = context.capture(|context| axpy.to(context, &mut out, 2, &x, &x))?;

        let slice = out.as_slice()?;
        assert_eq!(refusal(graph.replay()), GraphError::BufferLent { address: out.address(), place: "the host" });
        assert_eq!(slice, [0; 8]);
        out.hand_off()?;

        let lent = GraphError::BufferLent { address: x.address(), place: "another stream" };
        x.write_on(&other)?;
        assert_eq!(refusal(graph.replay()), lent);
        // A shared borrow shows that the write has been queued, and reads do not conflict.
        x.read_on(&other)?;
        graph.replay()?;

        let (mut left, mut right) = x.split_at_mut(4)?;
        left.write_on(&other)?;
        right.write_on(context.stream())?;
        assert_eq!(refusal(graph.replay()), lent);
        drop(x);
        let stall = rig.stall(context.stream());
        graph.replay()?;
        let opener = std::thread::spawn(move || {
            std::thread::sleep(std::time::Duration::from_millis(10));
            drop(stall);
        });
        assert_eq!((out.as_slice()?, context.stream().is_idle()?), (&[6; 8][..], true));
        opener.join().unwrap();
    }

    fn the_other_half_of_a_split_buffer_counts_as_lent(rig) {
        let (context, [other]) = (Context::new(rig.device())?, rig.streams());
        let mut x = context.zeroed::<u8>(8)?;
        let (mut left, mut right) = x.split_at_mut(4)?;
        left.fill_bytes(1, &other)?;
        let (graph, ()) = context.stream().capture(|stream| right.fill_bytes(2, stream))?;
        assert!(matches!(refusal(graph.replay()), GraphError::BufferLent { .. }));
        x.hand_off()?;
        graph.replay()?;
        assert_eq!(download(&context, &x)?, [1, 1, 1, 1, 2, 2, 2, 2]);
    }

    fn graphs_of_two_streams_take_turns_at_a_buffer(rig) {
        let ((first, axpy), second) = (setup(rig)?, Context::new(rig.device())?);
        let [mut x, mut y, one] = [0, 0, 1].map(|value| upload(&first, &[value; 64]).unwrap());
        let (forth, ()) = first.capture(|context| axpy.to(context, &mut y, 1, &x, &one))?;
        let (back, ()) = second.capture(|context| axpy.to(context, &mut x, 2, &y, &one))?;
        (0..5).try_for_each(|_| forth.replay().and_then(|()| back.replay()))?;
        assert_eq!(download(&second, &x)?, [93; 64]);
        // From two threads the order is open, and the checker sees that there is always one.
        std::thread::scope(|scope| {
            for graph in [&back, &back, &forth] {
                scope.spawn(|| (0..20).for_each(|_| graph.replay().unwrap()));
            }
        });
    }

}

on_both! {
    fn a_hand_off_inside_a_capture_does_not_hide_the_pools_other_replays(rig) {
        let ([stream, other], memory) = (rig.streams(), Heap::new(rig.device())?);
        let mut pool = GraphPool::new(&stream);
        let (first, ()) = pool.capture(|stream| memory.zeroed::<u8>(256, stream).map(drop))?;
        let (_second, mut out) = pool.capture(|stream| {
            let mut out = memory.zeroed::<u8>(256, stream)?;
            out.hand_off()?;
            std::thread::scope(|scope| scope.spawn(|| first.replay()).join().unwrap())?;
            Ok::<_, CoreError>(out)
        })?;
        out.fill_bytes(1, &other)?;
        assert_eq!(download(&Context::new(rig.device())?, &out)?, [1; 256]);
    }
}
