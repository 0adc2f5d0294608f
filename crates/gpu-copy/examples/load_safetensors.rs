//! Loads every tensor of a `.safetensors` file onto the GPU, or onto a simulated one.
//!
//! ```sh
//! cargo run --release -p gpu-copy --example load_safetensors -- model.safetensors
//! ```
//!
//! With no argument it writes a small file first.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Instant;

use gpu_copy::{Copier, Device, Heap};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let path = match std::env::args_os().nth(1) {
        Some(path) => PathBuf::from(path),
        None => write_sample(folder.path())?,
    };
    let device = Device::open(0).or_else(|why| {
        eprintln!("using the simulator: {why}");
        Device::with_driver(gpu_sim::Sim::new(), 0)
    })?;
    let (stream, memory, start) = (device.stream()?, Heap::new(&device)?, Instant::now());

    let file = File::open(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    // SAFETY: nothing may change the file meanwhile. The mapping serves the header and the check.
    let mapped = unsafe { memmap2::Mmap::map(&file) }?;
    let (header_bytes, header) = SafeTensors::read_metadata(&mapped)?;
    let (data, mut loaded, mut tensors) = (8 + header_bytes, 0, BTreeMap::new());
    let total = mapped.len() - data;
    for (name, tensor) in header.tensors() {
        let (from, to) = tensor.data_offsets;
        let mut buffer = memory.alloc::<u8>(to - from, &stream)?;
        let progress = |bytes| eprint!("\r{:3}%", 100 * (loaded + bytes) / total);
        Copier::new().labelled(&*name).read_file(
            &file,
            (data + from) as u64,
            &mut buffer,
            &stream,
            progress,
        )?;
        loaded += buffer.len();
        tensors.insert(name, buffer);
    }
    stream.synchronize()?;
    eprintln!(
        "\rloaded {total} bytes onto {} in {:.1?}",
        device.properties().name,
        start.elapsed()
    );

    let reference = SafeTensors::deserialize(&mapped)?;
    for (name, buffer) in &tensors {
        let tensor = reference.tensor(name)?;
        if gpu_copy::to_vec(buffer, &stream)? != tensor.data() {
            return Err(format!("{name:?} did not arrive whole").into());
        }
        println!("{name:?}: {:?} {:?}", tensor.dtype(), tensor.shape());
    }
    Ok(())
}

fn write_sample(folder: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let bytes = Vec::from_iter((0..1 << 20).flat_map(|index| (index as f32).to_le_bytes()));
    let tensors = [
        ("weight", TensorView::new(Dtype::F32, vec![1024, 1024], &bytes)?),
        ("bias", TensorView::new(Dtype::F32, vec![1024], &bytes[..4096])?),
    ];
    let path = folder.join("sample.safetensors");
    safetensors::serialize_to_file(tensors, None, &path)?;
    Ok(path)
}
