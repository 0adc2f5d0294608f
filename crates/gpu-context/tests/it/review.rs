use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use gpu_alloc::Direct;
use gpu_context::nccl::{self, Group, Reduction};
use gpu_context::*;
use gpu_core::Attachment;
use gpu_testkit::{Outcome, Rig, Sim};

use crate::words::*;

fn on_sim(devices: u32, test: impl FnOnce(&Rig) -> Outcome) {
    Rig::on_sim(Sim::builder().devices(devices).patience(Duration::from_secs(4)), test);
}

/// Two ranks that have connected, with a short timeout.
fn pair(rig: &Rig) -> nccl::Result<(Vec<Communicator>, [Stream; 2])> {
    let options = Communicator::builder().join_timeout(Duration::from_secs(20));
    let ranks = options.timeout(Duration::from_millis(500)).local(rig.devices())?;
    let streams = [0, 1].map(|rank| rig.devices()[rank].stream().unwrap());
    let [mut a, mut b] =
        [0, 1].map(|r| Heap::new(ranks[r].device()).unwrap().zeroed::<u32>(8, &streams[r]).unwrap());
    let mut group = Group::new();
    group.all_reduce_in_place(&ranks[0], &mut a, Reduction::Sum, &streams[0])?;
    group.all_reduce_in_place(&ranks[1], &mut b, Reduction::Sum, &streams[1])?;
    group.submit()?.synchronize()?;
    Ok((ranks, streams))
}

fn times_out_after_a_registered_drop(memory: fn(&Device) -> Memory) {
    on_sim(2, |rig| {
        let (ranks, [stream, _]) = pair(rig)?;
        let mut x = Heap::new(rig.device())?.zeroed::<u32>(8, &stream)?;
        let memory = memory(rig.device());
        drop(ranks[0].register(memory.zeroed::<u32>(8, &stream)?)?);
        let work = ranks[0].all_reduce_in_place(&mut x, Reduction::Sum, &stream)?;
        let outcome = work.synchronize_timeout(Duration::from_secs(3));
        assert!(matches!(outcome, Err(nccl::Error::Failed(_))), "{outcome:?}");
        Ok(())
    });
}

#[test]
fn watchdog_heap_control() {
    times_out_after_a_registered_drop(|device| Heap::new(device).unwrap().into());
}

#[test]
fn watchdog_direct() {
    times_out_after_a_registered_drop(|device| Direct::device(device).unwrap().into());
}

fn result_beside_a_replay(hand_off: bool) {
    on_sim(1, |rig| {
        let ([stream, other], memory) = (rig.streams(), Heap::new(rig.device())?);
        let mut pool = GraphPool::new(&stream);
        let (first, ()) = pool.capture(|s| memory.zeroed::<u8>(256, s).map(drop))?;
        let (_second, mut out) = pool.capture(|s| {
            let mut out = memory.zeroed::<u8>(256, s)?;
            if hand_off {
                out.hand_off()?;
            }
            thread::scope(|scope| scope.spawn(|| first.replay()).join().unwrap())?;
            Ok::<_, CoreError>(out)
        })?;
        Ok(out.fill_bytes(1, &other)?)
    });
}

#[test]
fn hand_off_control() {
    result_beside_a_replay(false);
}

#[test]
fn hand_off_inside() {
    result_beside_a_replay(true);
}

type Launch<'a> = &'a mut dyn FnMut() -> gpu_core::Result<()>;
struct Around<F>(F);

