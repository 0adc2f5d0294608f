//! The heap against the driver's pool on each trace, as `gpurt replay` measures them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::harness::{Group, Rows};

pub(crate) const GROUP: Group = Group { prefixes: &["alloc/time/", "alloc/held/"], run };

fn run(rows: &mut Rows) -> Result<()> {
    let bundle = env::var_os("GPURT_BUNDLE").map(PathBuf::from);
    let bundle = bundle.context("GPURT_BUNDLE is not set: use `cargo xtask bench-gpu`")?;
    let entries = fs::read_dir(bundle.join("share/traces"))?;
    let mut traces = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    traces.sort();

    let mut failures = Vec::new();
    for trace in traces {
        let file = trace.file_name().unwrap_or_default().to_string_lossy();
        let Some(name) = file.strip_suffix(".csv.gz") else { continue };
        if let Err(error) = replay(rows, &bundle.join("bin/gpurt"), &trace, name) {
            failures.push(format!("{name}: {error:#}"));
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn replay(rows: &mut Rows, gpurt: &Path, trace: &Path, name: &str) -> Result<()> {
    let (time, held) = (format!("alloc/time/{name}"), format!("alloc/held/{name}"));
    if !rows.wants(&time) && !rows.wants(&held) {
        return Ok(());
    }
    let options = ["--json", "--backend=cuda", "--allocator=heap,driver-pool"];
    let output = Command::new(gpurt).arg("replay").arg(trace).args(options).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "gpurt failed ({}): {}", output.status, errors.trim());

    let results: Value = serde_json::from_slice(&output.stdout)?;
    let number = |index: usize, key| {
        results[index][key].as_f64().with_context(|| format!("gpurt gave no {key}"))
    };
    let ratio = |index| -> Result<f64> {
        Ok(number(index, "peak_held_bytes")? / number(index, "peak_live_bytes")?)
    };
    rows.add(&time, number(0, "warm_ns_per_op")?, number(1, "warm_ns_per_op")?, "ns/op");
    rows.add(&held, ratio(0)?, ratio(1)?, "held/live");
    Ok(())
}
