//! Capturing and replaying, and captures that fail.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use gpu_alloc::Direct;
use gpu_context::*;
use gpu_testkit::on_both;

use crate::words::*;

/// Layers with temporaries, a growing workspace and a constant that is staged from the host.
pub(crate) fn step(
    context: &Context,
    axpy: &Axpy,
    weights: &[Buffer<u32>],
    x: &Buffer<u32>,
) -> Result<Buffer<u32>> {
    let mut hidden = axpy.of(context, 1, x, &upload(context, &vec![5; x.len()])?)?;
    for (layer, weight) in weights.iter().enumerate() {
        let mut next = context.alloc(x.len())?;
        context.with_workspace(x.bytes() * (layer + 1), |scratch| {
            let mut scratch = scratch.cast::<u32>()?;
            axpy.to(context, &mut scratch, 3, &hidden, weight)?;
            axpy.to(context, &mut next, 7, &scratch, &hidden)
        })?;
        hidden = next;
    }
    Ok(hidden)
}

pub(crate) fn reference(weights: &[Vec<u32>], x: &[u32]) -> Vec<u32> {
    let layer =
        |hidden: Vec<u32>, weight: &Vec<u32>| expected(7, &expected(3, &hidden, weight), &hidden);
    weights.iter().fold(expected(1, x, &vec![5; x.len()]), layer)
}

/// Allocates, scribbles, copies and trims on the shared heaps.
fn churn(context: &Context, seed: u64, most: usize) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..4 {
        context.alloc::<u8>(random.usize(1..most))?.fill_bytes(0xee, context.stream())?;
    }
    let words = crate::words::random(seed, 300);
    assert_eq!(download(context, &upload(context, &words)?)?, words);
    if seed.is_multiple_of(16) {
        context.memory().trim()?;
    }
    Ok(())
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

