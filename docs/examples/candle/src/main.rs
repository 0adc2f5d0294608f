//! Times an unmodified candle as it comes, and with a tuned pool and `gpu-copy` loading its weights.
//!
//! The model is a stack of feed-forward layers with random weights, in a temporary file of 1 GiB.

mod weights;

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use gpu_alloc::DriverPool;

const LAYERS: usize = 16;
const WIDTH: usize = 2048;
const HIDDEN: usize = 8192;

type Weights = HashMap<String, Tensor>;

fn main() -> Result<()> {
    let (device, ours) = (Device::new_cuda(0)?, gpu_alloc::Device::open(0)?);
    let file = tempfile::NamedTempFile::new()?;
    write_model(file.path(), &device)?;
    println!("{}: median ms, before and after", ours.properties().name);

    let (before, theirs) = time(&device, 5, || load_mapped(file.path(), &device))?;
    let (after, weights) =
        time(&device, 5, || weights::load(file.path(), device.as_cuda_device()?))?;
    report("load 1 GiB", before, after);

    for tokens in [1, 128, 2048, 16384] {
        let input = Tensor::randn(0f32, 1.0, (tokens, WIDTH), &device)?.to_dtype(DType::BF16)?;
        let (before, expected) = time(&device, 31, || step(&theirs, &input))?;
        // An application does this once, at its start, and keeps the pool.
        let _pool = DriverPool::install(&ours)?;
        let (after, found) = time(&device, 31, || step(&weights, &input))?;
        ensure!(found == expected, "the results differ for {tokens} tokens");
        report(&format!("step of {tokens} tokens"), before, after);
    }
    Ok(())
}

/// candle's faster way, as behind `VarBuilder::from_mmaped_safetensors`.
fn load_mapped(path: &Path, device: &Device) -> Result<Weights> {
    // SAFETY: the file is this program's own, and is not changed.
    let file = unsafe { MmapedSafetensors::new(path) }?;
    let load = |(name, _): (String, _)| Ok((name.clone(), file.load(&name, device)?));
    file.tensors().into_iter().map(load).collect()
}

/// A forward pass whose last row comes to the host, as when a token is sampled.
fn step(weights: &Weights, input: &Tensor) -> Result<Vec<f32>> {
    let mut x = input.clone();
    for layer in 0..LAYERS {
        let hidden = x.matmul(&weights[&format!("{layer}.up")])?.relu()?;
        x = (x + hidden.matmul(&weights[&format!("{layer}.down")])?)?;
    }
    Ok(x.get(x.dim(0)? - 1)?.to_dtype(DType::F32)?.to_vec1()?)
}

fn write_model(path: &Path, device: &Device) -> Result<()> {
    let mut weights = Weights::new();
    for layer in 0..LAYERS {
        for (name, shape) in [("up", (WIDTH, HIDDEN)), ("down", (HIDDEN, WIDTH))] {
            let tensor = Tensor::randn(0f32, 0.01, shape, device)?.to_dtype(DType::BF16)?;
            weights.insert(format!("{layer}.{name}"), tensor);
        }
    }
    Ok(candle_core::safetensors::save(&weights, path)?)
}

/// The median milliseconds of `rounds` runs, each ended by a synchronize, and the last result.
fn time<R>(device: &Device, rounds: usize, run: impl Fn() -> Result<R>) -> Result<(f64, R)> {
    let (mut times, mut last) = (Vec::new(), run()?);
    for _ in 0..rounds {
        drop(last);
        device.synchronize()?;
        let start = Instant::now();
        last = run()?;
        device.synchronize()?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    Ok((times[rounds / 2], last))
}

fn report(what: &str, before: f64, after: f64) {
    println!("{what:<22}{before:>9.2}{after:>9.2}{:>7.2}x", before / after);
}
