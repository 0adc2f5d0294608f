//! Says what the CUDA driver sees, or why there is none.

use gpu_sys::{Cuda, Driver, DriverResult};

fn main() -> DriverResult<()> {
    let cuda = match Cuda::load() {
        Ok(cuda) => cuda,
        Err(why) => {
            println!("{why}");
            return Ok(());
        }
    };
    println!("CUDA {} from {}", cuda.version(), cuda.library().path().display());
    for device in 0..cuda.device_count() {
        println!("{device}: {}", cuda.properties(device)?.name);
    }
    Ok(())
}
