//! Side-by-side benchmarks on a GPU. Each row sets our figure beside a peer's from the same run.
//!
//! To add rows, write a module with its [`Group`]s and list them in [`MODULES`].

mod buffer;
mod busy;
mod candle;
mod check;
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
mod rows;
mod share;
mod sleep;
mod torch;
mod traces;
mod weights;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::Result;
use clap::Parser;
use harness::Group;

const MODULES: &[&[Group]] = &[
    traces::GROUPS,
    buffer::GROUPS,
    live_blocks::GROUPS,
    fresh_shapes::GROUPS,
    busy::GROUPS,
    event::GROUPS,
    copy::GROUPS,
    context::GROUPS,
    nccl::GROUPS,
    torch::GROUPS,
    weights::GROUPS,
    share::GROUPS,
    sleep::GROUPS,
    candle::GROUPS,
];

/// Runs the side-by-side benchmarks on GPU 0
#[derive(Parser)]
#[command(bin_name = "run")]
struct Options {
    /// Also write the rows to this file, as JSON
    file: Option<PathBuf>,
    /// Measure only the rows whose names start with any of these
    #[arg(long, value_name = "PREFIX", value_delimiter = ',')]
    only: Vec<String>,
}

fn run(Options { file, only }: Options) -> Result<()> {
    let groups = Vec::from_iter(MODULES.iter().copied().flatten());
    let part = nccl::run_as_rank().or_else(share::run_as_part);
    if let Some(outcome) = part.or_else(|| harness::run_as_group(&groups)) {
        return outcome;
    }
    let device = gpu_core::Device::open(0)?;
    let properties = device.properties();
    println!("{}, CUDA {}", properties.name, properties.driver_version);
    let program = std::env::current_exe()?;
    harness::run(&groups, &only, file.as_deref(), || Command::new(&program))
}

fn main() -> ExitCode {
    let Err(error) = run(Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
