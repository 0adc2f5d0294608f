//! `gpurt diagnose`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use gpu_nccl::{Dump, OperationState, diagnose};

/// Several times the dump of the largest job, and far less than a checkpoint named by mistake.
const LONGEST: u64 = 64 << 20;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The ranks' JSON files, or folders of them
    #[arg(required = true, value_name = "DUMP")]
    dumps: Vec<PathBuf>,
}

/// A finding is an answer, so it fails only for a file that it cannot use.
pub(crate) fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let mut communicators = BTreeMap::<_, Vec<Dump>>::new();
    for given in &options.dumps {
        for path in files(given).with_context(|| given.display().to_string())? {
            let dump = read(&path).with_context(|| path.display().to_string())?;
            let key = (dump.name.clone(), dump.communicator.clone(), dump.size);
            communicators.entry(key).or_default().push(dump);
        }
    }
    for ((name, id, size), mut dumps) in communicators {
        dumps.sort_by_key(|dump| dump.rank);
        let title = format!("communicator {name:?} {}", id.escape_debug());
        let findings = diagnose(&dumps).context(title.clone())?;
        writeln!(out, "{}: {} of {size} ranks", title.trim_end(), dumps.len())?;
        if findings.is_empty() {
            writeln!(out, "  The ranks agree, and nothing is unfinished.")?;
        }
        findings.iter().try_for_each(|finding| writeln!(out, "  * {finding}"))?;
        dumps.iter().try_for_each(|dump| writeln!(out, "  {}", describe(dump)))?;
    }
    Ok(())
}

fn files(given: &Path) -> Result<Vec<PathBuf>> {
    if !given.is_dir() {
        return Ok(vec![given.to_owned()]);
    }
    let mut files =
        fs::read_dir(given)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
    ensure!(!files.is_empty(), "the folder holds no .json file");
    Ok(files)
}

fn read(path: &Path) -> Result<Dump> {
    let mut text = String::new();
    File::open(path)?.take(LONGEST).read_to_string(&mut text)?;
    Ok(Dump::from_json(&text)?)
}

fn describe(dump: &Dump) -> String {
    let waiting = dump.operations.iter().find(|each| each.state != OperationState::Complete);
    let place = match (waiting, dump.operations.last()) {
        (Some(operation), _) => format!("in {operation}"),
        (None, Some(operation)) => format!("idle after {operation}"),
        (None, None) => "has called nothing".to_owned(),
    };
    // The text is a file's, and must not steer the terminal.
    let printable = |text: &String| text.replace(char::is_control, " ");
    let failure = dump.failure.as_ref().map(|cause| format!("; failed: {}", printable(cause)));
    format!("rank {}: {place}{}", dump.rank, failure.unwrap_or_default())
}
