//! Grows a buffer in place, and shows what it takes from its heap.

use gpu_blocks::{Device, GrowableBuffer, Heap, Result};

fn main() -> Result<()> {
    let device = Device::open(0).or_else(|_| Device::with_driver(gpu_sim::Sim::new(), 0))?;
    let heap = Heap::new(&device)?;
    let mut buffer = GrowableBuffer::<u8>::new(&heap, 64 << 30)?;
    for len in [1 << 20, 64 << 20, 256 << 20] {
        buffer.commit(..len)?;
        println!("{len} bytes at {:#x}, with {} live", buffer.address(), heap.usage()?.live);
    }
    Ok(())
}
