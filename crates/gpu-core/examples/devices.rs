//! Describes a device, and orders an urgent stream behind an ordinary one.

use gpu_core::{ByteSize, Device, Result};

fn main() -> Result<()> {
    let device = Device::open(0).or_else(|_| Device::with_driver(gpu_sim::Sim::new(), 0))?;
    let properties = device.properties();
    let free = ByteSize(device.memory_info()?.free);
    println!("{}: {} multiprocessors, {free} free", properties.name, properties.sm_count);

    let ordinary = device.stream()?;
    let urgent = device.stream_with_priority(*device.stream_priorities()?.start())?;
    urgent.wait_for(&ordinary)?;
    urgent.synchronize()?;
    println!("a stream of priority {} has waited for another", urgent.priority()?);
    Ok(())
}
