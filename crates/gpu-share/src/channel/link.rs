//! Whether the other side lives, and which of its sends have arrived.
//!
//! A watchdog thread on each side fails the channel when the socket closes (a death), when the other's
//! heartbeat stands still (a stop), when a signal that a stream waits for is overdue, or when one has been
//! damaged. It makes no driver call, and its lock is held over none, so a driver that is blocked behind a wait
//! cannot hold it up.
//!
//! A failure takes three steps, whose order keeps every answer true:
//!
//! 1. It notes which signals have been written. Only those sends ever count as arrived, since a stream
//!    that is let go may read a block before a late sender has finished it.
//! 2. If a stream waits for any other, it tells the other side that it gave up. Its streams are about to run on:
//!    they will send wrong bytes, and write blocks that the other side's work has yet to read. So from then on
//!    the other side believes no arrival, not even an earlier one.
//! 3. It ends every wait.

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use gpu_core::internal::{Backoff, lock, not_forked};

use super::control::{Control, Outlet, SIGNALS, Side};
use crate::wire::socket;
use crate::{Error, Result};

/// How often the watchdog looks, and beats.
pub(super) const TICK: Duration = Duration::from_millis(10);
/// In a signal's high half, it is above every count and leaves the difference positive.
const RELEASED: u32 = 1 << 30;
/// How many signals the watchdog checks for damage at each look.
const CHECKED: usize = SIGNALS / 16;
const BACKOFF: Backoff = Backoff::sleeping(8, Duration::from_micros(20), Duration::from_millis(1))
    .spinning_until(Duration::from_micros(200));

pub(super) struct Link {
    pub(super) control: Control,
    side: Side,
    socket: OwnedFd,
    timeout: Duration,
    state: Mutex<State>,
}

struct State {
    /// For each of the other side's signals, the highest count that is known to have arrived.
    arrived: Vec<u32>,
    /// The signals and counts that streams wait for, oldest first, with the time of each receive.
    awaited: VecDeque<(usize, u32, Duration)>,
    /// The time that this process has been running, so that a stop of its own blames no one else.
    clock: Duration,
    failure: Option<Error>,
}

impl Link {
    pub(super) fn new(control: Control, side: Side, socket: OwnedFd, timeout: Duration) -> Self {
        let (arrived, awaited) = (vec![0; SIGNALS], VecDeque::new());
        let state = Mutex::new(State { arrived, awaited, clock: Duration::ZERO, failure: None });
        Self { control, side, socket, timeout, state }
    }

