//! The loader and the CUDA adapter, against fake driver libraries that `cc` builds.
#![cfg(target_os = "linux")]

mod calls;
mod loading;
#[cfg(feature = "nccl")]
mod nccl;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

/// A fake driver on disk.
struct Fake {
    path: PathBuf,
    _folder: TempDir,
}

impl Fake {
    /// Builds `fake_cuda.c` with these `NAME=VALUE` macros.
    fn new(macros: &[&str]) -> Self {
        Self::of(include_str!("fake_cuda.c"), macros)
    }

    fn of(code: &str, macros: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (source, path) = (folder.path().join("fake.c"), folder.path().join("libcuda.so.1"));
        fs::write(&source, code).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-o"]).args([&path, &source]);
        cc.args(macros.iter().map(|definition| format!("-D{definition}")));
        assert!(cc.status().expect("these tests need a C compiler").success());
        Self { path, _folder: folder }
    }
}

impl AsRef<Path> for Fake {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

fn load(
    files: &[impl AsRef<std::path::Path>],
) -> Result<std::sync::Arc<gpu_sys::Cuda>, gpu_sys::LoadError> {
    // SAFETY: the files are the tests' own fakes.
    unsafe { gpu_sys::Cuda::load_from(files) }
}
