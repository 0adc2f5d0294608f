//! A paged cache under a decode graph: offloading some of its blocks, and making it larger.
//!
//! Beside an offload, a step is one replay of 16 kernels, which between them add 1 to each byte of 1 GiB that they find through a
//! block table. So the bytes afterwards show how many steps each block has had.

use std::thread;

use anyhow::{Result, anyhow};
use gpu_alloc::{Buffer, Direct, DriverPool, Graph, Heap, Kind, Memory, Stream, View, ViewMut};
use gpu_blocks::{BlockPool, GrowableBuffer, Lease};
use gpu_core::{Kernel, LaunchShape, Module};

use super::bench::Bench;
use super::measure::{millis, timed};
use super::work::tagged;
use super::{GIB, KIB, MIB};
use crate::harness::Rows;
use crate::micro::median;

const LAYERS: usize = 16;
/// What one thread block takes.
const PIECE: usize = 32 * KIB;
/// No byte can overflow within so many steps.
const MOST_STEPS: u8 = 200;

struct Decoder {
    kernel: Kernel,
    /// The numbers of the pieces that a step touches.
    table: Buffer<u32>,
    stream: Stream,
}

impl Decoder {
    fn new(bench: &Bench, pieces: impl Iterator<Item = usize>) -> Result<Self> {
        let (device, pieces) = (&bench.device, Vec::from_iter(pieces.map(|piece| piece as u32)));
        let ptx = include_str!("../../../crates/gpu-blocks/tests/it/bump.ptx");
        let (kernel, stream) = (Module::from_ptx(device, ptx)?.kernel("bump")?, device.stream()?);
        let table = gpu_copy::upload(&*Heap::new(device)?, &pieces, &stream)?;
        Ok(Self { kernel, table, stream })
    }

    fn capture(&self, cache: &mut BlockPool<u8>) -> Result<Graph> {
        let record = |stream: &Stream| {
            let rows = self.table.len().div_ceil(LAYERS);
            (0..self.table.len()).step_by(rows).try_for_each(|first| -> Result<()> {
                let table = self.table.view(first..self.table.len().min(first + rows))?;
                let shape = LaunchShape::new([table.len() as u32, 1, 1], [256, 1, 1]);
                let arguments = (&mut *cache, table, (PIECE / 4) as u32, 0x0101_0101u32);
                // SAFETY: the arguments are those of bump.ptx. No piece in the table is out on a lease
                // at a replay.
                Ok(unsafe { self.kernel.launch(stream, shape, arguments) }?)
            })
        };
        Ok(self.stream.capture(record)?.0)
    }
}

fn tag_of(block: u32) -> u8 {
    (block % 50) as u8 + 1
}

/// Queues a check that every byte of `view` is `tag`.
fn verify<K: Kind>(bench: &Bench, view: View<'_, u8, K>, tag: u8, stream: &Stream) -> Result<()> {
    let access = view.read_on(stream)?;
    // SAFETY: the stream may read the view, and each here starts at a multiple of 8.
    unsafe { bench.work.verify_at(access.address(), access.bytes(), tag, stream) }
}

/// Queues a check that the block at each position of `lease` has the tag of the one in `blocks`, plus `steps`.
fn verify_blocks<K: Kind>(
    bench: &Bench,
    lease: &Lease<u8, K>,
    (blocks, steps): (&[u32], u8),
    stream: &Stream,
) -> Result<()> {
    let mut blocks = lease.views()?.into_iter().zip(blocks);
    blocks.try_for_each(|(view, &block)| verify(bench, view, tag_of(block) + steps, stream))
}

/// The longest step while 1 GiB of other blocks go to the host, against the longest of as many steps alone.
pub(super) fn offload(bench: &Bench, rows: &mut Rows) -> Result<()> {
    gpu_copy::prepare(&bench.device)?;
    let pinned = Direct::pinned(&bench.device)?;
    for (suffix, block) in [("", 256 * KIB), ("-32KiB", 32 * KIB), ("-2MiB", 2 * MIB)] {
        let name = format!("serve/step-beside-offload{suffix}");
        if rows.wants(&name) {
            let [beside, alone] = step_beside_offload(bench, &pinned, block)?;
            rows.add(&name, beside, alone, "ms");
        }
    }
    Ok(())
}

