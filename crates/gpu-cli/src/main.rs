//! The `gpurt` command.

mod bandwidth;
mod info;
mod replay;
mod trace;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Lists GPUs, measures copies, and replays a job's allocations through GPU allocators
#[derive(Parser)]
#[command(name = "gpurt", version)]
enum Command {
    /// Show the devices, the libraries, and what is missing
    Info,
    /// Measure copies between host and GPU, ours beside the driver's
    Bandwidth(bandwidth::Options),
    /// Run a trace through each allocator, and compare their time and memory
    Replay(replay::Options),
}

fn main() -> ExitCode {
    let out = &mut io::stdout().lock();
    let result = match Command::parse() {
        Command::Info => info::run(out),
        Command::Bandwidth(options) => bandwidth::run(&options, out),
        Command::Replay(options) => replay::run(&options, out),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` has left, and wants no message.
    if error.downcast_ref::<io::Error>().is_none_or(|io| io.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}
