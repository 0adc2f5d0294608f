//! A name, whom to trust there, and the caller's side of the greeting.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::io::Errno;
use rustix::net::{SocketAddrUnix, connect};

use crate::wire::{Answer, Greeting, Process, Request, socket};
use crate::{Error, Listener, Result};

/// The folder of names that have no `/`.
const FOLDER_VARIABLE: &str = "GPURT_SHARE_DIR";
/// What `sockaddr_un` holds, less its final zero.
const LONGEST_PATH: usize = 107;
/// No deadline is further off than this, so none overflows.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(1 << 32);
const RETRY: Duration = Duration::from_millis(5);

/// A name under which processes meet, with this side's choices.
///
/// A name with a `/` is the path of a Unix socket. Any other is a socket in the folder that
/// `GPURT_SHARE_DIR` names, or else in `/tmp/gpurt-UID`, which only its user can enter.
#[derive(Clone, Debug)]
pub struct Endpoint {
    path: PathBuf,
    /// Whether the folder is the default one, which an owner makes and checks.
    pub(crate) in_own_folder: bool,
    pub(crate) users: Vec<u32>,
    pub(crate) timeout: Duration,
    waits: bool,
}

/// A connection that the owner has accepted, and what it sent.
pub(crate) struct Admission<const N: usize> {
    pub(crate) socket: OwnedFd,
    pub(crate) owner: Process,
    pub(crate) files: [OwnedFd; N],
}

impl Endpoint {
    /// Checks the name. It touches no file.
    pub fn new(name: impl AsRef<Path>) -> Result<Self> {
        let (name, user) = (name.as_ref(), socket::own_user());
        let bad = |why| Err(Error::BadName { name: name.to_owned(), why });
        let text = name.as_os_str().as_encoded_bytes();
        if name.file_name().is_none() || text.ends_with(b"/") || text.contains(&0) {
            return bad("it does not end in a file's name");
        } else if text.ends_with(b".lock") {
            return bad("names that end in .lock are kept for locks");
        }
        let folder = env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty());
        let (path, in_own_folder) = match folder {
            _ if text.contains(&b'/') => (name.to_owned(), false),
            Some(folder) => (Path::new(&folder).join(name), false),
            None => (Path::new(&format!("/tmp/gpurt-{user}")).join(name), true),
        };
        let path = std::path::absolute(path).map_err(Error::io("find the current folder"))?;
        if path.as_os_str().len() > LONGEST_PATH {
            return Err(Error::BadName { name: path, why: "a socket's path may have 107 bytes" });
        }
        let timeout = Duration::from_secs(30);
        Ok(Self { path, in_own_folder, users: vec![user], timeout, waits: false })
    }

    /// How long the other process may take to answer or stay silent, and its stream to reach a send.
    /// The default is 30 seconds. A death is noticed at once, whatever this is.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(LONGEST_TIMEOUT), ..self }
    }

    /// The ids of the users that the other process may run as, in place of this process's own.
    ///
    /// Whoever is admitted gets a descriptor that CUDA would let it map for writing. Another user also
    /// needs a name in a folder that it can enter, so [`listen`](Self::listen) refuses the default one.
    #[must_use]
    pub fn users(self, users: impl IntoIterator<Item = u32>) -> Self {
        Self { users: users.into_iter().collect(), ..self }
    }

    /// Makes a caller wait, up to the timeout, for a name that is missing or stale.
    #[must_use]
    pub fn wait_for_owner(self) -> Self {
        Self { waits: true, ..self }
    }

    /// The path of its socket.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes the name, in place of a stale socket if there is one. Callers wait from now on, until the
    /// listener is published on or accepts them.
    pub fn listen(&self) -> Result<Listener> {
        Listener::new(self)
    }

    /// Greets the owner, and takes the `N` files that answer `request`.
    pub(crate) fn call<const N: usize>(&self, request: Request) -> Result<Admission<N>> {
        let deadline = Instant::now() + self.timeout;
        let socket = self.dial(deadline)?;
        let user = socket::peer_user(&socket)?;
        if !self.users.contains(&user) {
            return Err(Error::UntrustedUser { user });
        }
        // An owner that has hung up may have said why.
        match socket::send(&socket, &Greeting::of_this_process(request as u32), &[]) {
            Ok(()) | Err(Error::PeerGone) => {}
            Err(error) => return Err(error),
        }
        let (greeting, files) = loop {
            if let Some(message) = socket::receive(&socket)? {
                break message;
            }
            let left = deadline.checked_duration_since(Instant::now());
            socket::readable(
                [socket.as_fd()],
                left.ok_or(Error::Silent { waited: self.timeout })?,
            )?;
        };
        Answer::check(greeting.code, request)?;
        let count = files.len();
        let wrong = |_| Error::malformed(format!("it has {count} descriptors in place of {N}"));
        Ok(Admission {
            socket,
            owner: greeting.sender(user),
            files: files.try_into().map_err(wrong)?,
        })
    }

    /// Whether something other than a socket has the name.
    fn is_another_file(&self) -> bool {
        self.path.metadata().is_ok_and(|found| !found.file_type().is_socket())
    }

    fn dial(&self, deadline: Instant) -> Result<OwnedFd> {
        let failed = || Error::io(format!("connect to {:?}", self.path));
        let address = SocketAddrUnix::new(&self.path).map_err(failed())?;
        loop {
            let socket = socket::new()?;
            let (error, may_pass) = match connect(&socket, &address) {
                Ok(()) => return Ok(socket),
                Err(Errno::NOENT) => (Error::NoSuchName { path: self.path.clone() }, self.waits),
                Err(Errno::CONNREFUSED) if self.is_another_file() => {
                    (Error::in_the_way(&self.path), false)
                }
                Err(Errno::CONNREFUSED) => (Error::Stale { path: self.path.clone() }, self.waits),
                // The owner's queue is full.
                Err(Errno::AGAIN | Errno::INTR) => (Error::Silent { waited: self.timeout }, true),
                Err(error) => (failed()(error), false),
            };
            if !may_pass || Instant::now() >= deadline {
                return Err(error);
            }
            thread::sleep(RETRY);
        }
    }
}
