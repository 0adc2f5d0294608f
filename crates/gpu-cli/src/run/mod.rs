//! `gpurt run`: an unmodified program with our library under it.

mod supervise;

use std::ffi::OsString;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{self, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, iter};

use anyhow::{Context, Result};
use gpu_core::{ByteSize, Limit};
use tempfile::NamedTempFile;

use crate::terminal::tell;

/// Lists files, to which each process adds a byte when the library first serves it.
const SERVED_VARIABLE: &str = "GPURT_RUN_SERVED";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The most that each process may hold for stream-ordered allocations on each GPU, such as 8GiB
    #[arg(long, value_name = "SIZE")]
    limit: Option<ByteSize>,
    /// Write a trace for `gpurt replay`. Each process after the first adds its id to the name
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Print each process's peak memory and the rates of its copies when it exits
    #[arg(long)]
    report: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (program, arguments) = options.command.split_first().context("there is no program")?;
    let mut command = Command::new(program);
    command.args(arguments);
    if let Some(ByteSize(bytes)) = options.limit {
        command.env(Limit::VARIABLE, bytes.to_string());
    }
    if let Some(log) = &options.log {
        // The first process to find the file empty takes it, wherever its working folder is by then.
        let emptied = File::create(log).and_then(|_| path::absolute(log));
        command.env(
            "GPURT_RUN_LOG",
            emptied.with_context(|| format!("cannot write {}", log.display()))?,
        );
    }
    if options.report {
        command.env("GPURT_RUN_REPORT", "1");
    }
    let (mut served, mut cause) = (None, None);
    match gpu_run::prepare(&mut command) {
        Ok(true) => served = watch(&mut command),
        Ok(false) => cause = Some("there is no CUDA driver; see `gpurt info`".to_owned()),
        Err(error) => cause = Some(error.to_string()),
    }

    let status = match supervise::run(&mut command) {
        Ok(status) => status,
        Err(error) => {
            tell(&format!("error: cannot start {}: {error}", program.display()));
            // The codes that a shell gives.
            return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    if served.take().is_some_and(|file| file.as_file().metadata().is_ok_and(|it| it.len() == 0)) {
        cause = Some(
            "no stream-ordered allocation or large pageable copy of the program reached it"
                .to_owned(),
        );
    }
    if let Some(cause) = cause {
        tell(&format!("gpurt: served nothing: {cause}"));
    }
    Ok(supervise::end_as(status))
}

/// The file that says whether anything was served. Those of outer runs are told too.
fn watch(command: &mut Command) -> Option<NamedTempFile> {
    let file = NamedTempFile::with_prefix("gpurt-run-").ok()?;
    let outer = env::var_os(SERVED_VARIABLE);
    let files = iter::once(file.path().to_owned()).chain(outer.iter().flat_map(env::split_paths));
    command.env(SERVED_VARIABLE, env::join_paths(files).ok()?);
    Some(file)
}
