//! Side-by-side benchmarks on a GPU. Each row sets our figure beside a peer's from the same run.
//!
//! To add rows, write a module with a [`Group`] and list it in [`GROUPS`].

mod buffer;
mod context;
mod copy;
mod event;
mod fresh_shapes;
mod harness;
mod live_blocks;
mod micro;
mod nccl;
mod program;
mod raw;
mod torch;
mod traces;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use harness::Group;

const GROUPS: &[Group] = &[
    traces::GROUP,
    buffer::GROUP,
    live_blocks::GROUP,
    fresh_shapes::GROUP,
    event::GROUP,
    copy::GROUP,
    context::GROUP,
    nccl::GROUP,
    torch::GROUP,
];

/// Runs the side-by-side benchmarks on GPU 0
#[derive(Parser)]
#[command(bin_name = "run")]
struct Options {
    /// Also write the rows to this file, as JSON
    file: Option<PathBuf>,
    /// Measure only the rows whose names start with this
    #[arg(long, value_name = "PREFIX")]
    only: Option<String>,
}

fn run(Options { file, only }: Options) -> Result<()> {
    if let Some(outcome) = nccl::run_as_rank() {
        return outcome;
    }
    let device = gpu_core::Device::open(0)?;
    let properties = device.properties();
    println!("{}, CUDA {}", properties.name, properties.driver_version);
    harness::run(GROUPS, &only.unwrap_or_default(), file.as_deref())
}

fn main() -> ExitCode {
    let Err(error) = run(Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
