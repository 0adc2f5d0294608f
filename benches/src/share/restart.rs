//! The time until a new process, with CUDA started, has a model of 16 GiB on the GPU: by attaching to
//! `gpurt hold`, and by our own load from the page cache. Each then checks every byte.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use gpu_alloc::{AsView, Device, Direct, Heap, View};
use gpu_safetensors::Checkpoint;
use gpu_share::Endpoint;
use serde_json::{Map, json};

use super::{Running, limited, part};
use crate::check::{expect, noise, read};
use crate::harness::Rows;
use crate::micro::median;
use crate::program::{bundle, json_from};

const SHARDS: usize = 16;
const PER_SHARD: usize = 32;
const TENSOR: usize = 32 << 20;
const ROUNDS: usize = 3;
const CHECKERS: usize = 8;

/// Each tensor is another window of these bytes.
struct Contents(Vec<u8>);

impl Contents {
    fn new() -> Self {
        Self(noise(1, TENSOR + SHARDS * PER_SHARD))
    }

    fn of(&self, tensor: usize) -> &[u8] {
        &self.0[tensor..][..TENSOR]
    }
}

fn name(tensor: usize) -> String {
    format!("layers.{tensor}.weight")
}

fn on_threads(count: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let work = &work;
        let threads = Vec::from_iter((0..count).map(|index| scope.spawn(move || work(index))));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().ok().context("a thread panicked")?)
    })
}

/// With plain writes, since a save would wait for the disk.
fn write_model(folder: &Path) -> Result<()> {
    let (contents, file) = (Contents::new(), |shard| format!("{shard}.safetensors"));
    on_threads(SHARDS, |shard| {
        let (tensors, mut header) = (shard * PER_SHARD..(shard + 1) * PER_SHARD, Map::new());
        for (at, tensor) in tensors.clone().enumerate() {
            let (shape, offsets) = ([4096, TENSOR / 8192], [at * TENSOR, (at + 1) * TENSOR]);
            header.insert(
                name(tensor),
                json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}),
            );
        }
        let header = format!("{:8184}", serde_json::to_string(&header)?);
        let mut out = File::create(folder.join(file(shard)))?;
        out.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
        Ok(tensors.into_iter().try_for_each(|tensor| out.write_all(contents.of(tensor)))?)
    })?;
    let files =
        (0..SHARDS * PER_SHARD).map(|tensor| (name(tensor), file(tensor / PER_SHARD).into()));
    let index = json!({"weight_map": Map::from_iter(files)}).to_string();
    Ok(fs::write(folder.join("model.safetensors.index.json"), index)?)
}

pub(super) fn run(rows: &mut Rows) -> Result<()> {
    let (folder, start) = (tempfile::tempdir()?, Instant::now());
    write_model(folder.path())?;
    println!("wrote the model in {:.1?}", start.elapsed());
    let endpoint = Endpoint::new(folder.path().join("name"))?;
    let mut hold = limited(bundle()?.join("bin/gpurt"));
    let _holder =
        Running(hold.arg("hold").arg(folder.path()).arg("--name").arg(endpoint.path()).spawn()?);
    endpoint.wait_for_owner().timeout(std::time::Duration::from_secs(300)).status()?;

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (way, times) in ["attach", "load"].into_iter().zip(&mut times) {
            times.push(json_from(&mut part(way, folder.path())?)?.as_f64().context("no time")?);
        }
    }
    println!("attached in {:.1?} ms, and loaded in {:.0?} ms", times[0], times[1]);
    let [attach, load] = times.map(median);
    rows.add("share/restart", attach, load, "ms");
    Ok(())
}

pub(super) fn attach(folder: &Path) -> Result<()> {
    let (device, endpoint) = (Device::open(0)?, Endpoint::new(folder.join("name"))?);
    let (stream, start) = (device.stream()?, Instant::now());
    // SAFETY: `gpurt hold` never writes what it has published.
    let attached = unsafe { endpoint.attach(&Device::all()?) }?;
    // The first use counts too, in case the driver puts work off until then.
    read(&attached.bytes(&name(SHARDS * PER_SHARD - 1))?.narrow(..1)?, &stream)?;
    finish(start, &device, |name| Ok(attached.bytes(name)?))
}

pub(super) fn load(folder: &Path) -> Result<()> {
    let device = Device::open(0)?;
    let (stream, start) = (device.stream()?, Instant::now());
    let tensors = Checkpoint::open(folder)?.load(&*Heap::new(&device)?, &stream)?;
    stream.synchronize()?;
    finish(start, &device, |name| Ok(tensors.get(name).context("it is missing")?.data.as_view()))
}

/// Prints the milliseconds since `start`, and checks the model.
fn finish<'a>(
    start: Instant,
    device: &Device,
    find: impl Fn(&str) -> Result<View<'a, u8>> + Sync,
) -> Result<()> {
    println!("{}", start.elapsed().as_secs_f64() * 1e3);
    let (contents, pinned) = (Contents::new(), Direct::pinned(device)?);
    on_threads(CHECKERS, |first| {
        let stream = device.stream()?;
        let mut host = pinned.alloc::<u8>(TENSOR, &stream)?;
        (first..SHARDS * PER_SHARD).step_by(CHECKERS).try_for_each(|tensor| {
            gpu_copy::copy(&find(&name(tensor))?, &mut host, &stream)?;
            expect(host.as_slice()?, contents.of(tensor)).with_context(|| name(tensor))
        })
    })
}
