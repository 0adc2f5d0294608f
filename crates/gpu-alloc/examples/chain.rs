//! Builds a chain of allocators, shares a buffer between streams, and recovers from running out.

use gpu_alloc::{ByteSize, Device, Heap, Result};

fn main() -> Result<()> {
    let device = Device::open(0).or_else(|_| Device::with_driver(gpu_sim::Sim::new(), 0))?;
    let (io, compute) = (device.stream()?, device.stream()?);
    let memory = Heap::new(&device)?.limit(256 << 20).counted();

    let mut batch = memory.zeroed::<f32>(40 << 20, &io)?;
    batch.view_mut(..1024)?.fill_bytes(0xff, &compute)?;
    if let Err(error) = memory.alloc::<f32>(40 << 20, &io) {
        println!("{error}");
    }
    drop(batch);
    let _next = memory.alloc::<f32>(40 << 20, &io)?;
    println!(
        "after a free it fits, with {} held at most",
        ByteSize(memory.statistics()?.peak_held)
    );
    Ok(())
}
