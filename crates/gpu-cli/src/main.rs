//! The `gpurt` command.

mod bandwidth;
mod diagnose;
mod info;
mod replay;
mod trace;

use std::io;
use std::process::ExitCode;

use clap::Parser;

/// Lists GPUs, measures copies, replays a job's allocations, and explains stuck collectives
#[derive(Parser)]
#[command(name = "gpurt", version)]
enum Command {
    /// Show the devices, the libraries, and what is missing
    Info,
    /// Measure copies between host and GPU, ours beside the driver's
    Bandwidth(bandwidth::Options),
    /// Run a trace through each allocator, and compare their time and memory
    Replay(replay::Options),
    /// Compare the ranks' dumps of a communicator, and name the rank to blame
    Diagnose(diagnose::Options),
}

fn main() -> ExitCode {
    let out = &mut io::stdout().lock();
    let result = match Command::parse() {
        Command::Diagnose(options) => diagnose::run(&options, out),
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
