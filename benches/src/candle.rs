//! An unmodified candle, run plainly and under `gpurt run`. The program is `benches/candle`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use gpu_core::Device;

use crate::harness::{Group, Rows};

pub(crate) const GROUPS: &[Group] = &[Group { prefixes: &["run/candle-"], run }];

const VARIABLE: &str = "GPURT_BENCH_CANDLE";
const ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug)]
enum Way {
    Ours,
    Plain,
    /// Plain, with a driver pool that keeps its memory.
    KeptPool,
}

struct Figures {
    load_seconds: f64,
    token_ms: f64,
    mib: f64,
    tokens: String,
}

fn run(rows: &mut Rows) -> Result<()> {
    let Some(program) = env::var_os(VARIABLE) else {
        println!(
            "skipped run/candle-*: build benches/candle, which needs nvcc, and name it in {VARIABLE}"
        );
        return Ok(());
    };
    let (device, folder) = (Device::open(0)?, tempfile::tempdir()?);
    let weights = folder.path().join("llama.safetensors");
    let made = Command::new(&program).arg("make").arg(&weights).status();
    ensure!(
        made.with_context(|| format!("cannot start {}", program.display()))?.success(),
        "no weights were made"
    );
    // The driver compiles candle's kernels in the first run, and keeps them.
    let tokens = measure(&device, &program, &weights, Way::Plain)?.tokens;

    let mut all = [Way::Ours, Way::Plain, Way::KeptPool].map(|way| (way, Vec::new()));
    for _ in 0..ROUNDS {
        for (way, runs) in &mut all {
            let figures = measure(&device, &program, &weights, *way)?;
            ensure!(figures.tokens == tokens, "{way:?} gave {}, and not {tokens}", figures.tokens);
            runs.push(figures);
        }
    }
    let medians = |figure: fn(&Figures) -> f64| {
        all.each_ref().map(|(_, runs)| crate::micro::median(runs.iter().map(figure).collect()))
    };
    let [ours, plain, _] = medians(|figures| figures.load_seconds);
    rows.add("run/candle-load", ours, plain, "s");
    let [ours, plain, kept] = medians(|figures| figures.token_ms);
    rows.add("run/candle-decode", ours, plain, "ms");
    rows.add("run/candle-decode-kept-pool", ours, kept, "ms");
    let [ours, _, kept] = medians(|figures| figures.mib);
    rows.add("run/candle-memory", ours, kept, "MiB");
    Ok(())
}

/// Runs the program once. Its memory is the most by which the device's free bytes fall meanwhile.
fn measure(device: &Device, program: &OsStr, weights: &Path, way: Way) -> Result<Figures> {
    let mut command =
        Command::new(if matches!(way, Way::Ours) { "gpurt".as_ref() } else { program });
    if matches!(way, Way::Ours) {
        command.args(["run", "--"]).arg(program);
    }
    command.arg("run").arg(weights).args(matches!(way, Way::KeptPool).then_some("keep-pool"));

    let before = device.memory_info()?.free;
    let (mut child, mut least) = (command.stdout(Stdio::piped()).spawn()?, before);
    while child.try_wait()?.is_none() {
        least = least.min(device.memory_info()?.free);
        thread::sleep(Duration::from_millis(20));
    }
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{way:?} failed ({})", output.status);
    let text = String::from_utf8(output.stdout)?;
    let lines = HashMap::<_, _>::from_iter(text.lines().filter_map(|line| line.split_once(' ')));
    let line = |name| lines.get(name).with_context(|| format!("the program printed no {name}"));
    Ok(Figures {
        load_seconds: line("load_seconds")?.parse()?,
        token_ms: line("token_seconds")?.parse::<f64>()? * 1e3,
        mib: (before - least) as f64 / f64::from(1 << 20),
        tokens: line("tokens")?.to_string(),
    })
}
