//! What the user sees: messages, the figures at exit, and the log of allocations.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{LazyLock, Mutex, Once};
use std::time::Duration;

use gpu_alloc::RawLog;
use gpu_core::internal::lock;
use gpu_core::sys::{Address, RawStream, fork};
use gpu_core::{ByteSize, Error};

use crate::devices;
use crate::real::Passed;
use crate::settings::SETTINGS;

/// What one heap has done.
#[derive(Clone, Copy, Default)]
pub(crate) struct Peaks {
    pub(crate) allocations: u64,
    pub(crate) live: usize,
    pub(crate) held: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    ToDevice,
    ToHost,
}

/// By device, over all the heaps that it has had.
static PEAKS: Mutex<BTreeMap<u32, Peaks>> = Mutex::new(BTreeMap::new());
/// The number of copies, their bytes, and the time in their calls.
static COPIES: Mutex<BTreeMap<Direction, (u64, usize, Duration)>> = Mutex::new(BTreeMap::new());
static LOG: LazyLock<Option<RawLog>> = LazyLock::new(|| {
    let opened = open_log(SETTINGS.log.as_ref()?);
    opened.inspect_err(|error| say(format_args!("there will be no log: {error}"))).ok()
});
/// Set at exit. Destructors may still free after that, and nothing would write their rows out.
static EXITING: AtomicBool = AtomicBool::new(false);

/// Prints one line, in one write, so that the lines of several processes do not mix.
pub(crate) fn say(message: impl Display) {
    let mut line = format!("gpurt[{}]: ", process::id());
    for c in message.to_string().chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    let _ = std::io::stderr().write_all((line + "\n").as_bytes());
}

/// Notes that this process has been served.
pub(crate) fn note_served() {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| {
        for path in &SETTINGS.served {
            // The file is gone if `gpurt run` has ended before this process.
            let _ =
                OpenOptions::new().append(true).open(path).and_then(|mut it| it.write_all(b"1"));
        }
        // SAFETY: the library is never unloaded, so the function is still there at exit.
        unsafe { libc::atexit(at_exit) };
    });
}

pub(crate) fn note_copy(direction: Direction, bytes: usize, time: Duration) {
    note_served();
    let mut copies = lock(&COPIES);
    let sums = copies.entry(direction).or_default();
    *sums = (sums.0 + 1, sums.1 + bytes, sums.2 + time);
}

/// Adds the figures of a heap that is going, or of one that is left at exit.
pub(crate) fn note_peaks(device: u32, new: Peaks) {
    let mut all = lock(&PEAKS);
    let Peaks { allocations, live, held } = all.entry(device).or_default();
    (*allocations, *live, *held) =
        (*allocations + new.allocations, new.live.max(*live), new.held.max(*held));
}

/// Logs an action. One with no address has failed.
pub(crate) fn log(action: &str, address: Option<Address>, bytes: usize, stream: usize) {
    if let Some(log) = &*LOG {
        log.row(action, address, bytes, RawStream(stream));
        if address.is_none() || EXITING.load(SeqCst) {
            let _ = log.flush();
        }
    }
}

pub(crate) fn note_out_of_memory(error: &Error, bytes: usize, stream: Passed) {
    static FIRST: Once = Once::new();
    FIRST.call_once(|| say(error));
    log("allocate failure", None, bytes, stream.identity());
}

/// The first process to find the file at `path` empty takes it. Any other puts its id in the name.
fn open_log(path: &Path) -> Result<RawLog, Error> {
    let file = OpenOptions::new().append(true).create(true).open(path);
    let file = file.map_err(|error| Error::io(path, error))?;
    // SAFETY: the descriptor is open. The lock goes with it.
    let is_first = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } == 0;
    if is_first && file.metadata().is_ok_and(|found| found.len() == 0) {
        return RawLog::new(path, file);
    }
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!(".{}", process::id()));
    name.extend(path.extension().into_iter().flat_map(|extension| [".".as_ref(), extension]));
    let path = path.with_file_name(name);
    RawLog::new(&path, File::create(&path).map_err(|error| Error::io(&path, error))?)
}

/// It makes no driver call, since the driver may be shutting down.
extern "C" fn at_exit() {
    if fork::is_child() {
        return;
    }
    EXITING.store(true, SeqCst);
    let all = devices::all();
    if SETTINGS.report {
        all.iter().for_each(|served| note_peaks(served.device.ordinal(), served.peaks()));
    }
    let has_allocated = all.iter().any(|served| served.peaks().allocations > 0)
        || lock(&PEAKS).values().any(|peaks| peaks.allocations > 0);
    if has_allocated && let Some(Err(error)) = LOG.as_ref().map(RawLog::flush) {
        say(format_args!("the log is not whole: {error}"));
    }
    if !SETTINGS.report {
        return;
    }
    for (device, &Peaks { allocations, live, held }) in lock(&PEAKS).iter() {
        let (live, held) = (ByteSize(live), ByteSize(held));
        say(format_args!(
            "device {device}: {allocations} allocations, peak live {live}, peak held {held}"
        ));
    }
    for (&direction, &(count, bytes, time)) in lock(&COPIES).iter() {
        let end = if direction == Direction::ToDevice { "device" } else { "host" };
        let rate = bytes as f64 / time.as_secs_f64() / 1e9;
        say(format_args!("{count} copies to the {end}: {} at {rate:.1} GB/s", ByteSize(bytes)));
    }
}
