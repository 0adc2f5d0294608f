//! A safetensors file of 2 GiB in the page cache, against that format's Python loader.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gpu_copy::Buffer;
use serde_json::{Map, Value, json};

use super::{Bench, median, noise};
use crate::harness::Rows;

const NAME: &str = "copy/file-2GiB";
const TENSORS: usize = 64;
const TENSOR_BYTES: usize = 32 << 20;

/// On each side, the first load warms the allocator and is not counted.
const LOADS: usize = 4;

pub(super) fn run(bench: &Bench, rows: &mut Rows) -> Result<()> {
    if !rows.wants(NAME) {
        return Ok(());
    }
    let (mut file, tensor) = (tempfile::NamedTempFile::new()?, noise(TENSOR_BYTES));
    let entry = |index: usize| {
        let offsets = [index * TENSOR_BYTES, (index + 1) * TENSOR_BYTES];
        (
            format!("w{index:02}"),
            json!({"dtype": "BF16", "shape": [4096, 4096], "data_offsets": offsets}),
        )
    };
    let header = Value::Object((0..TENSORS).map(entry).collect()).to_string();
    let header = format!("{header:width$}", width = header.len().next_multiple_of(8));
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
    (0..TENSORS).try_for_each(|_| file.write_all(&tensor))?;

    let mut ours = Vec::new();
    for _ in 0..LOADS {
        let start = Instant::now();
        let tensors = load(bench, file.path())?;
        ours.push(start.elapsed().as_secs_f64());
        ensure!(
            gpu_copy::to_vec(&tensors[TENSORS - 1], &bench.stream)? == tensor,
            "the bytes differ"
        );
    }
    let rate =
        |times: Vec<f64>| (TENSORS * TENSOR_BYTES) as f64 / median(times[1..].to_vec()) / 1e9;
    rows.add(NAME, rate(ours), rate(python(file.path())?), "GB/s");
    Ok(())
}

fn load(Bench { stream, memory, .. }: &Bench, path: &Path) -> Result<Vec<Buffer<u8>>> {
    let (mut file, mut length) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut length)?;
    let mut header = vec![0; u64::from_le_bytes(length) as usize];
    file.read_exact(&mut header)?;
    let mut tensors = Vec::new();
    for entry in serde_json::from_slice::<Map<_, _>>(&header)?.values() {
        let [start, end]: [usize; 2] = serde_json::from_value(entry["data_offsets"].clone())?;
        let mut tensor = memory.alloc(end - start, stream)?;
        gpu_copy::read_file(&file, (8 + header.len() + start) as u64, &mut tensor, stream, |_| {})?;
        tensors.push(tensor);
    }
    stream.synchronize()?;
    Ok(tensors)
}

fn python(path: &Path) -> Result<Vec<f64>> {
    let script = crate::program::bundle()?.join("share/load_safetensors.py");
    let output = Command::new("python3").arg(script).arg(path).arg(LOADS.to_string()).output();
    let output = output.context("cannot start python3")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{NAME} needs Python with torch and safetensors: {}",
        errors.trim()
    );
    let times = String::from_utf8(output.stdout)?
        .lines()
        .map(str::parse)
        .collect::<Result<Vec<f64>, _>>()?;
    ensure!(times.len() == LOADS, "the Python loader gave {} times", times.len());
    Ok(times)
}