impl<F: Fn(&Stream, Launch<'_>) -> gpu_core::Result<()> + Send + Sync + 'static> Attachment
    for Around<F>
{
    fn replay(&self, stream: &Stream, launch: Launch<'_>) -> gpu_core::Result<()> {
        self.0(stream, launch)
    }
}

fn around(
    stream: &Stream,
    f: impl Fn(&Stream, Launch<'_>) -> gpu_core::Result<()> + Send + Sync + 'static,
) -> gpu_core::Result<()> {
    stream.as_capture().unwrap().attachment(|| Around(f)).map(drop)
}

#[test]
fn attachment_uses_a_buffer() {
    let (done, inbox) = channel();
    thread::spawn(move || {
        on_sim(1, |rig| {
            let context = Context::new(rig.device())?;
            let x = Arc::new(Mutex::new(context.zeroed::<u8>(8)?));
            let (graph, ()) = context.capture(|inner| {
                let own = x.clone();
                around(inner.stream(), move |stream, launch| {
                    own.lock().unwrap().fill_bytes(0, stream)?;
                    launch()
                })?;
                Result::<()>::Ok(x.lock().unwrap().fill_bytes(1, inner.stream())?)
            })?;
            Ok(graph.replay()?)
        });
        done.send(()).unwrap();
    });
    inbox.recv_timeout(Duration::from_secs(5)).expect("the replay returns");
}

#[test]
fn attachment_fails_after_launch_overwritten() {
    on_sim(1, |rig| {
        let context = Context::new(rig.device())?;
        let mut pool = GraphPool::new(context.stream());
        let (first, ()) = context.capture_in(&mut pool, |inner| {
            around(inner.stream(), |_, launch| launch().and(Err(CoreError::Forked)))?;
            Result::<()>::Ok(inner.alloc::<u8>(8)?.fill_bytes(9, inner.stream())?)
        })?;
        let (second, out) = context.capture_in(&mut pool, |inner| inner.zeroed::<u8>(8))?;
        second.replay()?;
        assert!(first.replay().is_err());
        let read = download(&context, &out);
        assert!(read.is_err(), "{read:?}");
        Ok(())
    });
}

#[test]
fn attachment_fails_after_launch_unwatched() {
    on_sim(2, |rig| {
        let (ranks, [stream, _]) = pair(rig)?;
        let mut x = Heap::new(rig.device())?.zeroed::<u32>(8, &stream)?;
        let (graph, ()) = stream.capture(|s| {
            ranks[0].all_reduce_in_place(&mut x, Reduction::Sum, s)?;
            nccl::Result::<()>::Ok(around(s, |_, launch| launch().and(Err(CoreError::Forked)))?)
        })?;
        assert!(graph.replay().is_err());
        let outcome = ranks[0].synchronize();
        let idle = stream.is_idle()?;
        ranks[0].abort();
        assert!(outcome.is_err(), "{outcome:?}, idle: {idle}");
        Ok(())
    });
}

#[test]
fn replay_beside_shutdown() {
    let mut unwatched = 0;
    for round in 0..30 {
        let sim = Sim::builder().call_sites(false).build();
        let device = Device::with_driver(sim.clone(), 0).unwrap();
        let comm = Communicator::builder().local(&[device.clone()]).unwrap().remove(0);
        let stream = device.stream().unwrap();
        let mut x = Heap::new(&device).unwrap().zeroed::<u32>(8, &stream).unwrap();
        let (graph, _) =
            stream.capture(|s| comm.all_reduce_in_place(&mut x, Reduction::Sum, s)).unwrap();
        let queued = thread::scope(|scope| {
            let replays = scope.spawn(|| (0..).take_while(|_| graph.replay().is_ok()).count());
            thread::sleep(Duration::from_micros(500 + round));
            comm.shutdown().unwrap();
            replays.join().unwrap()
        });
        unwatched += usize::from(comm.dump().unwrap().collectives != queued as u64);
    }
    assert_eq!(unwatched, 0, "rounds of 30 with a replay that gave Ok and was never watched");
}

#[test]
fn deferred_job_panics() {
    on_sim(1, |rig| {
        let (device, [stream]) = (rig.device(), rig.streams());
        define(rig.sim().unwrap());
        let module = Module::from_ptx(device, PTX)?;
        let captured = catch_unwind(AssertUnwindSafe(|| {
            stream.capture(|_| {
                let elsewhere = || {
                    device.between_captures(|| panic!("another thread's job")).unwrap();
                    drop(module);
                };
                thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
                Ok::<_, CoreError>(())
            })
        }));
        let unloads = rig.sim().unwrap().calls_to("module_unload");
        assert_eq!((captured.is_ok(), unloads), (true, 1));
        Ok(())
    });
}

#[test]
fn attached_device_misses_the_gate() {
    on_sim(1, |rig| {
        struct Library(Device);
        let (library, [stream]) = (rig.device().attached(Library)?, rig.streams());
        let captured = stream.capture(|_| Ok::<_, CoreError>(library.0.synchronize()));
        assert!(captured.is_ok(), "{captured:?}");
        Ok(())
    });
}

#[test]
fn partial_write_hides_overwritten() {
    on_sim(1, |rig| {
        let context = Context::new(rig.device())?;
        let mut pool = GraphPool::new(context.stream());
        let (first, ()) = context.capture_in(&mut pool, |inner| {
            Result::<()>::Ok(inner.alloc::<u8>(8)?.fill_bytes(9, inner.stream())?)
        })?;
        let (second, mut out) = context.capture_in(&mut pool, |inner| inner.zeroed::<u8>(8))?;
        [&second, &first].into_iter().try_for_each(Graph::replay)?;
        out.view_mut(..1)?.fill_bytes(0, context.stream())?;
        let read = download(&context, &out);
        assert!(read.is_err(), "{read:?}");
        Ok(())
    });
}
