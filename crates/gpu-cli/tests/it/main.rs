//! `gpurt` from end to end. Only the `cuda` test lets it find a driver.

mod diagnose;
#[cfg(target_os = "linux")]
mod hold;
mod outputs;
mod plot;
mod replay;
#[cfg(target_os = "linux")]
mod run;

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

const MIB: u64 = 1 << 20;

/// Peak live is 96 MiB. A cache of whole blocks cannot make the last block from the first two.
const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
1,0,free,0x9000,512,0x0
1,0,allocate,0x1000,33554432,0x0
1,0,allocate,0x2000,33554432,0x0
1,0,free,0x1000,33554432,0x7
1,0,free,0x2000,33554432,0x0
1,0,allocate,0x1000,100663296,0x0
";

/// A folder with `job.csv` in it, to run `gpurt` in.
struct Folder(TempDir);

struct Run {
    code: Option<i32>,
    out: String,
    err: String,
}

/// A bundle has its own copy on the path.
fn program() -> Command {
    let bundled = std::env::var_os("GPURT_BUNDLE").is_some();
    Command::new(if bundled { "gpurt" } else { env!("CARGO_BIN_EXE_gpurt") })
}

fn without_driver() -> Command {
    let mut program = program();
    program.env("GPURT_CUDA_LIBRARY", "/nowhere/absent.so");
    program
}

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap()).with("job.csv", LOG)
    }

    fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    /// Copies one of the workspace's traces in.
    fn with_trace(self, name: &str) -> Self {
        let path = format!("{}/../../benches/traces/{name}", env!("CARGO_MANIFEST_DIR"));
        self.with(name, fs::read(path).unwrap())
    }

    fn gpurt(&self, words: &str) -> Run {
        self.run(&mut without_driver(), words)
    }

    fn run(&self, program: &mut Command, words: &str) -> Run {
        let output = program
            .args(words.split(' '))
            .current_dir(&self.0)
            .env_remove("GPURT_MEMORY_LIMIT")
            .output()
            .unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
        Run { code: output.status.code(), out, err }
    }
}

impl Run {
    #[track_caller]
    fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.out, self.err);
        self
    }

    fn rows(&self) -> Vec<Value> {
        serde_json::from_str(&self.out).unwrap()
    }
}

#[test]
fn info_says_what_is_missing_and_where_it_looked() {
    let out = Folder::new().gpurt("info").exits(0).out;
    for part in ["CUDA driver: unavailable", "absent.so: no such file", "NVTX", "the simulator"] {
        assert!(out.contains(part), "{out}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda() {
    let folder = Folder::new();
    let info = folder.run(&mut program(), "info").exits(0).out;
    assert!(info.contains("compute capability") && info.contains(" free"), "{info}");
    let rows = folder.run(&mut program(), "replay job.csv --json").exits(0).rows();
    assert_eq!(rows.len(), 4);
    for row in &rows {
        assert_eq!(row["backend"], "cuda");
        assert!(row["peak_held_bytes"].as_u64().unwrap() >= 96 * MIB, "{row}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_bandwidth_checks_its_copies() {
    let run = Folder::new().run(&mut program(), "bandwidth --sizes 1,4KiB,9MiB --json").exits(0);
    assert_eq!(run.rows().len(), 15);
}
