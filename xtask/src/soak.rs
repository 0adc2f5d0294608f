//! `cargo xtask soak`: the allocators' random programs, for as long as asked.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process;
use crate::workspace::Workspace;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Backend {
    Sim,
    Cuda,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The driver to run on
    #[arg(long, default_value = "sim")]
    backend: Backend,
    /// Stop after this many programs
    #[arg(long, value_name = "N")]
    programs: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "S")]
    seconds: Option<u64>,
    /// The seed of the first program
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

pub(crate) fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let test = match options.backend {
        Backend::Sim => "soak::sim",
        Backend::Cuda => "soak::gpu",
    };
    let built = workspace.build("--profile checked --package gpu-alloc-chain --test it")?;
    let program = built.iter().find(|artifact| artifact.kind == "test");
    let program = program.context("Cargo built no test program")?;
    // A name that matches nothing would pass.
    ensure!(program.ignored_tests()?.iter().any(|name| name == test), "there is no test {test}");

    let settings = [
        ("GPURT_SOAK_PROGRAMS", options.programs),
        ("GPURT_SOAK_SECONDS", options.seconds),
        ("GPURT_SOAK_SEED", options.seed),
    ];
    let given = settings.into_iter().filter_map(|(name, value)| Some((name, value?.to_string())));
    let arguments = ["--ignored", "--exact", "--nocapture", test];
    process::run(Command::new(&program.path).args(arguments).envs(given))
}
