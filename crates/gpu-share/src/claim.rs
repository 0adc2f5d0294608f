//! Owning a name.
//!
//! A socket's file outlives a killed owner, and two successors could each remove the other's new one. So
//! the owner holds a lock on `NAME.lock`, which the system drops when it ends. Whoever gets that lock knows
//! that a socket at the name is stale.

use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, Mode, OFlags, flock, fstat, lstat, open};
use rustix::io::Errno;
use rustix::net::{SocketAddrUnix, bind, connect, listen};

use crate::wire::socket;
use crate::{Endpoint, Error, Result};

const BACKLOG: i32 = 1024;
/// How often the lock's file may be replaced under us before the name counts as in use.
const TRIES: usize = 16;

/// A listening socket. The name is removed on drop.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) socket: OwnedFd,
    lock: OwnedFd,
    lock_path: PathBuf,
    /// Set once the file at the name is this socket.
    path: Option<PathBuf>,
    /// A forked child must leave the name alone.
    process: u32,
}

impl Claim {
    pub(crate) fn new(endpoint: &Endpoint) -> Result<Self> {
        let path = endpoint.path();
        if let Some(folder) = path.parent().filter(|_| endpoint.in_own_folder) {
            // Root can enter any folder.
            if endpoint.users.iter().any(|&user| user != 0 && user != socket::own_user()) {
                let why = "other users cannot enter its folder, so give the path of a socket";
                return Err(Error::BadName { name: path.to_owned(), why });
            }
            make_private(folder)?;
        }
        if path.parent().is_some_and(|folder| matches!(folder.try_exists(), Ok(false))) {
            let why = "its folder does not exist, and a name with `/` is taken as a socket's path";
            return Err(Error::BadName { name: path.to_owned(), why });
        }
        let mut lock_path = path.to_owned();
        lock_path.as_mut_os_string().push(".lock");
        let socket = socket::new()?;
        let lock = take_lock(&lock_path)?.ok_or(Error::NameInUse { path: path.to_owned() })?;
        let mut claim = Self { socket, lock, lock_path, path: None, process: std::process::id() };

        let what = format!("listen at {path:?}");
        let address = SocketAddrUnix::new(path).map_err(Error::io(&what))?;
        remove_stale(path, &address)?;
        bind(&claim.socket, &address).map_err(Error::io(&what))?;
        claim.path = Some(path.to_owned());
        // Nobody can connect before `listen`, so the mode is never too wide.
        let others = endpoint.users.iter().any(|&user| user != socket::own_user());
        let mode = Permissions::from_mode(if others { 0o666 } else { 0o600 });
        fs::set_permissions(path, mode).map_err(Error::io(&what))?;
        listen(&claim.socket, BACKLOG).map_err(Error::io(what))?;
        Ok(claim)
    }
}

/// Makes the default folder, and refuses one that another user has put in its place.
fn make_private(folder: &Path) -> Result<()> {
    let what = format!("make the folder {folder:?}");
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(Error::io(&what)(error))?,
        _ => {}
    }
    let found = fs::symlink_metadata(folder).map_err(Error::io(what))?;
    if found.is_dir() && found.uid() == socket::own_user() && found.mode() & 0o022 == 0 {
        return Ok(());
    }
    Err(Error::BadName { name: folder.to_owned(), why: "another user could change this folder" })
}

/// `None` if another process holds it.
fn take_lock(path: &Path) -> Result<Option<OwnedFd>> {
    let failed = || Error::io(format!("lock {path:?}"));
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    for _ in 0..TRIES {
        let lock = open(path, flags, Mode::RUSR | Mode::WUSR).map_err(failed())?;
        match flock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => return Ok(None),
            locked => locked.map_err(failed())?,
        }
        let held = fstat(&lock).map_err(failed())?;
        // It will be removed with the name, so it must not be somebody's data.
        if held.st_size != 0 {
            return Err(Error::in_the_way(path));
        }
        // The last owner may have removed the file between the open and the lock.
        if lstat(path).is_ok_and(|named| named.st_ino == held.st_ino) {
            return Ok(Some(lock));
        }
    }
    Ok(None)
}

/// Removes a socket that nothing listens at, and nothing else.
fn remove_stale(path: &Path, address: &SocketAddrUnix) -> Result<()> {
    let Ok(found) = fs::symlink_metadata(path) else { return Ok(()) };
    if !found.file_type().is_socket() {
        return Err(Error::in_the_way(path));
    }
    // Another program's socket has no lock.
    if connect(socket::new()?, address) != Err(Errno::CONNREFUSED) {
        return Err(Error::NameInUse { path: path.to_owned() });
    }
    fs::remove_file(path).map_err(Error::io(format!("remove the stale socket {path:?}")))
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.path.iter().chain([&self.lock_path]).for_each(|path| _ = fs::remove_file(path));
            // A child that is being spawned has a copy of the descriptor for a moment.
            _ = flock(&self.lock, FlockOperation::Unlock);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_folder_is_refused_for_a_user_who_cannot_enter_it() {
        let root = tempfile::tempdir().unwrap();
        let mut endpoint = Endpoint::new(root.path().join("folder/name")).unwrap();
        endpoint.in_own_folder = true;
        let stranger = endpoint.clone().users([socket::own_user() + 1]);
        assert!(matches!(stranger.listen(), Err(Error::BadName { .. })));
        endpoint.users([0]).listen().unwrap();
    }

    #[test]
    fn the_default_folder_must_be_private() {
        let root = tempfile::tempdir().unwrap();
        let [folder, link] = ["folder", "link"].map(|name| root.path().join(name));
        make_private(&folder).unwrap();
        assert_eq!(fs::metadata(&folder).unwrap().mode() & 0o777, 0o700);
        std::os::unix::fs::symlink(&folder, &link).unwrap();
        assert!(matches!(make_private(&link), Err(Error::BadName { .. })));
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        assert!(matches!(make_private(&folder), Err(Error::BadName { .. })));
    }
}
