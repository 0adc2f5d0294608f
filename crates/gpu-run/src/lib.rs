//! Puts a CUDA program on gpurt's heap and copies with one line, as `gpurt run` does from outside.
//!
//! ```no_run
//! fn main() -> Result<(), gpu_run::Error> {
//!     gpu_run::relaunch()?;
//!     // From here on, cudarc, candle and CUDA's own libraries allocate from the heap.
//!     Ok(())
//! }
//! ```
//!
//! This crate carries the library of `gpu-preload`. It writes that to a private cache folder, beside a
//! small library that has the driver's name, and puts the folder first on the loader's path. A
//! program that never asks for the driver loads neither.
#![cfg(target_os = "linux")]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod cache;
mod exports;
mod front;

use std::ffi::{CStr, OsStr, OsString, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, PathBuf};
use std::process::Command;
use std::{env, io, mem};

use gpu_sys::{Library, LibrarySpec};

static LIBRARY: &[u8] = gpu_run_embed::shared_library_of!(gpu_preload);

const SEARCH_VARIABLE: &str = "LD_LIBRARY_PATH";
/// Set to the folder for a program that has been started with it on the loader's path.
const FOLDER_VARIABLE: &str = "GPURT_RUN_FOLDER";

/// Why a program could not be put on gpurt. It can go on without.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The target has no shared libraries, or is not a 64-bit little-endian one.
    #[error("this build of gpurt carries no library for its target")]
    NoLibrary,
    /// Each folder that was tried, and what is wrong with it.
    #[error("no cache folder can hold gpurt's library ({}): set GPURT_CACHE_DIR", list(.0))]
    NoFolder(Vec<(PathBuf, io::Error)>),
    /// The program's own file could not be found or run.
    #[error("cannot start this program again: {0}")]
    Relaunch(io::Error),
}

fn list(tried: &[(PathBuf, io::Error)]) -> String {
    Vec::from_iter(tried.iter().map(|(folder, error)| format!("{folder:?}: {error}"))).join("; ")
}

/// Starts this program again on gpurt, in the same process and with the same arguments.
///
/// Call it first in `main`: whatever comes before it runs twice, and threads are lost. It returns at
/// once in the second start, under `gpurt run`, and on a machine with no CUDA driver.
///
/// A new start is the only way to put every library of the process on the heap together. If only some
/// were, one could not free or ask about another's memory.
pub fn relaunch() -> Result<(), Error> {
    if env::var_os(FOLDER_VARIABLE).is_some() {
        return Ok(());
    }
    let (mut command, mut arguments) =
        (Command::new(env::current_exe().map_err(Error::Relaunch)?), env::args_os());
    command.arg0(arguments.next().unwrap_or_default()).args(arguments);
    if prepare(&mut command)? { Err(Error::Relaunch(command.exec())) } else { Ok(()) }
}

/// Sets the environment that puts `command` on gpurt. Says whether there is a driver to stand before.
#[doc(hidden)]
pub fn prepare(command: &mut Command) -> Result<bool, Error> {
    let Ok(real) = LibrarySpec::CUDA.open() else { return Ok(false) };
    let Some(driver) = file_of(&real) else { return Ok(false) };
    let header = front::header_of(LIBRARY).ok_or(Error::NoLibrary)?;
    let library =
        exports::keep(LIBRARY, |name| address(&real, name).is_some()).ok_or(Error::NoLibrary)?;
    let mut hasher = DefaultHasher::new();
    (&library, &driver).hash(&mut hasher);
    let folder = cache::fill(&format!("run-{:016x}", hasher.finish()), |folder| {
        let ours = folder.join("libgpu_preload.so");
        let front = front::library(header, "libcuda.so.1", &[&ours, &driver]);
        cache::write(&ours, &library)?;
        cache::write(&folder.join("libcuda.so.1"), &front)?;
        cache::link(&folder.join("libcuda.so"), "libcuda.so.1")
    })?;
    let mut search = OsString::from(&folder);
    if let Some(rest) = env::var_os(SEARCH_VARIABLE).filter(|rest| !rest.is_empty()) {
        search.extend([OsStr::new(":"), &rest]);
    }
    command.env(SEARCH_VARIABLE, search).env(FOLDER_VARIABLE, folder);
    Ok(true)
}

fn address(library: &Library, function: &str) -> Option<*const c_void> {
    // SAFETY: the function is never called.
    unsafe { library.function(function) }
}

/// The file of the real driver. Under an outer `gpurt run`, `driver` is a front, so the file is found by
/// a function that our library does not have.
fn file_of(driver: &Library) -> Option<PathBuf> {
    let function = address(driver, "cuDriverGetVersion")?;
    // SAFETY: zeros are a valid `Dl_info`, and its name lives as long as the library, which is for good.
    let file = unsafe {
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(function, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))
    }?;
    path::absolute(OsStr::from_bytes(file.to_bytes())).ok()
}
