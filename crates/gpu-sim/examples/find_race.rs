//! A program with a missing wait, the report on it, and the mended program.

use std::sync::Arc;

use gpu_core::{Device, Result};
use gpu_sim::{Access, Driver, MemoryKind, ReportKind, Sim};

const BYTES: usize = 1024;

/// Uploads numbers on one stream and doubles them on another.
fn program(sim: &Arc<Sim>, wait: bool) -> Result<Vec<u8>> {
    let device = Device::with_driver(sim.clone(), 0)?;
    let (io, compute) = (device.stream()?, device.stream()?);
    let memory = sim.allocate(0, MemoryKind::Device, BYTES)?;
    let (input, mut output) = (vec![21u8; BYTES], vec![0u8; BYTES]);

    // SAFETY: both vectors are left alone until the device has been synchronized. The race is on
    // simulated device memory, where it spoils only the result.
    unsafe {
        sim.copy(0, memory, input.as_ptr() as u64, BYTES, io.raw())?;
        if wait {
            compute.wait_for(&io)?;
        }
        sim.launch(0, compute.raw(), "double", &[Access::read_write(memory, BYTES)], |kernel| {
            kernel.bytes_mut(0).iter_mut().for_each(|byte| *byte = byte.wrapping_mul(2));
        })?;
        device.synchronize()?;
        sim.copy(0, output.as_mut_ptr() as u64, memory, BYTES, io.raw())?;
        io.synchronize()?;
        sim.free(0, MemoryKind::Device, memory)?;
    }
    Ok(output)
}

fn main() -> Result<()> {
    let sim = Sim::new();
    let output = program(&sim, false)?;
    let reports = sim.finish();
    println!("Without the wait, this run gave {} for 2 x 21, and the checker says:\n", output[0]);
    reports.iter().for_each(|report| println!("{report}\n"));
    assert!(reports.iter().any(|report| report.kind() == ReportKind::Race));

    let sim = Sim::new();
    let output = program(&sim, true)?;
    let reports = sim.finish();
    println!("With `compute.wait_for(&io)`: {}, and {} reports.", output[0], reports.len());
    assert!(reports.is_empty() && output == [42; BYTES]);
    Ok(())
}
