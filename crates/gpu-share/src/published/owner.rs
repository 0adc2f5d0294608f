//! Answering those who attach.
//!
//! One thread polls the listener and the connection of each attached process. It makes no driver call: the
//! page is exported once, and each caller gets a copy of that descriptor.

use std::collections::VecDeque;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use gpu_core::internal::{ignore_poison, lock};
use gpu_core::sys::fork;

use super::Tensors;
use crate::listener::Caller;
use crate::wire::{Answer, Manifest, Request, encode_holders, memfd, socket};
use crate::worker::Worker;
use crate::{Error, Listener, Process, Result};

/// Each takes one of the owner's descriptors, of which there are often only 1,024.
const MOST_ATTACHED: usize = 512;
/// Notices that nobody has taken are kept up to this many, and later ones are lost.
const MOST_NOTICES: usize = 1024;
const AFTER_FAILURE: Duration = Duration::from_millis(100);

/// Something that has happened to a publication.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Notice {
    /// A process has attached.
    Attached(Process),
    /// It has dropped its attachment, or ended.
    Left(Process),
    /// A caller was turned away.
    Refused(Error),
}

/// Tensors that other processes can attach to. The drop gives up the name, and those that are attached
/// keep the memory.
#[derive(Debug)]
pub struct Published {
    /// First, so that the name is free before the drop waits for work.
    _worker: Worker,
    news: Arc<News>,
    tensors: Tensors,
}

/// What the thread tells the program.
#[derive(Debug, Default)]
struct News {
    attached: Mutex<Vec<Process>>,
    notices: Mutex<VecDeque<Notice>>,
    noted: Condvar,
}

struct Server {
    listener: Listener,
    manifest: OwnedFd,
    page: OwnedFd,
    /// The connection of each attached process, in the order of their list.
    leases: Vec<OwnedFd>,
    news: Arc<News>,
}

impl Published {
    pub(super) fn new(tensors: Tensors, listener: Listener) -> Result<Self> {
        let manifest = Manifest::write(&tensors.segment, &tensors.layout)?;
        let (page, leases) = (tensors.segment.export()?, Vec::new());
        let news = Arc::<News>::default();
        let server = Server { listener, manifest, page, leases, news: news.clone() };
        let _worker = Worker::start("gpu-share-owner", |stop| server.serve(&stop))?;
        Ok(Self { _worker, news, tensors })
    }

    /// The processes that are attached now, oldest first.
    pub fn attached(&self) -> Vec<Process> {
        if fork::is_child() { Vec::new() } else { lock(&self.news.attached).clone() }
    }

    /// The oldest notice that has not been taken, if there is one within `wait`. Up to 1,024 are kept.
    pub fn next_notice(&self, wait: Duration) -> Option<Notice> {
        if fork::is_child() {
            return None;
        }
        let News { notices, noted, .. } = &*self.news;
        let waited = noted.wait_timeout_while(lock(notices), wait, |notices| notices.is_empty());
        ignore_poison(waited).0.pop_front()
    }
}

impl Deref for Published {
    type Target = Tensors;

    fn deref(&self) -> &Tensors {
        &self.tensors
    }
}

impl Server {
    fn serve(mut self, stop: &OwnedFd) {
        loop {
            let watched = self.leases.iter().chain([stop]).map(AsFd::as_fd);
            match self.listener.poll(watched, Duration::MAX) {
                Ok(ready) if ready.last() == Some(&true) => break,
                Ok(ready) => (0..self.leases.len()).rev().filter(|&at| ready[at]).for_each(|at| {
                    self.leases.remove(at);
                    let process = lock(&self.news.attached).remove(at);
                    self.note(Notice::Left(process));
                }),
                Err(_) if socket::has_ended(stop, Duration::ZERO).unwrap_or(true) => break,
                Err(_) => std::thread::sleep(AFTER_FAILURE),
            }
            if let Some(Err(error)) = self.listener.next_caller().map(|caller| self.answer(caller?))
            {
                tracing::warn!(%error, "a caller was turned away");
                self.note(Notice::Refused(error));
            }
        }
        self.leases.iter().for_each(socket::hang_up);
    }

    fn answer(&mut self, caller: Caller) -> Result<()> {
        // Held until the list is true, so that whoever hears from the caller finds it there.
        let mut attached = lock(&self.news.attached);
        match caller.request {
            Request::Attach if attached.len() >= MOST_ATTACHED => {
                caller.refuse(Answer::Full);
                Err(Error::Full)
            }
            Request::Attach => {
                caller.admit(&[self.manifest.as_fd(), self.page.as_fd()])?;
                self.leases.push(caller.socket);
                attached.push(caller.process.clone());
                self.note(Notice::Attached(caller.process));
                Ok(())
            }
            Request::Status => {
                let holders = memfd::holding(&encode_holders(&attached))?;
                caller.admit(&[self.manifest.as_fd(), holders.as_fd()])
            }
            Request::Channel => {
                caller.refuse(Answer::WrongKind);
                Err(Request::Channel.wrong_kind())
            }
        }
    }

    fn note(&self, notice: Notice) {
        let mut notices = lock(&self.news.notices);
        if notices.len() < MOST_NOTICES {
            notices.push_back(notice);
            self.news.noted.notify_one();
        }
    }
}
