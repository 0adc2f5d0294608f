//! gpu-copy against the driver's own calls. Each side is timed until its bytes have arrived.

mod batch;
mod file;
mod sizes;

use std::time::Instant;

use anyhow::{Result, ensure};
use gpu_copy::{Copier, Device, Heap, Pinned, Stream};

use crate::harness::{Group, Rows};
use crate::raw::in_context;

pub(crate) const GROUP: Group = Group { prefixes: &["copy/"], run };

/// The most staging memory that the rows may be won with.
const STAGING: usize = 128 << 20;

struct Bench {
    stream: Stream,
    memory: Heap,
    pinned: Heap<Pinned>,
}

fn run(rows: &mut Rows) -> Result<()> {
    let device = Device::open(0)?;
    let bench = Bench {
        stream: device.stream()?,
        memory: Heap::new(&device)?,
        pinned: Heap::pinned(&device)?,
    };
    in_context(&device, || sizes::run(&bench, rows).and_then(|()| batch::run(&bench, rows)))?;
    file::run(&bench, rows)?;
    let staging = Copier::new().staging_bytes(&device)?;
    ensure!(staging <= STAGING, "the copies were staged through {staging} bytes");
    Ok(())
}

/// The median seconds of `side(true)`, ours, and `side(false)`. They take turns, after a round that
/// is not counted.
fn duel(rounds: usize, mut side: impl FnMut(bool) -> Result<()>) -> Result<[f64; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..=rounds {
        for index in [round % 2, 1 - round % 2] {
            let start = Instant::now();
            side(index == 0)?;
            times[index].extend((round > 0).then(|| start.elapsed().as_secs_f64()));
        }
    }
    Ok(times.map(median))
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// Bytes that no layer can compress or share.
fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(bytes as u64).fill(&mut noise);
    noise
}