on_both! {
    fn a_step_replays_with_new_inputs_while_another_thread_churns_the_heap(rig) {
        let ((context, axpy), other) = (setup(rig)?, Context::new(rig.device())?);
        let (replays, len) = if rig.sim().is_some() { (20, 100) } else { (1000, 20_000) };
        let values: Vec<_> = (0..4).map(|layer| random(layer, len)).collect();
        let weights = values.iter().map(|w| upload(&context, w)).collect::<Result<Vec<_>>>()?;
        let (mut x, done) = (context.alloc(len)?, AtomicBool::new(false));
        std::thread::scope(|scope| -> Result<()> {
            let _stop = SetOnDrop(&done);
            scope.spawn(|| (1..).take_while(|_| !done.load(SeqCst)).for_each(|seed| churn(&other, seed, len * 200).unwrap()));
            let (graph, out) = context.capture(|context| step(context, &axpy, &weights, &x))?;
            drop((weights, axpy));
            for replay in 0..replays {
                let input = random(100 + replay, len);
                write(&context, &mut x, &input)?;
                graph.replay()?;
                assert!(download(&context, &out)? == reference(&values, &input), "replay {replay}");
            }
            Ok(())
        })?;
    }

    fn other_threads_use_the_very_context_during_a_capture(rig) {
        let (context, axpy) = setup(rig)?;
        let (values, other) = ([random(1, 64)], Context::new(rig.device())?);
        let (weights, x) = ([upload(&context, &values[0])?], upload(&context, &[9; 64])?);
        let meanwhile = || -> Result<()> {
            assert_eq!(download(&other, &step(&context, &axpy, &weights, &x)?)?, reference(&values, &[9; 64]));
            churn(&context, 16, 64 << 20)?;
            drop(Direct::device(rig.device())?.zeroed::<u8>(1 << 20, other.stream())?);
            drop(Axpy::load(rig.device())?);
            context.add_callback(drop)?;
            context.synchronize_callbacks()?;
            context.capture(|context| step(context, &axpy, &weights, &x))?.0.replay()?;
            context.synchronize()
        };
        let (graph, out) = context.capture(|context| {
            let half = step(context, &axpy, &weights, &x)?;
            std::thread::scope(|scope| scope.spawn(meanwhile).join().unwrap())?;
            step(context, &axpy, &weights, &half)
        })?;
        graph.replay()?;
        assert_eq!(download(&context, &out)?, reference(&values, &reference(&values, &[9; 64])));
    }

    fn default_streams_can_have_graphs(rig) {
        let (_, axpy) = setup(rig)?;
        for stream in [rig.device().default_stream(), rig.device().per_thread_stream()] {
            let context = Context::builder(rig.device()).stream(stream).build()?;
            let x = upload(&context, &[2; 8])?;
            let (graph, out) = context.capture(|context| axpy.of(context, 2, &x, &x))?;
            graph.replay()?;
            assert_eq!(download(&context, &out)?, [6; 8]);
        }
    }

    fn what_cannot_be_captured_is_refused_and_spoils_nothing(rig) {
        let (context, axpy) = setup(rig)?;
        let (x, [other]) = (upload(&context, &[2; 8])?, rig.streams());
        let (earlier, ()) = context.capture(|_| Result::<()>::Ok(()))?;
        let (graph, (out, escaped)) = context.capture(|inner| {
            let (out, mut event) = (axpy.of(inner, 2, &x, &x)?, Event::new());
            inner.record(&mut event)?;
            inner.wait(&event)?;
            let nothing = |_: &Context| Result::<()>::Ok(());
            for refused in [
                refusal(inner.synchronize()),
                refusal(inner.stream().is_idle()),
                refusal(inner.add_callback(drop)),
                refusal(inner.with_one_off_workspace(1, OneOff::Cached, |_| nothing(inner))),
                refusal(inner.capture(nothing)),
                refusal(context.capture(nothing)),
                refusal(earlier.replay()),
                refusal(event.synchronize()),
                refusal(event.is_complete()),
                refusal(event.make_wait(&other)),
                refusal(other.wait_for(inner.stream())),
            ] {
                assert!(matches!(refused, GraphError::NotCapturable { .. }), "{refused}");
            }
            assert_eq!(refusal(axpy.of(&context, 1, &x, &x)), GraphError::OuterStream);
            assert_eq!(refusal(context.zeroed::<u8>(1)), GraphError::OuterStream);
            for refused in [inner.device().synchronize(), event.record_device(inner.device())] {
                assert!(matches!(refusal(refused), GraphError::DeviceCapturing { .. }));
            }
            let in_capture = GraphError::BufferInCapture { address: out.address() };
            assert_eq!(refusal(out.read_on(&other)), in_capture);
            assert!(matches!(refusal(download(inner, &out)), GraphError::BufferInCapture { .. }));
            let elsewhere = std::thread::scope(|scope| scope.spawn(|| axpy.of(inner, 1, &x, &x)).join());
            assert_eq!(refusal(elsewhere.unwrap()), GraphError::Escaped);
            Result::<_>::Ok((out, inner.stream().clone()))
        })?;
        assert_eq!(refusal(x.read_on(&escaped)), GraphError::Escaped);
        graph.replay()?;
        assert_eq!(download(&context, &out)?, [6; 8]);
    }

    fn a_failed_capture_keeps_nothing_and_leaves_the_stream_usable(rig) {
        let (context, axpy) = setup(rig)?;
        let (x, mut y) = (upload(&context, &[2; 8])?, upload(&context, &[1; 8])?);
        let mut capture = |ending: &(dyn Fn(&Context) -> Result<()> + Sync)| {
            let record = |inner: &Context| {
                axpy.to(inner, &mut y, 5, &axpy.of(inner, 1, &x, &x)?, &x)?;
                ending(inner)
            };
            std::thread::scope(|scope| scope.spawn(|| context.capture(record)).join())
        };
        assert!(matches!(capture(&|_| Err(Error::WrongPool)), Ok(Err(Error::WrongPool))));
        assert!(capture(&|_| panic!("on purpose")).is_err());
        let spoil = |inner: &Context| {
            assert!(inner.device().driver()?.synchronize(inner.device().ordinal()).is_err());
            Ok(())
        };
        assert_eq!(refusal(capture(&spoil).unwrap()), GraphError::Spoiled);
        assert_eq!((download(&context, &y)?, context.memory().usage()?.live), (vec![1; 8], 64));
        assert_eq!(download(&context, &axpy.of(&context, 1, &x, &y)?)?, [3; 8]);
    }

    fn a_wait_inside_a_capture_holds_for_the_replays(rig) {
        let (context, [other]) = (Context::new(rig.device())?, rig.streams());
        let (graph, stall) = context.capture(|inner| {
            let (stall, mut event) = (rig.stall(&other), Event::new());
            event.record(&other)?;
            inner.wait(&event).map(|()| stall)
        })?;
        assert!(!graph.stream().is_idle()?);
        drop(stall);
    }

    fn a_fence_inside_a_capture_holds_for_the_replays(rig) {
        let (context, [io]) = (Context::new(rig.device())?, rig.streams());
        let _stall = rig.stall(&io);
        context.capture(|inner| inner.wait_for(&io))?;
        assert!(!context.stream().is_idle()?);
    }

    fn what_a_graph_was_given_lives_until_its_last_replay_has_run(rig) {
        let (context, owner) = (Context::new(rig.device())?, Arc::new(()));
        let (graph, _out) = context.capture(|inner| {
            inner.stream().as_capture().unwrap().keep_alive(owner.clone())?;
            inner.zeroed::<u8>(1)
        })?;
        graph.replay()?;
        let stall = rig.stall(context.stream());
        graph.replay()?;
        let dropper = std::thread::spawn(move || drop(graph));
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(stall);
        dropper.join().unwrap();
        assert_eq!(Arc::strong_count(&owner), 1);
    }
}
