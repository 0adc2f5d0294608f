//! A thread that polls sockets until its handle is dropped.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crate::wire::socket;
use crate::{CoreError, Error, Result};

#[derive(Debug)]
pub(crate) struct Worker {
    stop: OwnedFd,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// `work` must return once the socket that it is given is readable.
    pub(crate) fn start(
        name: &'static str,
        work: impl FnOnce(OwnedFd) + Send + 'static,
    ) -> Result<Self> {
        let (stop, watched) = UnixStream::pair().map_err(Error::io("make a socket"))?;
        let thread = thread::Builder::new().name(name.to_owned()).spawn(|| work(watched.into()));
        let thread = thread.map_err(|error| CoreError::Thread { name, error: Arc::new(error) })?;
        Ok(Self { stop: stop.into(), thread: Some(thread) })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let thread = self.thread.take();
        // A forked child has no such thread, and shares the socket with the parent's.
        if gpu_core::sys::fork::is_child() {
            return std::mem::forget(thread);
        }
        socket::hang_up(&self.stop);
        thread.into_iter().for_each(|thread| _ = thread.join());
    }
}
