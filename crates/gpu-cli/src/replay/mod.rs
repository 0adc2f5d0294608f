//! `gpurt replay`.

mod measure;
mod plot;
mod report;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use gpu_alloc::{Buffered, Direct, DriverPool, Heap, Memory, OnDevice};
use gpu_core::{ByteSize, Device, Error};
use indicatif::{ProgressBar, ProgressStyle};
use measure::Measurement;

use crate::terminal::{printable, tell};
use crate::trace::Trace;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// An RMM log or a PyTorch memory snapshot, gzipped or not
    trace: PathBuf,
    /// The allocators to run [default: all]
    #[arg(long, value_delimiter = ',')]
    allocator: Vec<Allocator>,
    /// Where to run; `auto` takes the GPU if there is one, and else the simulator
    #[arg(long, default_value = "auto")]
    backend: Backend,
    /// The most memory that an allocator may hold, such as 8GiB
    #[arg(long, value_name = "SIZE")]
    limit: Option<ByteSize>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Draw live and held memory over the trace
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Whose history to read from a snapshot [default: the device with the most work]
    #[arg(long, value_name = "N")]
    snapshot_device: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Backend {
    Auto,
    Cuda,
    Sim,
}

#[derive(Clone, Copy, ValueEnum)]
enum Allocator {
    /// The default heap
    Heap,
    /// A cache of whole blocks
    Buffered,
    /// CUDA's stream-ordered pool, keeping its memory
    DriverPool,
    /// cuMemAlloc and cuMemFree
    Direct,
}

impl Allocator {
    fn name(self) -> &'static str {
        match self {
            Self::Heap => "heap",
            Self::Buffered => "buffered",
            Self::DriverPool => "driver-pool",
            Self::Direct => "direct",
        }
    }

    fn open(self, device: &Device, limit: Option<ByteSize>) -> Result<Memory<OnDevice>, Error> {
        let limited = |memory: &Memory<OnDevice>| match limit {
            Some(ByteSize(bytes)) => memory.limit(bytes),
            None => memory.clone(),
        };
        Ok(match self {
            Self::Heap => limited(&*Heap::new(device)?),
            Self::Buffered => limited(&Buffered::new(&*Direct::device(device)?)),
            Self::DriverPool => limited(&*DriverPool::new(device)?),
            Self::Direct => limited(&*Direct::device(device)?),
        })
    }
}

/// How one allocator fared.
struct Row {
    allocator: &'static str,
    outcome: Result<Measurement, Error>,
}

pub(crate) fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    if let Some(plot) = &options.plot {
        // Also keeps a slip of the hand from overwriting a trace.
        let svg = plot.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
        ensure!(
            svg,
            "--plot writes SVG, so {} must end in .svg",
            printable(&plot.to_string_lossy())
        );
    }
    let trace = {
        let _spinner = progress("reading", "{spinner} {prefix}")?;
        Trace::read(&options.trace, options.snapshot_device)?
    };
    for note in &trace.notes {
        tell(&format!("note: {note}"));
    }
    let device = open(options.backend)?;

    let chosen = &options.allocator[..];
    let mut rows = Vec::new();
    for allocator in if chosen.is_empty() { Allocator::value_variants() } else { chosen } {
        let bar = progress(allocator.name(), "{spinner} {prefix:12} {bar:32} {percent:>3}%")?;
        let memory = allocator.open(&device, options.limit);
        let outcome = memory.and_then(|memory| measure::run(&trace, &device, &memory, &bar));
        rows.push(Row { allocator: allocator.name(), outcome });
    }

    let name = printable(&options.trace.file_name().unwrap_or_default().to_string_lossy());
    let report = report::Report { name: &name, trace: &trace, device: &device, rows: &rows };
    // A failure of one output does not cost the others.
    let plotted = options.plot.as_ref().map_or(Ok(()), |path| write_plot(&report, path));
    let printed = if options.json { report.json(out) } else { report.table(out) };
    let mut failed = Vec::new();
    for Row { allocator, outcome } in &rows {
        if let Err(error) = outcome {
            tell(&format!("{allocator}: {}", report::message(error)));
            failed.push(*allocator);
        }
    }
    plotted?;
    printed?;
    ensure!(failed.is_empty(), "the trace did not finish on {}", failed.join(", "));
    Ok(())
}

fn write_plot(report: &report::Report<'_>, path: &Path) -> Result<()> {
    let written = fs::write(path, plot::Plot(report).to_string());
    written.map_err(|error| anyhow!("cannot write {}: {error}", printable(&path.to_string_lossy())))
}

/// A bar that shows only on a terminal, and goes when dropped.
fn progress(name: &'static str, template: &str) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template(template)?;
    let bar = ProgressBar::no_length().with_style(style).with_prefix(name);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(200));
    }
    Ok(bar)
}

fn open(backend: Backend) -> Result<Device> {
    if backend != Backend::Sim {
        match Device::open(0) {
            Err(Error::Load(why)) if backend == Backend::Auto => {
                tell(&format!("note: using the simulator, because {}", why.cause()));
            }
            result => return Ok(result?),
        }
    }
    // Larger than any GPU, so that a job from any GPU fits; `--limit` stands for a smaller one.
    let sim = gpu_sim::Sim::builder().checker(false).memory(1 << 40).build();
    Ok(Device::with_driver(sim, 0)?)
}
