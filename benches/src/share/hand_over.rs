//! A buffer's round trip through a second process, beside `pytorch/hand_over.py`.
//!
//! This process fills the first half and sends the buffer. The other copies that half to the second and
//! sends it back. The time ends when this one's stream has passed the receive, and the bytes are then checked.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpu_share::{Device, Endpoint, Error, Layout, Listener};

use super::{Running, part};
use crate::check::{expect, read};
use crate::harness::Rows;
use crate::micro::median;
use crate::torch::run_script;

const HALF: usize = 1 << 20;
const WARM_UP: usize = 20;
const ROUNDS: usize = 300;
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) fn run(rows: &mut Rows) -> Result<()> {
    let (folder, device) = (tempfile::tempdir()?, Device::open(0)?);
    let mut listener = Endpoint::new(folder.path().join("name"))?.listen()?;
    let other = Running(part("echo", folder.path())?.spawn()?);
    let ours = round_trip(&mut listener, &device)?;
    drop(other);
    // With one context, the GPU need not switch.
    let one_process = thread::scope(|scope| {
        let other = scope.spawn(|| echo(folder.path()));
        let time = round_trip(&mut listener, &device);
        other.join().ok().context("a thread panicked")?.and(time)
    })?;
    rows.add("share/hand-over-one-process", one_process, ours, "us");

    let sizes = [HALF, WARM_UP, ROUNDS].map(|number| number.to_string());
    let sizes = sizes.each_ref().map(String::as_str);
    let Some(times) = run_script("hand_over.py", &sizes, &["torch"])? else { return Ok(()) };
    let time = |queue: &str| times[queue].as_f64().with_context(|| format!("{queue} has no time"));
    rows.add("share/hand-over", ours, time("Queue")?.min(time("SimpleQueue")?), "us");
    rows.add("share/hand-over-queue", ours, time("Queue")?, "us");
    Ok(())
}

fn round_trip(listener: &mut Listener, device: &Device) -> Result<f64> {
    let stream = device.stream()?;
    let layout = Layout::new().add::<u8>("x", &[2 * HALF])?.clone();
    // SAFETY: the other side is `echo`, and only copies and fills use the buffer.
    let channel =
        unsafe { listener.accept(&layout, device, PATIENCE) }?.context("nobody connected")?;
    let (mut blocks, mut times) = (channel.take("x", 1)?, Vec::new());
    for round in 0..WARM_UP + ROUNDS {
        let (value, start) = ((round % 255 + 1) as u8, Instant::now());
        blocks[0].bytes_mut()?.narrow(..HALF)?.fill_bytes(value, &stream)?;
        channel.send(&mut blocks, 0, &stream)?;
        let back = channel.receive(&stream, PATIENCE)?.context("nothing came back")?;
        stream.synchronize()?;
        back.arrival.synchronize()?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
        blocks = back.blocks;
        expect(&read(&blocks[0].bytes()?.narrow(HALF..)?, &stream)?, &vec![value; HALF])?;
    }
    Ok(median(times.split_off(WARM_UP)))
}

pub(super) fn echo(folder: &Path) -> Result<()> {
    // SAFETY: the other side is `round_trip`, and only copies and fills use the buffer.
    let channel = unsafe { Endpoint::new(folder.join("name"))?.connect(&Device::all()?) }?;
    let stream = channel.device().stream()?;
    loop {
        let mut blocks = match channel.receive(&stream, PATIENCE) {
            Err(Error::PeerGone) => return Ok(()),
            received => received?.context("nothing came")?.blocks,
        };
        let (first, mut second) = blocks[0].bytes_mut()?.into_split_at(HALF)?;
        gpu_copy::copy(&first, &mut second, &stream)?;
        channel.send(&mut blocks, 0, &stream)?;
    }
}
