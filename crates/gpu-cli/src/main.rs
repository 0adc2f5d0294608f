//! The `gpurt` command.

mod bandwidth;
mod diagnose;
#[cfg(target_os = "linux")]
mod hold;
mod info;
mod replay;
#[cfg(target_os = "linux")]
mod run;
mod terminal;
mod trace;

use std::process::ExitCode;
use std::{env, io};

use clap::Parser;
use terminal::{printable, tell};

/// Runs programs on gpurt, holds models, measures allocators and copies, and explains stuck collectives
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
    /// Load a model once and keep it on the GPU, for other processes to attach to
    #[cfg(target_os = "linux")]
    Hold(hold::Options),
    /// Run an unmodified CUDA program on gpurt's heap and copies
    #[cfg(target_os = "linux")]
    Run(run::Options),
}

fn main() -> ExitCode {
    let out = &mut io::stdout().lock();
    let result = match parse() {
        Command::Diagnose(options) => diagnose::run(&options, out),
        #[cfg(target_os = "linux")]
        Command::Hold(options) => hold::run(&options, out),
        Command::Info => info::run(out),
        Command::Bandwidth(options) => bandwidth::run(&options, out),
        Command::Replay(options) => replay::run(&options, out),
        #[cfg(target_os = "linux")]
        Command::Run(options) => match run::run(&options) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` has left, and wants no message.
    if error.downcast_ref::<io::Error>().is_none_or(|io| io.kind() != io::ErrorKind::BrokenPipe) {
        tell(&format!("error: {}", describe(&error)));
    }
    ExitCode::FAILURE
}

/// clap's errors quote the arguments, so the one shown is from a printable copy of them.
fn parse() -> Command {
    Command::try_parse().unwrap_or_else(|error| {
        let arguments = env::args_os().map(|argument| printable(&argument.to_string_lossy()));
        Command::try_parse_from(arguments).err().unwrap_or(error).exit()
    })
}

/// An error and its causes on one line, without the causes that a message already quotes.
fn describe(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |line, cause| {
        if line.ends_with(&cause) { line } else { format!("{line}: {cause}") }
    })
}

#[test]
fn a_cause_is_shown_once() {
    let error = gpu_core::Error::io("log.csv", io::Error::other("the disk is full"));
    let error = anyhow::Error::from(error).context("cannot replay");
    assert_eq!(describe(&error), "cannot replay: log.csv: the disk is full");
}
