//! `cargo xtask check-consumers`: each crate as a stranger would get it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::{output, run};
use crate::workspace::{Package, Workspace};

/// Each library with its example that needs only it, and the simulator where there is no GPU.
const EXAMPLES: &[(&str, &str)] = &[
    ("gpu-sys", "probe"),
    ("gpu-core", "devices"),
    ("gpu-event", "timing"),
    ("gpu-alloc-chain", "chain"),
    ("gpu-copy", "round_trip"),
    ("gpu-safetensors", "load"),
    ("gpu-share", "publish"),
    ("gpu-blocks", "grow"),
    ("gpu-nccl", "all_reduce"),
    ("gpu-context", "operator"),
];

/// Where a project gets the crates from.
enum Origin {
    /// Unpacked `.crate` files, which stand in for the registry.
    Packages,
    /// The checkout's last commit.
    Git(String),
}

struct Check<'a> {
    workspace: &'a Workspace,
    published: Vec<&'a Package>,
    /// Outside the checkout, so that none of its settings apply. Only `CUDARC_CUDA_VERSION` is
    /// inherited, as from a dependent that follows `docs/environment.md`.
    scratch: &'a Path,
}

pub(crate) fn check(workspace: &Workspace) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let check =
        Check { workspace, published: workspace.published().collect(), scratch: scratch.path() };
    check.package()?;
    for origin in [Origin::Packages, Origin::Git(format!("file://{}", workspace.root.display()))] {
        EXAMPLES.iter().try_for_each(|(name, example)| check.consume(&origin, name, example))?;
        check.install(&origin)?;
    }
    check.features()
}

/// A TOML string, whose escapes are JSON's.
fn quoted(text: impl AsRef<Path>) -> Value {
    text.as_ref().to_string_lossy().into()
}

impl Check<'_> {
    fn cargo(&self, words: &str) -> Command {
        let mut command = self.workspace.cargo(words);
        command
            .current_dir(self.scratch)
            .env("CARGO_TARGET_DIR", self.workspace.target.join("consumers"));
        command.env("CARGO_PROFILE_DEV_DEBUG", "false");
        command
    }

    fn unpacked(&self, name: &str) -> PathBuf {
        self.scratch.join(format!("{name}-{}", env!("CARGO_PKG_VERSION")))
    }

    fn package(&self) -> Result<()> {
        let names = self.published.iter().flat_map(|package| ["--package", &package.name]);
        run(self.workspace.cargo("package --quiet --no-verify --allow-dirty").args(names))?;
        for Package { name, json, .. } in &self.published {
            let file = format!("package/{name}-{}.crate", env!("CARGO_PKG_VERSION"));
            run(Command::new("tar")
                .current_dir(self.scratch)
                .arg("-xzf")
                .arg(self.workspace.target.join(file)))?;
            for needed in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
                ensure!(
                    self.unpacked(name).join(needed).exists(),
                    "the package {name} lacks {needed}"
                );
            }
            for key in ["description", "license", "rust_version"] {
                ensure!(json[key].is_string(), "the manifest of {name} lacks {key}");
            }
        }
        Ok(())
    }

    /// Arguments that make the registry's names mean the unpacked packages.
    fn patches(&self, origin: &Origin) -> Vec<String> {
        let patch = |name: &str| {
            format!("--config=patch.crates-io.{name}.path={}", quoted(self.unpacked(name)))
        };
        let patched = self.published.iter().filter(|_| matches!(origin, Origin::Packages));
        patched.map(|package| patch(&package.name)).collect()
    }

    /// Builds and runs a new project that depends on one crate.
    fn consume(&self, origin: &Origin, name: &str, example: &str) -> Result<()> {
        let (from, source) = match origin {
            Origin::Packages => ("packages", quoted(env!("CARGO_PKG_VERSION")).to_string()),
            Origin::Git(url) => ("git", format!("{{ git = {} }}", quoted(url))),
        };
        eprintln!("== {name} from {from}");
        let main = quoted(self.unpacked(name).join(format!("examples/{example}.rs")));
        let manifest = format!(
            "[package]\nname = \"consumer\"\nedition = \"2024\"\n[[bin]]\nname = \"consumer\"\npath = {main}\n\
             [dependencies]\n{name} = {source}\ngpu-sim = {source}\n[workspace]\n"
        );
        let folder = self.scratch.join(format!("{from}-{name}"));
        fs::create_dir(&folder)?;
        fs::write(folder.join("Cargo.toml"), manifest)?;
        let printed =
            output(self.cargo("run --quiet").current_dir(folder).args(self.patches(origin)))?;
        ensure!(!printed.is_empty(), "the example of {name} printed nothing");
        Ok(())
    }

    /// Installs `gpurt`, replays a trace with it, and runs a program under it.
    fn install(&self, origin: &Origin) -> Result<()> {
        eprintln!("== gpurt");
        let mut install = self.cargo("install --quiet --debug --force --root installed");
        match origin {
            Origin::Packages => install.arg("--path").arg(self.unpacked("gpu-cli")),
            Origin::Git(url) => install.args(["--git", url, "gpu-cli"]),
        };
        run(install.args(self.patches(origin)))?;
        let mut replay = Command::new(self.scratch.join("installed/bin/gpurt"));
        replay
            .args(["replay", "--json", "--allocator=heap"])
            .arg(self.workspace.root.join("benches/traces/resnet50-train.csv.gz"));
        let rows: Value = serde_json::from_str(&output(&mut replay)?)?;
        let [live, held] = ["peak_live_bytes", "peak_held_bytes"].map(|key| rows[0][key].as_u64());
        ensure!(live.is_some() && held >= live, "the replay gave {rows}");
        self.carries_its_library()
    }

    /// `gpurt run` names a folder to its program only if it had a library to write there.
    fn carries_its_library(&self) -> Result<()> {
        fs::write(self.scratch.join("driver.c"), "void cuDriverGetVersion(void) {}")?;
        run(Command::new("cc").current_dir(self.scratch).args([
            "-shared",
            "driver.c",
            "-odriver.so",
        ]))?;
        let mut under = Command::new(self.scratch.join("installed/bin/gpurt"));
        under.args(["run", "printenv", "GPURT_RUN_FOLDER"]).env("GPURT_CACHE_DIR", self.scratch);
        let folder = output(under.env("GPURT_CUDA_LIBRARY", self.scratch.join("driver.so")))?;
        ensure!(
            Path::new(folder.trim_end()).join("libgpu_preload.so").exists(),
            "{folder} has no library"
        );
        Ok(())
    }

    /// Checks each crate with no feature, and with each alone. `cargo xtask test` has all at once.
    fn features(&self) -> Result<()> {
        for Package { name, json, .. } in &self.published {
            let features = json["features"].as_object().context("Cargo's JSON lacks `features`")?;
            // A leading underscore marks a feature that only the others turn on.
            let public = features.keys().filter(|feature| !feature.starts_with('_'));
            for feature in public.map(String::as_str).chain([""]) {
                eprintln!("== {name} with [{feature}]");
                run(&mut self.workspace.cargo(&format!(
                    "check --quiet --package {name} --no-default-features --features={feature}"
                )))?;
            }
        }
        Ok(())
    }
}