fn step_beside_offload<K: Kind>(bench: &Bench, host: &Memory<K>, block: usize) -> Result<[f64; 2]> {
    let (count, io) = (bench.bytes(GIB).div_ceil(block), bench.device.stream()?);
    let mut pool = BlockPool::<u8>::new(&*Heap::new(&bench.device)?, 2 * count, block)?;
    let host = BlockPool::new(host, count, block)?;
    // The two sets alternate, so that no two blocks can be copied as one.
    let [decoded, idle] =
        [0, 1].map(|odd| Vec::from_iter((0..count as u32).map(|at| 2 * at + odd)));
    let (slots, each) = (Vec::from_iter(0..count as u32), block / PIECE);
    let decoder = Decoder::new(
        bench,
        decoded.iter().flat_map(|&it| it as usize * each..(it as usize + 1) * each),
    )?;
    let graph = decoder.capture(&mut pool)?;
    let step = || {
        timed(|| graph.replay().and_then(|()| decoder.stream.synchronize())).map(|it| millis(it.1))
    };

    let (mut beside, mut alone) = (Vec::new(), Vec::new());
    for _ in 0..bench.count(7) {
        let mut all = pool.take(&Vec::from_iter(0..2 * count as u32))?;
        (0..)
            .zip(all.views_mut()?)
            .try_for_each(|(at, mut view)| view.fill_bytes(tag_of(at), &io))?;
        all.give_back();
        let mut saved = host.take(&slots)?;
        saved.views_mut()?.iter_mut().try_for_each(|view| view.fill_bytes(0, &io))?;
        step()?;
        io.synchronize()?;

        let steps = thread::scope(|scope| -> Result<_> {
            let copy =
                || -> Result<()> { Ok(pool.take(&idle)?.copy_to(&mut saved, &io)?.synchronize()?) };
            let copier = scope.spawn(copy);
            let mut steps = vec![step()?];
            while !copier.is_finished() && steps.len() < usize::from(MOST_STEPS / 2 - 1) {
                steps.push(step()?);
            }
            copier.join().map_err(|_| anyhow!("a thread panicked"))?.map(|()| steps)
        })?;
        let quiet = steps.iter().map(|_| step()).collect::<Result<Vec<_>, _>>()?;
        verify_blocks(bench, &pool.take(&decoded)?, (&decoded, 1 + 2 * steps.len() as u8), &io)?;
        verify_blocks(bench, &saved, (&idle, 0), &io)?;
        bench.work.finish()?;
        beside.push(steps.into_iter().fold(0.0, f64::max));
        alone.push(quiet.into_iter().fold(0.0, f64::max));
    }
    Ok([median(beside), median(alone)])
}

/// The time until a cache of 8 GiB has 64 MiB more, and a graph for it. The baseline allocates a larger one,
/// copies, and captures its one graph again, with whichever allocator is the quickest at that.
pub(super) fn grow(bench: &Bench, rows: &mut Rows) -> Result<()> {
    let (device, start, more) = (&bench.device, bench.bytes(8 * GIB), bench.bytes(64 * MIB));
    let sizes = Vec::from_iter((1..=bench.count(9)).map(|round| start + round * more));
    let stream = &device.stream()?;
    // The graph's kernels check the bytes that the cache began with.
    let capture = |cache: View<'_, u8>| {
        let layer = |stream: &Stream, at: usize| {
            let part = cache.narrow(at * start / LAYERS..(at + 1) * start / LAYERS)?;
            verify(bench, part, 1, stream)
        };
        stream.capture(|stream| (0..LAYERS).try_for_each(|at| layer(stream, at))).map(|it| it.0)
    };
    let check = |graph: &Graph, mut cache: ViewMut<'_, u8>| {
        cache.view_mut(cache.len() - more..)?.fill_bytes(2, stream)?;
        graph.replay()?;
        verify(bench, cache.view(start..)?, 2, stream)?;
        bench.work.finish()
    };

    let in_place = |map_ahead: bool| -> Result<f64> {
        let mut cache = GrowableBuffer::<u8>::new(&*Heap::new(device)?, 8 * start)?;
        cache.commit(..start)?;
        cache.view_mut(..start)?.fill_bytes(1, stream)?;
        let (graph, mut times) = (capture(cache.view(..start)?)?, Vec::new());
        for &len in &sizes {
            cache.mapper().map(..if map_ahead { len } else { 0 })?;
            times.push(millis(timed(|| cache.commit(..len))?.1));
            check(&graph, cache.view_mut(..len)?)?;
        }
        Ok(median(times))
    };
    let by_copy = |memory: &Memory| -> Result<f64> {
        let (mut cache, mut times) = (tagged(memory, start, 1, stream)?, Vec::new());
        for &len in &sizes {
            let ((larger, graph), time) = timed(|| -> Result<_> {
                let mut larger = memory.alloc(len, stream)?;
                gpu_copy::copy(&cache, &mut larger.view_mut(..cache.len())?, stream)?;
                let graph = capture(larger.view(..)?)?;
                Ok(stream.synchronize().map(|()| (larger, graph))?)
            })?;
            times.push(millis(time));
            cache = larger;
            check(&graph, cache.view_mut(..)?)?;
        }
        drop(cache);
        memory.trim()?;
        Ok(median(times))
    };
    let (ours, ahead) = (in_place(false)?, in_place(true)?);
    let baseline = by_copy(&*Heap::new(device)?)?
        .min(by_copy(&*DriverPool::new(device)?)?)
        .min(by_copy(&*Direct::device(device)?)?);
    rows.add("serve/grow", ours, baseline, "ms");
    rows.add("serve/grow-mapped-ahead", ahead, baseline, "ms");
    Ok(())
}
