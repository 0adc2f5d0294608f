//! Launches, callbacks and small operators on a `Context`, against the driver and cudarc.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg};
use gpu_context::{Buffer, Context, Device, Kernel, Module};
use gpu_core::sys::{HostFunction, RawFunction, RawStream, Status};

use crate::harness::{Group, Rows};
use crate::micro::{BATCH, batch, compare};
use crate::raw::{function, in_context};

pub(crate) const GROUP: Group = Group { prefixes: &["context/"], run };

const PTX: &str = include_str!("../../crates/gpu-context/examples/axpy.ptx");
/// One block's worth, so that the host is what is measured.
const LEN: usize = 256;
const CALLBACKS: u32 = 1000;

type Pointers = *mut *mut c_void;
type Launch = unsafe extern "C" fn(
    RawFunction,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    RawStream,
    Pointers,
    Pointers,
) -> Status;

struct Bench {
    context: Context,
    kernel: Kernel,
    x: Buffer<u32>,
    y: Buffer<u32>,
    launch: Launch,
}

impl Bench {
    #[inline]
    fn tracked(&self, out: &mut Buffer<u32>) -> gpu_context::Result<()> {
        let shape = self.context.shape_for(LEN);
        // SAFETY: these are the kernel's parameters, and each buffer has `LEN` elements.
        unsafe { self.context.launch(&self.kernel, shape, (out, 3u32, &self.x, &self.y, LEN)) }
    }

    /// The same launch with none of our code.
    fn raw<'a>(&'a self, out: &'a mut Buffer<u32>) -> Result<impl FnMut() -> Result<()> + 'a> {
        let stream = self.context.stream();
        let mut values = [
            out.write_on(stream)?.address(),
            3,
            self.x.read_on(stream)?.address(),
            self.y.read_on(stream)?.address(),
            LEN as u64,
        ];
        let (launch, kernel, stream) = (self.launch, self.kernel.raw(), stream.raw());
        Ok(move || {
            let mut pointers = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
            let pointers = pointers.as_mut_ptr();
            // SAFETY: as in `tracked`; every host of CUDA has the low half of a word first.
            let status = unsafe {
                launch(kernel, 1, 1, 1, LEN as u32, 1, 1, 0, stream, pointers, null_mut())
            };
            Ok(status.check("cuLaunchKernel")?)
        })
    }

    fn idle_then(&self, work: impl FnOnce() -> Result<Duration>) -> Result<Duration> {
        self.context.synchronize()?;
        work()
    }
}

fn run(rows: &mut Rows) -> Result<()> {
    let device = Device::open(0)?;
    let context = Context::new(&device)?;
    let bench = Bench {
        kernel: Module::from_ptx(&device, PTX)?.kernel("axpy")?,
        x: context.zeroed(LEN)?,
        y: context.zeroed(LEN)?,
        // SAFETY: the type is that of cuda.h.
        launch: unsafe { function("cuLaunchKernel") }?,
        context,
    };
    launches(rows, &bench)?;
    in_context(&device, || {
        callbacks(rows, &bench)?;
        let peer = CudaContext::new(0)?;
        // In this order, since cudarc orders its default stream too once it has made another.
        small_ops(rows, "context/small-ops-default-stream", &bench, &peer.default_stream())?;
        small_ops(rows, "context/small-ops", &bench, &peer.new_stream()?)?;
        replays(rows, &bench)
    })
}

fn launches(rows: &mut Rows, bench: &Bench) -> Result<()> {
    let device = bench.context.device();
    let (mut out, mut theirs) = (bench.context.alloc(LEN)?, bench.context.alloc(LEN)?);
    let mut raw = bench.raw(&mut theirs)?;
    let mut ours = || bench.idle_then(|| batch(|| bench.tracked(&mut out)));
    let mut baseline = || in_context(device, || bench.idle_then(|| batch(&mut raw)));
    // Raw calls need a current context. Ours are measured with one and without.
    compare(rows, "context/launch", || in_context(device, &mut ours), &mut baseline)?;
    compare(rows, "context/launch-no-context", ours, baseline)
}

