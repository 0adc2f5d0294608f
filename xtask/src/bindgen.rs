//! `cargo xtask bindgen`: NCCL's bindings, and the check that the committed ones are current.
//!
//! The generator is a package apart, so that no other build needs bindgen or libclang.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::process;
use crate::workspace::Workspace;

const OUTPUT: &str = "crates/gpu-sys/src/nccl/bindings.rs";
const INSTALL: &str = "python3 -m pip install --no-deps --upgrade \
    --target target/bindgen-tools -r xtask/bindgen/requirements.txt";

fn tools(workspace: &Workspace) -> PathBuf {
    workspace.root.join("target/bindgen-tools")
}

fn header(workspace: &Workspace) -> PathBuf {
    tools(workspace).join("nvidia/nccl/include/nccl.h")
}

/// Writes the bindings, or with `check` fails if that would change them.
pub(crate) fn run(workspace: &Workspace, check: bool) -> Result<()> {
    let (fresh, path) = (generate(workspace)?, workspace.root.join(OUTPUT));
    if !check {
        return fs::write(&path, fresh).with_context(|| format!("cannot write {OUTPUT}"));
    }
    let committed = fs::read_to_string(&path).with_context(|| format!("cannot read {OUTPUT}"))?;
    compare(&committed, &fresh)
}

/// The drift check as a step of `cargo xtask test`.
pub(crate) fn step(workspace: &Workspace) -> Result<()> {
    // A machine with only Rust can still run the rest; CI may not skip anything.
    if env::var_os("CI").is_none() && !header(workspace).exists() {
        eprintln!("skipped: NCCL's header is not installed (.ci/run installs it)");
        return Ok(());
    }
    run(workspace, true)
}

fn generate(workspace: &Workspace) -> Result<String> {
    ensure!(header(workspace).exists(), "NCCL's header is not installed; run:\n  {INSTALL}");
    let folder = workspace.target.join("bindgen");
    let code = process::output(
        workspace
            .cargo("run --quiet --manifest-path xtask/bindgen/Cargo.toml --")
            .arg(header(workspace))
            .env("CARGO_TARGET_DIR", &folder)
            .env("LIBCLANG_PATH", tools(workspace).join("clang/native")),
    )?;
    let file = folder.join("bindings.rs");
    fs::write(&file, format!("// Written by `cargo xtask bindgen`. Do not edit.\n\n{code}"))?;
    let mut rustfmt = Command::new("rustfmt");
    process::run(rustfmt.args(["--edition=2024", "--config-path"]).args([&workspace.root, &file]))?;
    Ok(fs::read_to_string(file)?)
}

fn compare(committed: &str, fresh: &str) -> Result<()> {
    let same = committed.lines().zip(fresh.lines()).take_while(|(old, new)| old == new).count();
    ensure!(
        committed == fresh,
        "{OUTPUT} differs from the generator's output at line {}: run `cargo xtask bindgen`",
        same + 1
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drift_is_reported_with_its_line() {
        assert!(compare("a\nb\n", "a\nb\n").is_ok());
        for changed in ["a\nc\n", "a\n"] {
            assert!(compare("a\nb\n", changed).unwrap_err().to_string().contains("at line 2"));
        }
    }
}
