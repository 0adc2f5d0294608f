//! A small inference server: concurrent requests decode from a paged cache with graphs, wait on the host
//! between their turns, and share the GPU between two models. Every answer is checked against the CPU.
//!
//! `server.rs` is the scheduler, and `model.rs` a toy model. With no GPU it runs on the simulator.

mod model;
mod server;

use gpu_blocks::{Device, Result};

fn main() -> Result<()> {
    let device = Device::open(0).or_else(|_| {
        let sim = gpu_sim::Sim::new();
        model::simulate(&sim);
        Device::with_driver(sim, 0)
    })?;
    println!("on {device:?}, every answer was right: {:?}", server::serve_clients(&device)?);
    Ok(())
}