/// From the first launch until the last callback has run, for each kernel.
fn callbacks(rows: &mut Rows, bench: &Bench) -> Result<()> {
    unsafe extern "C" fn count(runs: *mut c_void) {
        // SAFETY: it is the counter below, which outlives the synchronize.
        unsafe { &*runs.cast::<AtomicU32>() }.fetch_add(1, Relaxed);
    }
    type Enqueue = unsafe extern "C" fn(RawStream, HostFunction, *mut c_void) -> Status;
    // SAFETY: the type is that of cuda.h.
    let enqueue: Enqueue = unsafe { function("cuLaunchHostFunc") }?;
    let (context, runs) = (&bench.context, Arc::new(AtomicU32::new(0)));
    let timed = |each: &mut dyn FnMut() -> Result<()>| {
        let start = Instant::now();
        (0..CALLBACKS).try_for_each(|_| each())?;
        context.synchronize()?;
        context.synchronize_callbacks()?;
        let time = start.elapsed();
        ensure!(runs.swap(0, Relaxed) == CALLBACKS, "a callback did not run");
        Ok(time * BATCH / CALLBACKS)
    };
    let (mut out, mut theirs) = (context.alloc(LEN)?, context.alloc(LEN)?);
    let mut ours = || {
        bench.tracked(&mut out)?;
        let runs = runs.clone();
        Ok(context
            .add_callback(move |outcome| _ = runs.fetch_add(outcome.is_ok().into(), Relaxed))?)
    };
    let mut raw = bench.raw(&mut theirs)?;
    let mut baseline = || {
        raw()?;
        // SAFETY: the stream is live, and `count` calls no driver function.
        let status = unsafe { enqueue(context.stream().raw(), count, runs.as_ptr().cast()) };
        Ok(status.check("cuLaunchHostFunc")?)
    };
    compare(rows, "context/callbacks", || timed(&mut ours), || timed(&mut baseline))
}

/// Each operator allocates its result and reads the last one's, which is then freed.
fn chain(bench: &Bench, context: &Context) -> Result<()> {
    let mut last = context.zeroed::<u32>(LEN)?;
    for _ in 0..BATCH {
        let mut next = context.alloc::<u32>(LEN)?;
        // SAFETY: these are the kernel's parameters, and each buffer has `LEN` elements.
        unsafe {
            context.launch(
                &bench.kernel,
                context.shape_for(LEN),
                (&mut next, 3u32, &last, &bench.y, LEN),
            )
        }?;
        last = next;
    }
    Ok(())
}

/// The time until `work` has run on the device.
fn until_idle(bench: &Bench, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work()?;
    bench.context.synchronize()?;
    Ok(start.elapsed())
}

fn small_ops(rows: &mut Rows, name: &str, bench: &Bench, stream: &Arc<CudaStream>) -> Result<()> {
    let module = stream.context().load_module(cudarc::nvrtc::Ptx::from_src(PTX))?;
    let (kernel, y) = (module.load_function("axpy")?, stream.alloc_zeros::<u32>(LEN)?);
    let shape =
        LaunchConfig { grid_dim: (1, 1, 1), block_dim: (LEN as u32, 1, 1), shared_mem_bytes: 0 };
    let baseline = || {
        let start = Instant::now();
        let mut last = stream.alloc_zeros::<u32>(LEN)?;
        for _ in 0..BATCH {
            // SAFETY: as in `chain`, and the kernel writes all of `next` before anything reads it.
            unsafe {
                let mut next = stream.alloc::<u32>(LEN)?;
                let mut launch = stream.launch_builder(&kernel);
                launch.arg(&mut next).arg(&3u32).arg(&last).arg(&y).arg(&LEN).launch(shape)?;
                last = next;
            }
        }
        drop(last);
        stream.synchronize()?;
        Ok(start.elapsed())
    };
    compare(rows, name, || until_idle(bench, || chain(bench, &bench.context)), baseline)
}

/// The same chain as a graph, against running it call by call.
fn replays(rows: &mut Rows, bench: &Bench) -> Result<()> {
    let (graph, ()) = bench.context.capture(|context| chain(bench, context))?;
    let ours = || until_idle(bench, || Ok(graph.replay()?));
    compare(rows, "context/graph", ours, || until_idle(bench, || chain(bench, &bench.context)))
}
