//! Uploads on one stream, copies on another, and reads the result back.

use gpu_copy::{Device, Heap, Result};

fn main() -> Result<()> {
    let device = Device::open(0).or_else(|_| Device::with_driver(gpu_sim::Sim::new(), 0))?;
    let (io, compute) = (device.stream()?, device.stream()?);
    let memory = Heap::new(&device)?;

    let x = gpu_copy::upload(&memory, &[1f32, 2.0, 3.0], &io)?;
    let mut y = memory.zeroed::<f32>(5, &compute)?;
    gpu_copy::copy(&x, &mut y.view_mut(1..4)?, &compute)?;
    println!("on {device:?}: {:?}", gpu_copy::to_vec(&y, &compute)?);
    Ok(())
}
