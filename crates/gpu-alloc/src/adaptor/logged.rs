//! A log of every allocation and free, in RMM's CSV format.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use gpu_core::sys::{Address, RawStream, fork};
use gpu_core::{Error, Result, Stream};

use super::Adaptor;
use crate::memory::stands_for_memory;
use crate::sync::Mutex;
use crate::{Allocator, Block, Kind, Memory, OnDevice, Rejected, Request};

/// An allocator that logs to a file, which `gpurt replay` reads. Made by [`Memory::logged`].
#[derive(Clone)]
pub struct Logged<K: Kind = OnDevice> {
    memory: Memory<K>,
}

stands_for_memory!(Logged<K>);

impl<K: Kind> Memory<K> {
    /// Logs what goes through the result to `path`, replacing any file there. The columns are
    /// `Thread,Time,Action,Pointer,Size,Stream`, with the time of day in UTC. Rows are written whole,
    /// about 8 KiB at a time, so a job that is killed loses at most that much of its log.
    pub fn logged(&self, path: impl AsRef<Path>) -> Result<Logged<K>> {
        let path = path.as_ref();
        let file = File::create(path).map_err(|error| Error::io(path, error))?;
        Ok(Logged { memory: self.adapt(RawLog::new(path, file)?.0) })
    }

    /// As [`Logged::flush`], for the outermost [`logged`](Self::logged) in this chain.
    pub fn flush_log(&self) -> Result<()> {
        self.find_adaptor::<Log>("`logged`")?.flush()
    }
}

impl<K: Kind> Logged<K> {
    /// Writes out what is buffered, which also happens after a failed allocation and on drop. A
    /// write error ends the log without failing any allocation, and is reported here.
    pub fn flush(&self) -> Result<()> {
        self.flush_log()
    }
}

/// The same log, for a caller that allocates by address and writes the rows itself.
pub struct RawLog(Log);

impl RawLog {
    /// Starts a log in `file`, which is empty and called `path`.
    pub fn new(path: &Path, mut file: File) -> Result<Self> {
        let header = file.write_all(b"Thread,Time,Action,Pointer,Size,Stream\n");
        header.map_err(|error| Error::io(path, error))?;
        Ok(Self(Log(Writer::new(path, Ok(Rows { file, buffer: Vec::new() })))))
    }

    /// Adds a row. `action` is `allocate`, `allocate failure` or `free`.
    pub fn row(&self, action: &str, address: Option<Address>, bytes: usize, stream: RawStream) {
        if let Ok(mut writer) = self.0.0.lock() {
            writer.row(action, address, bytes, stream);
        }
    }

    /// As [`Logged::flush`].
    pub fn flush(&self) -> Result<()> {
        self.0.flush()
    }
}

impl std::fmt::Debug for RawLog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("RawLog")
    }
}

struct Log(Mutex<Writer>);

struct Writer {
    path: PathBuf,
    file: Result<Rows>,
    /// The frees that the upstream is at, which it may be without the lock.
    freeing: Vec<Free>,
    frees: u64,
}

struct Free {
    number: u64,
    address: Address,
    bytes: usize,
    stream: RawStream,
}

/// A file that is given whole rows only, so that it ends with one between any two writes.
struct Rows {
    file: File,
    buffer: Vec<u8>,
}

impl Rows {
    const BATCH: usize = 8 << 10;

    fn flush(&mut self) -> io::Result<()> {
        let start = self.file.stream_position();
        let written = self.file.write_all(&self.buffer);
        // A disk that fills up takes part of a write. A pipe has no position, and keeps that part.
        if let (Err(_), Ok(start)) = (&written, start)
            && let Ok(end) = self.file.stream_position()
        {
            self.buffer.truncate(end.saturating_sub(start) as usize);
            let whole = self.buffer.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            // The write's error is the one to report.
            let _ = self.file.set_len(start + whole as u64);
        }
        self.buffer.clear();
        written
    }
}

