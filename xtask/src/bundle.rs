//! Folders that run the GPU tests or the benchmarks on a machine without Rust.
//!
//! The test bundle takes each integration test program that has GPU tests, compressed. A package adds more to
//! either bundle in its manifest:
//!
//! ```toml
//! [package.metadata.bundle.test]   # or .bench
//! bins = ["gpurt"]                 # to bin/
//! examples = ["all_reduce"]        # to bin/
//! cdylibs = ["gpu_capi"]           # to lib/
//! files = ["python"]               # files or folders of the package, to share/
//! scripts = ["tests/torch.sh"]     # to scripts/; each is one test, and exit code 77 skips it
//! ```
//!
//! Tests and scripts find the folder in `GPURT_BUNDLE`, its `bin/` on the path, and the unpacked test programs
//! in `GPURT_TEST_PROGRAMS`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::process;
use crate::workspace::{Artifact, Package, Workspace};

/// Marks a folder as ours to replace.
const MARKER: &str = ".gpurt-bundle";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Test,
    Bench,
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Test => "test",
            Self::Bench => "bench",
        }
    }

    /// Its share of the 60 MiB that the two may take together.
    fn most_mib(self) -> f64 {
        match self {
            Self::Test => 40.0,
            Self::Bench => 20.0,
        }
    }
}

/// One name in a package's bundle table.
struct Extra<'a> {
    package: &'a Package,
    key: &'a str,
    name: &'a str,
}

fn extras(workspace: &Workspace, kind: Kind) -> Result<Vec<Extra<'_>>> {
    let mut extras = Vec::new();
    for package in &workspace.packages {
        let table = package.json["metadata"]["bundle"][kind.name()].as_object();
        for (key, names) in table.into_iter().flatten() {
            let wrong = || format!("{}: bundle key `{key}` must be a list of names", package.name);
            for name in names.as_array().with_context(wrong)? {
                extras.push(Extra { package, key, name: name.as_str().with_context(wrong)? });
            }
        }
    }
    Ok(extras)
}

/// One Cargo run for the whole bundle, so that shared dependencies are built once.
fn compile(workspace: &Workspace, kind: Kind, extras: &[Extra]) -> Result<Vec<Artifact>> {
    let mut words = String::from(match kind {
        Kind::Test => "--profile checked --all-features --test *",
        Kind::Bench => "--release",
    });
    for package in &workspace.packages {
        let tested = kind == Kind::Test && package.folder.join("tests").is_dir();
        let adds = extras.iter().any(|extra| extra.package.name == package.name);
        if adds || tested && package.name != "xtask" {
            words += &format!(" --package {}", package.name);
        }
    }
    for Extra { key, name, .. } in extras {
        match *key {
            "bins" => words += &format!(" --bin {name}"),
            "examples" => words += &format!(" --example {name}"),
            "cdylibs" if !words.contains(" --lib") => words += " --lib",
            _ => {}
        }
    }
    workspace.build(&words)
}

/// Builds a bundle in `folder`, in place of an earlier one.
pub(crate) fn build(workspace: &Workspace, kind: Kind, folder: &Path) -> Result<()> {
    let extras = extras(workspace, kind)?;
    clear(folder)?;
    let artifacts = compile(workspace, kind, &extras)?;

    for Extra { package, key, name } in extras {
        let built = |kind: &str| {
            let wanted = |a: &&Artifact| a.package == package.name && a.kind == kind;
            let found = artifacts.iter().filter(wanted).find(|artifact| artifact.target == name);
            let found = found.with_context(|| format!("{} has no {kind} {name}", package.name));
            found.map(|artifact| &artifact.path)
        };
        match key {
            "bins" => strip(&copy_into(built("bin")?, &folder.join("bin"))?)?,
            "examples" => strip(&copy_into(built("example")?, &folder.join("bin"))?)?,
            "cdylibs" => strip(&copy_into(built("cdylib")?, &folder.join("lib"))?)?,
            "files" => drop(copy_into(&package.folder.join(name), &folder.join("share"))?),
            "scripts" => drop(copy_into(&package.folder.join(name), &folder.join("scripts"))?),
            _ => bail!("{}: there is no bundle key `{key}`", package.name),
        }
    }
    for program in artifacts.iter().filter(|artifact| artifact.kind == "test") {
        if program.ignored_tests()?.iter().any(|name| needs_gpu(name)) {
            let to = folder.join(format!("tests/{}.{}", program.package, program.target));
            copy(&program.path, &to)?;
            strip(&to)?;
            process::run(Command::new("gzip").arg(&to))?;
        }
    }
    copy(&workspace.root.join(format!("xtask/scripts/{}-gpu", kind.name())), &folder.join("run"))?;

    let (mib, most) = (size(folder)? as f64 / f64::from(1 << 20), kind.most_mib());
    ensure!(mib < most, "{} takes {mib:.1} MiB, and may take {most} MiB", folder.display());
    eprintln!("built {} ({mib:.1} MiB)", folder.join("run").display());
    Ok(())
}

fn needs_gpu(test: &str) -> bool {
    test == "soak::gpu" || test.rsplit("::").next().is_some_and(|last| last.starts_with("cuda"))
}

fn clear(folder: &Path) -> Result<()> {
    if folder.join(MARKER).exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let empty = fs::read_dir(folder)?.next().is_none();
    ensure!(empty, "{} holds files that are no bundle: name a new folder", folder.display());
    Ok(fs::write(folder.join(MARKER), "")?)
}

fn copy_into(from: &Path, folder: &Path) -> Result<PathBuf> {
    let to = folder.join(from.file_name().context("a bundled path must end in a name")?);
    copy(from, &to)?;
    Ok(to)
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    if from.is_dir() {
        return fs::read_dir(from)?.try_for_each(|entry| copy_into(&entry?.path(), to).map(drop));
    }
    ensure!(!to.exists(), "two files would be bundled as {}", to.display());
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
}

fn strip(file: &Path) -> Result<()> {
    process::run(Command::new("strip").arg(file))
}

fn size(path: &Path) -> Result<u64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum()
    } else {
        Ok(path.metadata()?.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_earlier_bundle_is_replaced() {
        let root = tempfile::tempdir().unwrap();
        let (bundle, file) = (root.path().join("bundle"), root.path().join("bundle/old"));
        clear(&bundle).unwrap();
        fs::write(&file, "old").unwrap();
        assert!(clear(root.path()).unwrap_err().to_string().contains("no bundle"));
        assert_eq!(size(root.path()).unwrap(), 3);
        clear(&bundle).unwrap();
        assert!(!file.exists());
    }
}
