//! Prints the number of CUDA devices, or fails with the reason that there is none.

use std::process::ExitCode;

use gpu_sys::{Cuda, Driver};

fn main() -> ExitCode {
    match Cuda::load() {
        Ok(cuda) => {
            println!("{}", cuda.device_count());
            ExitCode::SUCCESS
        }
        Err(why) => {
            eprintln!("{why}");
            ExitCode::FAILURE
        }
    }
}
