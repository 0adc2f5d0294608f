//! The owner's side of the greeting.
//!
//! Nothing here blocks on one caller. A greeting is one packet, read only once it is there, and an answer
//! is one packet to an empty socket. So a silent or stopped caller holds up no other.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::claim::Claim;
use crate::wire::{Answer, Greeting, Process, Request, socket};
use crate::{Endpoint, Error, Result};

/// With this many callers that have not spoken, the oldest makes way for the next.
const MOST_SILENT: usize = 64;
/// The pause after a failed `accept`, which would otherwise be tried again at once and for ever.
const AFTER_FAILURE: Duration = Duration::from_millis(20);

/// A name that this process owns until the drop. [Publish](crate::Draft::publish) on it, or
/// [`accept`](Self::accept) channels.
#[derive(Debug)]
pub struct Listener {
    claim: Claim,
    pub(crate) endpoint: Endpoint,
    /// The connections that have not spoken yet, oldest first.
    silent: VecDeque<(OwnedFd, Instant)>,
}

/// A trusted process that waits for its answer.
pub(crate) struct Caller {
    pub(crate) socket: OwnedFd,
    pub(crate) process: Process,
    pub(crate) request: Request,
}

impl Caller {
    pub(crate) fn admit(&self, files: &[BorrowedFd<'_>]) -> Result<()> {
        socket::send(&self.socket, &Greeting::of_this_process(Answer::Admitted as u32), files)
    }

    pub(crate) fn refuse(self, answer: Answer) {
        refuse(&self.socket, answer);
    }
}

fn refuse(socket: &OwnedFd, answer: Answer) {
    // A caller that has gone needs no reason.
    _ = socket::send(socket, &Greeting::of_this_process(answer as u32), &[]);
}

impl Listener {
    pub(crate) fn new(endpoint: &Endpoint) -> Result<Self> {
        let (claim, endpoint) = (Claim::new(endpoint)?, endpoint.clone());
        Ok(Self { claim, endpoint, silent: VecDeque::new() })
    }

    /// Blocks for up to `wait`, until [`next_caller`](Self::next_caller) may have something or one of
    /// `others` is readable. Says which of those are.
    pub(crate) fn poll<'a>(
        &'a self,
        others: impl IntoIterator<Item = BorrowedFd<'a>>,
        wait: Duration,
    ) -> Result<Vec<bool>> {
        let left =
            |(_, since): &(_, Instant)| self.endpoint.timeout.saturating_sub(since.elapsed());
        let wait = self.silent.front().map_or(wait, |oldest| wait.min(left(oldest)));
        let own = self.silent.iter().map(|(socket, _)| socket).chain([&self.claim.socket]);
        let ready = socket::readable(own.map(AsFd::as_fd).chain(others), wait)?;
        Ok(ready[self.silent.len() + 1..].to_vec())
    }

    /// A caller that has spoken, or the reason for which one has been turned away.
    pub(crate) fn next_caller(&mut self) -> Option<Result<Caller>> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let accepted = match accept_with(&self.claim.socket, flags) {
            Ok(socket) => {
                self.silent.push_back((socket, Instant::now()));
                Ok(())
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(()),
            Err(error) => Err(Error::io("accept a connection")(error)),
        };
        let mut heard = self.silent.iter().map(|(socket, _)| socket::receive(socket)).enumerate();
        if let Some((at, message)) = heard.find_map(|(at, heard)| Some((at, heard.transpose()?))) {
            let (socket, _) = self.silent.remove(at)?;
            return Some(self.judge(socket, message.map(|(greeting, _)| greeting)));
        }
        if let Some(waited) = self.silent.front().map(|(_, since)| since.elapsed())
            && (waited >= self.endpoint.timeout || self.silent.len() > MOST_SILENT)
        {
            refuse(&self.silent.pop_front()?.0, Answer::Silent);
            return Some(Err(Error::Silent { waited }));
        }
        accepted.inspect_err(|_| std::thread::sleep(AFTER_FAILURE)).err().map(Err)
    }

    fn judge(&self, socket: OwnedFd, greeting: Result<Greeting>) -> Result<Caller> {
        let judged = socket::peer_user(&socket).and_then(|user| {
            if !self.endpoint.users.contains(&user) {
                return Err(Error::UntrustedUser { user });
            }
            let greeting = greeting?;
            Ok((Request::from_code(greeting.code)?, greeting.sender(user)))
        });
        match judged {
            Ok((request, process)) => Ok(Caller { socket, process, request }),
            Err(error) => {
                // A caller of another version sees that from the version of any answer.
                let untrusted = matches!(error, Error::UntrustedUser { .. });
                refuse(&socket, if untrusted { Answer::WrongUser } else { Answer::Malformed });
                Err(error)
            }
        }
    }
}
