//! The folder that the libraries are written to.
//!
//! Programs run the code in it, so nobody else may be able to change it or any folder above it. Files
//! are compared at each use and replaced whole, so a damaged one mends, and several starts at once or
//! a program that is still running come to no harm.

use std::ffi::CString;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{env, mem, process};

use crate::Error;

const WRITABLE_BY_OTHERS: u32 = 0o022;
/// In such a folder, as in `/tmp`, only an entry's owner can remove it.
const STICKY: u32 = 0o1000;

/// Runs `write` in the first usable private folder called `name`, and gives that folder.
pub(crate) fn fill(name: &str, write: impl Fn(&Path) -> io::Result<()>) -> Result<PathBuf, Error> {
    let mut tried = Vec::new();
    for root in roots() {
        match private_folder(&root.join(name)).and_then(|folder| write(&folder).map(|()| folder)) {
            Ok(folder) => return Ok(folder),
            Err(error) => tried.push((root, error)),
        }
    }
    Err(Error::NoFolder(tried))
}

fn roots() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(chosen) = variable("GPURT_CACHE_DIR") {
        return vec![chosen];
    }
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let temporary = env::temp_dir().join(format!("gpurt-{}", user()));
    cache.map(|cache| cache.join("gpurt")).into_iter().chain([temporary]).collect()
}

fn user() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

/// Makes `folder`, and gives its path without links if it is safe to load code from.
fn private_folder(folder: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let folder = folder.canonicalize()?;
    if folder.as_os_str().as_bytes().iter().any(|byte| b":;$".contains(byte)) {
        return Err(io::Error::other("the loader's path cannot hold a `:`, `;` or `$`"));
    }
    for part in folder.ancestors() {
        let found = fs::symlink_metadata(part)?;
        let is_shared_safely = part != folder && found.mode() & STICKY != 0;
        let is_open = found.mode() & WRITABLE_BY_OTHERS != 0 && !is_shared_safely;
        if is_open || ![0, user()].contains(&found.uid()) {
            return Err(io::Error::other(format!("another user could change {part:?}")));
        }
    }
    let name = CString::new(folder.as_os_str().as_bytes())?;
    // SAFETY: zeros are a valid `statvfs`, and both pointers are to locals.
    let forbids_code = unsafe {
        let mut mount: libc::statvfs = mem::zeroed();
        libc::statvfs(name.as_ptr(), &mut mount) == 0 && mount.f_flag & libc::ST_NOEXEC != 0
    };
    if forbids_code { Err(io::Error::other("it is mounted with `noexec`")) } else { Ok(folder) }
}

/// Makes the file at `path` hold `bytes`.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|found| found == bytes) {
        return Ok(());
    }
    // Processes of several machines or containers can have one id.
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let draft = path.with_file_name(format!("draft-{}-{now}", process::id()));
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o500).open(&draft)?;
    let written = file.write_all(bytes).and_then(|()| fs::rename(&draft, path));
    written.inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Makes `path` a second name of `target`, which is in the same folder.
pub(crate) fn link(path: &Path, target: &str) -> io::Result<()> {
    match symlink(target, path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}