    pub(super) fn ours(&self) -> Outlet<'_> {
        self.control.outlet(self.side)
    }

    pub(super) fn theirs(&self) -> Outlet<'_> {
        self.control.outlet(self.side.other())
    }

    pub(super) fn check(&self) -> Result<()> {
        self.lock()?.failure.clone().map_or(Ok(()), Err)
    }

    /// As [`check`](Self::check), without the moment that the watchdog takes to notice that the other side
    /// has given up.
    pub(super) fn check_now(&self) -> Result<()> {
        self.check()?;
        if self.peer_gave_up() { Err(Error::PeerGone) } else { Ok(()) }
    }

    /// Has the watchdog see to it that a wait for this count ends. It must come before the wait.
    pub(super) fn expect(self: &Arc<Self>, signal: usize, count: u32) -> Result<Arrival> {
        let mut state = self.lock()?;
        if !self.has_arrived(&mut state, signal, count)? {
            let now = state.clock;
            state.awaited.push_back((signal, count, now));
        }
        Ok(Arrival { link: self.clone(), signal, count })
    }

    /// Fails the channel, unless that has been done, and gives the first failure.
    pub(super) fn fail(&self, error: Error) -> Error {
        let Ok(mut state) = self.lock() else { return error };
        if let Some(first) = &state.failure {
            return first.clone();
        }
        (0..SIGNALS).for_each(|signal| self.look_at(&mut state, signal));
        if state.awaited.iter().any(|&(signal, count, _)| state.arrived[signal] < count) {
            self.ours().gave_up.store(1, SeqCst);
        }
        let theirs = self.theirs();
        (0..SIGNALS).for_each(|signal| theirs.release(signal).store(RELEASED, SeqCst));
        socket::hang_up(&self.socket);
        state.failure.insert(error).clone()
    }

    /// The watchdog. It ends with the channel's failure, or with `stop`, and leaves no stream waiting.
    pub(super) fn watch(&self, stop: &OwnedFd) {
        let (mut last_look, mut heartbeat) = (Instant::now(), (0, Duration::ZERO));
        let (theirs, mut signals) = (self.theirs(), (0..SIGNALS).cycle());
        let error = loop {
            self.ours().heartbeat.fetch_add(1, SeqCst);
            match socket::readable([self.socket.as_fd(), stop.as_fd()], TICK) {
                Ok(ready) if ready.contains(&true) => break Error::PeerGone,
                Ok(_) => {}
                Err(error) => break error,
            }
            let mut state = lock(&self.state);
            state.clock +=
                std::mem::replace(&mut last_look, Instant::now()).elapsed().min(4 * TICK);
            let beat = theirs.heartbeat.load(SeqCst);
            if beat != heartbeat.0 {
                heartbeat = (beat, state.clock);
            }
            while let Some(&(signal, count, _)) = state.awaited.front()
                && self.has_arrived(&mut state, signal, count).unwrap_or(false)
            {
                state.awaited.pop_front();
            }
            // A stream may not have reached its wait for a send that has arrived, and no deadline covers that.
            let is_damaged = |&signal: &usize| {
                theirs.count(signal).load(SeqCst) < state.arrived[signal]
                    || theirs.release(signal).load(SeqCst) != 0
            };
            if let Some(signal) = signals.by_ref().take(CHECKED).find(is_damaged) {
                break Error::malformed(format!("signal {signal} has been overwritten"));
            }
            // The two watchdogs do not beat in step, so a healthy one may seem to miss a few.
            let silence = state.clock - heartbeat.1;
            if silence >= self.timeout.max(8 * TICK) {
                break Error::Silent { waited: self.timeout };
            } else if state
                .awaited
                .front()
                .is_some_and(|at| state.clock - at.2 > self.timeout + TICK)
            {
                break Error::Late { waited: self.timeout };
            }
        };
        self.fail(error);
    }

    fn has_arrived(&self, state: &mut State, signal: usize, count: u32) -> Result<bool> {
        if state.failure.is_none() {
            self.look_at(state, signal);
        }
        // In this order: if the flag is still clear, the count was written before any wait was forced.
        match &state.failure {
            failure if self.peer_gave_up() => Err(failure.clone().unwrap_or(Error::PeerGone)),
            Some(failure) if state.arrived[signal] < count => Err(failure.clone()),
            _ => Ok(state.arrived[signal] >= count),
        }
    }

    fn look_at(&self, state: &mut State, signal: usize) {
        let count = self.theirs().count(signal).load(SeqCst);
        state.arrived[signal] = state.arrived[signal].max(count);
    }

    fn peer_gave_up(&self) -> bool {
        self.theirs().gave_up.load(SeqCst) != 0
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        not_forked()?;
        Ok(lock(&self.state))
    }
}

/// Says whether work on a delivery has seen the bytes that were sent.
///
/// If the sender dies or stalls before its send, the receiver's stream is let go, and works on whatever the
/// blocks held. So ask this after that work has run, and before you act on its result. By then the answer is
/// known, and neither method blocks for the sender.
#[derive(Clone)]
pub struct Arrival {
    link: Arc<Link>,
    signal: usize,
    count: u32,
}

impl Arrival {
    /// Whether all that the sender queued before the send has run. An error is final.
    ///
    /// `true` outlasts the sender's death. It becomes an error only if the other process gives up waiting for
    /// a send from this one, since its streams may then write blocks that work here has yet to read.
    pub fn is_complete(&self) -> Result<bool> {
        self.link.has_arrived(&mut *self.link.lock()?, self.signal, self.count)
    }

    /// Blocks until it is complete or has failed, which is within the endpoint's timeout.
    pub fn synchronize(&self) -> Result<()> {
        let mut polling = BACKOFF.start();
        while !self.is_complete()? {
            polling.pause();
        }
        Ok(())
    }
}

impl fmt::Debug for Arrival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arrival({:?})", self.is_complete())
    }
}
