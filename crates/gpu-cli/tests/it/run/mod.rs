//! `gpurt run`, with programs of our own on a stand-in driver or a GPU.

mod process;
mod scenarios;
mod served;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::Run;

/// A folder with the stand-in driver, the client and the cache.
struct Stage {
    folder: TempDir,
    on_gpu: bool,
}

impl Stage {
    /// It has no client.
    fn bare() -> Self {
        let stage = Self { folder: tempfile::tempdir().unwrap(), on_gpu: false };
        fs::create_dir(stage.path("driver")).unwrap();
        let library = "-shared -fPIC -Wl,-Bsymbolic,-soname,libcuda.so.1 -o driver/libcuda.so.1";
        stage.compile("stand_in.c", include_str!("stand_in.c"), library);
        stage
    }

    /// `client` is linked to the driver, and `loader` is not.
    fn new() -> Self {
        let stage = Self::bare();
        fs::write(stage.path("client.h"), include_str!("client.h")).unwrap();
        fs::write(stage.path("stand_in_only.h"), include_str!("stand_in_only.h")).unwrap();
        stage.compile(
            "client.c",
            include_str!("client.c"),
            "-DLINKED driver/libcuda.so.1 -o client",
        );
        stage.compile("client.c", include_str!("client.c"), "-rdynamic -o loader");
        stage
    }

    fn on_gpu() -> Self {
        Self { on_gpu: true, ..Self::new() }
    }

    fn compile(&self, name: &str, source: &str, flags: &str) {
        fs::write(self.path(name), source).unwrap();
        let mut cc = Command::new("cc");
        cc.current_dir(&self.folder)
            .args(["-Wall", "-Wextra", "-Werror", name])
            .args(flags.split(' '));
        let run = finish(cc.args(["-pthread", "-ldl"]));
        assert_eq!(run.code, Some(0), "{}", run.err);
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn set(&self, mut command: Command) -> Command {
        command.current_dir(&self.folder).env("GPURT_CACHE_DIR", self.path("cache"));
        if !self.on_gpu {
            command.env("LD_LIBRARY_PATH", self.path("driver")).env_remove("GPURT_CUDA_LIBRARY");
        }
        command
    }

    /// `gpurt run` with these words.
    fn command(&self, words: &str) -> Command {
        let mut command = self.set(crate::program());
        command.arg("run").args(words.split_whitespace());
        command
    }

    fn run(&self, words: &str) -> Run {
        succeed(&mut self.command(words))
    }
}

fn finish(command: &mut Command) -> Run {
    let output = command.output().unwrap();
    let [out, err] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Run { code: output.status.code(), out, err }
}

#[track_caller]
fn succeed(command: &mut Command) -> Run {
    let run = finish(command);
    assert_eq!(run.code, Some(0), "{command:?}\n{}{}", run.out, run.err);
    run
}
