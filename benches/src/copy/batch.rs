//! 4096 scattered copies of 4 KiB to the device, against `cuMemcpyBatchAsync`.

use anyhow::{Result, ensure};
use gpu_copy::{Part, Source};
use gpu_core::sys::Address;

use super::{Bench, duel, noise};
use crate::harness::Rows;

const COUNT: usize = 4096;
const BLOCK: usize = 4096;
/// Only every other block is used, so that no two parts can be merged.
const BYTES: usize = 2 * COUNT * BLOCK;

pub(super) fn run(bench: &Bench, rows: &mut Rows) -> Result<()> {
    let (stream, device, pageable) = (&bench.stream, bench.stream.device(), noise(BYTES));
    let pinned = gpu_copy::upload(&bench.pinned, &pageable, stream)?;
    let on_device = gpu_copy::upload(&bench.memory, &pageable, stream)?;
    let sources: [(&str, &dyn Source<u8>, Address); 3] = [
        ("copy/batch-pageable", &pageable, pageable.as_ptr() as Address),
        ("copy/batch-pinned", &pinned, pinned.address()),
        ("copy/batch-device", &on_device, on_device.address()),
    ];
    let [from, to] = [1, 2].map(|seed| {
        let mut starts = Vec::from_iter((0..BYTES).step_by(2 * BLOCK));
        fastrand::Rng::with_seed(seed).shuffle(&mut starts);
        starts
    });
    let parts =
        Vec::from_iter((0..COUNT).map(|at| Part { from: from[at], to: to[at], len: BLOCK }));
    let addresses =
        |base, starts: &[usize]| Vec::from_iter(starts.iter().map(|&at| base + at as Address));

    for (name, source, base) in sources {
        if !rows.wants(name) {
            continue;
        }
        let mut mine = bench.memory.zeroed::<u8>(BYTES, stream)?;
        let mut theirs = bench.memory.zeroed::<u8>(BYTES, stream)?;
        let to = addresses(theirs.write_on(stream)?.address(), &to);
        let (from, bytes) = (addresses(base, &from), vec![BLOCK; COUNT]);
        let [ours, driver] = duel(15, |ours| {
            if ours {
                return Ok(gpu_copy::copy_batch(source, &mut mine, &parts, stream)?.synchronize()?);
            }
            // SAFETY: every range is live, and left alone until the synchronize.
            unsafe {
                device.driver()?.copy_batch(device.ordinal(), &to, &from, &bytes, stream.raw())
            }?;
            Ok(stream.synchronize()?)
        })?;
        ensure!(
            gpu_copy::to_vec(&mine, stream)? == gpu_copy::to_vec(&theirs, stream)?,
            "{name}: the bytes differ"
        );
        rows.add(name, ours * 1e3, driver * 1e3, "ms");
    }
    Ok(())
}