impl Writer {
    fn new(path: &Path, file: Result<Rows>) -> Mutex<Self> {
        Mutex::new(Self { path: path.to_owned(), file, freeing: Vec::new(), frees: 0 })
    }

    fn write(&mut self, write: impl FnOnce(&mut Rows) -> io::Result<()>) {
        if let Ok(Err(error)) = self.file.as_mut().map(write) {
            let error = Error::io(&self.path, error);
            tracing::warn!(%error, "the allocation log ends here");
            self.file = Err(error);
        }
    }

    /// Ends the frees under way that are `over`, and logs them if they `succeeded`.
    fn end_frees(&mut self, over: impl Fn(&Free) -> bool, succeeded: bool) {
        while let Some(position) = self.freeing.iter().position(&over) {
            let Free { address, bytes, stream, .. } = self.freeing.swap_remove(position);
            if succeeded {
                self.row("free", Some(address), bytes, stream);
            }
        }
    }

    fn row(&mut self, action: &str, address: Option<Address>, bytes: usize, stream: RawStream) {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, micros) = (now.as_secs(), now.subsec_micros());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        self.write(|rows| {
            let row = &mut rows.buffer;
            let thread = THREAD.try_with(|thread| *thread).unwrap_or(0);
            write!(row, "{thread},{hour:02}:{minute:02}:{second:02}.{micros:06},{action},")?;
            match address {
                Some(address) => write!(row, "{address:#x}")?,
                None => row.write_all(b"(nil)")?,
            }
            writeln!(row, ",{bytes},{:#x}", stream.0)?;
            if rows.buffer.len() < Rows::BATCH { Ok(()) } else { rows.flush() }
        });
    }
}

impl Log {
    fn flush(&self) -> Result<()> {
        let mut writer = self.0.lock()?;
        writer.write(Rows::flush);
        writer.file.as_ref().map(drop).map_err(Error::clone)
    }
}

// SAFETY: it passes each request and block on as it came.
unsafe impl Adaptor for Log {
    fn allocate(
        &self,
        upstream: &dyn Allocator,
        request: &Request,
        stream: &Stream,
    ) -> Result<Block> {
        let result = upstream.allocate(request, stream);
        let mut writer = self.0.lock()?;
        match &result {
            Ok(block) => {
                // Another thread's free that has given this memory up must come first.
                let (start, end) = (block.address(), block.address() + block.bytes() as Address);
                let reused = |free: &Free| {
                    free.address < end.max(start + 1)
                        && start < free.address + free.bytes.max(1) as Address
                };
                writer.end_frees(reused, true);
                writer.row("allocate", Some(start), block.bytes(), stream.raw_internal());
            }
            Err(_) => {
                writer.row("allocate failure", None, request.bytes(), stream.raw_internal());
                // The program may be about to end, and this is the part that its author wants.
                writer.write(Rows::flush);
            }
        }
        result
    }

    fn deallocate(
        &self,
        upstream: impl FnOnce(Block) -> Result<(), Rejected>,
        block: Block,
        stream: &Stream,
    ) -> Result<(), Rejected> {
        let mut writer = match self.0.lock() {
            Ok(writer) => writer,
            Err(error) => return Err(Rejected { block, error }),
        };
        writer.frees += 1;
        let (number, address, bytes) = (writer.frees, block.address(), block.bytes());
        writer.freeing.push(Free { number, address, bytes, stream: stream.raw_internal() });
        // The upstream may block, or drop a borrowed stream whose owner frees through this log.
        drop(writer);
        let outcome = upstream(block);
        if let Ok(mut writer) = self.0.lock() {
            writer.end_frees(|free| free.number == number, outcome.is_ok());
        }
        outcome
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if fork::is_child() {
            // The buffered rows are the parent's to write.
            let none = Writer::new(Path::new(""), Err(Error::Forked));
            std::mem::forget(std::mem::replace(&mut self.0, none));
        } else {
            // A failure has been logged by now, and there is nobody to return it to.
            let _ = self.flush();
        }
    }
}
