//! One contiguous copy, at every size from 4 B to 1 GiB.

use anyhow::{Result, ensure};
use gpu_copy::copy;
use gpu_core::sys::{Address, RawStream, Status};

use super::{Bench, duel, noise};
use crate::harness::Rows;
use crate::raw::function;

const GIB: usize = 1 << 30;
/// Many small uploads and one synchronize, where a call that waited for the device would lose.
const BURST: &str = "copy/small-uploads";
const KINDS: [&str; 4] = ["pageable-up", "pageable-down", "pinned-up", "pinned-down"];

/// Closer together where the ways of copying change, and off the powers of two, which are the limits.
fn sizes() -> Vec<usize> {
    let coarse = (2..=30).step_by(2).map(|power| 1 << power);
    let fine = (13..22).flat_map(|power| [1 << power, (1 << power) + 4, 3 << (power - 1)]);
    Vec::from_iter(std::collections::BTreeSet::from_iter(coarse.chain(fine)))
}

pub(super) fn run(bench: &Bench, rows: &mut Rows) -> Result<()> {
    let sweep = rows.wants("copy/worst-size");
    let names = |kind| [format!("copy/{kind}-1GiB"), format!("copy/{kind}-against-pinned")];
    if !sweep
        && !rows.wants(BURST)
        && !KINDS[..2].iter().flat_map(names).any(|name| rows.wants(&name))
    {
        return Ok(());
    }
    type Copy = unsafe extern "C" fn(Address, Address, usize, RawStream) -> Status;
    type Synchronize = unsafe extern "C" fn(RawStream) -> Status;
    // SAFETY: the types are those of cuda.h.
    let (raw_copy, raw_synchronize): (Copy, Synchronize) =
        unsafe { (function("cuMemcpyAsync")?, function("cuStreamSynchronize")?) };

    let (stream, original) = (&bench.stream, noise(GIB));
    let mut pageable = original.clone();
    let mut pinned = gpu_copy::upload(&bench.pinned, &original, stream)?;
    let mut device = gpu_copy::upload(&bench.memory, &original, stream)?;
    let addresses = [pageable.as_mut_ptr() as Address, pinned.address(), device.address()];
    stream.synchronize()?;

    let (mut worst, mut largest) = ([0.0, f64::INFINITY], Vec::new());
    println!(
        "\nthe driver's time over ours\n{:>10} {}",
        "bytes",
        KINDS.map(|kind| format!("{kind:>14}")).concat()
    );
    for bytes in sizes().into_iter().filter(|&bytes| sweep || bytes == GIB) {
        largest.clear();
        print!("{:>10} ", bytes);
        for kind in 0..KINDS.len() {
            let [ours, driver] = duel((GIB / 4 / bytes).clamp(3, 301), |ours| {
                if !ours {
                    let (host, device) = (addresses[kind / 2], addresses[2]);
                    let (to, from) = if kind % 2 == 0 { (device, host) } else { (host, device) };
                    // SAFETY: both ranges are live, and nothing else uses them until the synchronize.
                    unsafe {
                        raw_copy(to, from, bytes, stream.raw()).check("cuMemcpyAsync")?;
                        return Ok(raw_synchronize(stream.raw()).check("cuStreamSynchronize")?);
                    }
                }
                let mut device = device.view_mut(..bytes)?;
                let transfer = match kind {
                    0 => copy(&pageable[..bytes], &mut device, stream),
                    1 => copy(&device, &mut pageable[..bytes], stream),
                    2 => copy(&pinned.view(..bytes)?, &mut device, stream),
                    _ => copy(&device, &mut pinned.view_mut(..bytes)?, stream),
                };
                Ok(transfer?.synchronize()?)
            })?;
            print!("{:14.2}", driver / ours);
            if driver / ours < worst[1] / worst[0] {
                worst = [ours, driver];
            }
            largest.push([ours, driver].map(|time| bytes as f64 / time / 1e9));
        }
        println!();
    }
    let [ours, driver] = duel(51, |ours| {
        for at in (0..100).map(|index| 256 * index) {
            if ours {
                copy(&pageable[at..at + 256], &mut device.view_mut(at..at + 256)?, stream)?;
            } else {
                let [from, _, to] = addresses.map(|address| address + at as Address);
                // SAFETY: both ranges are live, and nothing else uses them until the synchronize.
                unsafe { raw_copy(to, from, 256, stream.raw()) }.check("cuMemcpyAsync")?;
            }
        }
        Ok(stream.synchronize()?)
    })?;
    rows.add(BURST, ours * 1e6, driver * 1e6, "us");
    ensure!(pageable == original && pinned.as_slice()? == original, "the bytes have changed");

    for (kind, [name, against_pinned]) in KINDS[..2].iter().map(names).enumerate() {
        rows.add(&name, largest[kind][0], largest[kind][1], "GB/s");
        rows.add(&against_pinned, largest[kind][0], largest[kind + 2][1], "GB/s");
    }
    rows.add("copy/worst-size", worst[0] * 1e6, worst[1] * 1e6, "us");
    Ok(())
}
