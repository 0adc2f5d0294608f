//! `cargo xtask test`: every check that needs no GPU.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::layers;
use crate::process::run;
use crate::workspace::Workspace;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Step {
    Format,
    Layers,
    Clippy,
    Docs,
    Tests,
    Loom,
    Python,
    Pip,
    Bindings,
}

/// Runs `steps`, or all if there are none, and goes on after a failure.
pub(crate) fn run_steps(workspace: &Workspace, steps: &[Step]) -> Result<()> {
    let mut failed = Vec::new();
    for &step in if steps.is_empty() { Step::value_variants() } else { steps } {
        let name = format!("{step:?}").to_lowercase();
        eprintln!("== {name}");
        if let Err(error) = run_step(workspace, step) {
            eprintln!("{error:#}");
            failed.push(name);
        }
    }
    ensure!(failed.is_empty(), "these steps failed: {}", failed.join(" "));
    Ok(())
}

fn run_step(workspace: &Workspace, step: Step) -> Result<()> {
    let on_all = |verb| workspace.cargo(&format!("{verb} --workspace --all-features"));
    match step {
        Step::Format => run(&mut workspace.cargo("fmt --all --check")),
        Step::Layers => layers::check(&workspace.packages),
        Step::Clippy => run(on_all("clippy").args(["--all-targets", "--", "-D", "warnings"])),
        Step::Docs => run(on_all("doc").arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings")),
        Step::Tests => run(on_all("test").arg("--no-fail-fast")),
        Step::Loom => loom(workspace),
        Step::Python => python(workspace),
        Step::Pip => python_packages(workspace),
        Step::Bindings => crate::bindgen::step(workspace),
    }
}

fn loom(workspace: &Workspace) -> Result<()> {
    for package in &workspace.packages {
        if package.folder.join("tests/loom.rs").exists() {
            // Other flags would make the ordinary build start again.
            run(workspace
                .cargo(&format!("test --package {} --test loom", package.name))
                .env("RUSTFLAGS", "--cfg loom")
                .env("CARGO_TARGET_DIR", workspace.target.join("loom")))?;
        }
    }
    Ok(())
}

fn python(workspace: &Workspace) -> Result<()> {
    let mut files = Vec::new();
    for folder in ["crates", "benches", "xtask", "docs", "python"] {
        find_python(&workspace.root.join(folder), &mut files);
    }
    if files.is_empty() {
        return Ok(());
    }
    let linters = [
        ("ruff", "check --no-cache"),
        ("mypy", "--ignore-missing-imports --disallow-untyped-defs --cache-dir=target/mypy"),
    ];
    for (linter, words) in linters {
        if may_skip(linter) {
            eprintln!("skipped {linter}: it is not installed (.ci/run installs it)");
            continue;
        }
        run(Command::new(linter).current_dir(&workspace.root).args(words.split(' ')).args(&files))?;
    }
    Ok(())
}

/// Installs each Python package with pip, and runs its tests on the simulator.
fn python_packages(workspace: &Workspace) -> Result<()> {
    let scripts = workspace.packages.iter().map(|package| package.folder.join("tests/python.sh"));
    for script in scripts.filter(|script| script.exists()) {
        match ["python3", "c++"].into_iter().find(|tool| may_skip(tool)) {
            Some(tool) => eprintln!("skipped {}: {tool} is not installed", script.display()),
            None => run(Command::new(script).env("CARGO_TARGET_DIR", &workspace.target))?,
        }
    }
    Ok(())
}

/// A machine with only Rust can still run the other checks; CI may not skip anything.
fn may_skip(tool: &str) -> bool {
    env::var_os("CI").is_none() && Command::new(tool).arg("--version").output().is_err()
}

fn find_python(folder: &Path, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (path, name) = (entry.path(), entry.file_name());
        let name = name.to_string_lossy();
        if name.ends_with(".py") {
            found.push(path);
        } else if !name.starts_with('.') && !["build", "target", "venv"].contains(&&*name) {
            find_python(&path, found);
        }
    }
}
