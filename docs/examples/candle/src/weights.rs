//! Loads a `.safetensors` file into candle's tensors, through `gpu-copy`.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Result, bail};
use candle_core::cuda::CudaDType;
use candle_core::{CudaDevice, CudaStorage, Storage, Tensor};
use gpu_copy::cudarc::driver::DeviceRepr;
use gpu_copy::{CudarcStream, Pod};
use safetensors::{Dtype, SafeTensors};

/// As `candle_core::safetensors::load`. The result suits `VarBuilder::from_tensors`.
pub fn load(path: &Path, device: &CudaDevice) -> Result<HashMap<String, Tensor>> {
    let (file, stream) = (File::open(path)?, CudarcStream::new(&device.cuda_stream())?);
    // SAFETY: nothing may change the file meanwhile. Only the header is read through the mapping.
    let (header_bytes, header) =
        SafeTensors::read_metadata(&unsafe { memmap2::Mmap::map(&file) }?)?;
    let mut tensors = HashMap::new();
    for (name, tensor) in header.tensors() {
        let read = match tensor.dtype {
            Dtype::U8 => read::<u8>,
            Dtype::U32 => read::<u32>,
            Dtype::I64 => read::<i64>,
            Dtype::BF16 => read::<half::bf16>,
            Dtype::F16 => read::<half::f16>,
            Dtype::F32 => read::<f32>,
            Dtype::F64 => read::<f64>,
            other => bail!("{name:?} has elements of {other:?}, which this example does not load"),
        };
        let offset = (8 + header_bytes + tensor.data_offsets.0) as u64;
        let storage = read(&file, offset, tensor.shape.iter().product(), device, &stream)?;
        tensors.insert(name, Tensor::from((Storage::Cuda(storage), &tensor.shape[..])));
    }
    Ok(tensors)
}

fn read<T: Pod + DeviceRepr + CudaDType>(
    file: &File,
    offset: u64,
    len: usize,
    device: &CudaDevice,
    stream: &CudarcStream,
) -> Result<CudaStorage> {
    // SAFETY: every element is written before the slice is given out.
    let mut slice = unsafe { device.alloc::<T>(len) }?;
    stream.with_slice_mut(&mut slice, |mut view| {
        gpu_copy::read_file(file, offset, &mut view, stream, |_| ())
    })??;
    Ok(CudaStorage::wrap_cuda_slice(slice, device.clone()))
}
