//! What a communicator has been asked to do, and how far that has come.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::Instant;

use gpu_core::Stream;
use gpu_event::Event;

use crate::registered::Retired;
use crate::{Error, Failure, Operation, OperationKind, OperationState, Result};

/// How many finished operations are kept, and how many unfinished ones a dump shows.
const KEPT: usize = 128;
/// The most tickets that are kept for reuse, with their events.
const SPARE: usize = 256;

/// The fate of one operation, or of all in one replay.
#[derive(Debug, Default)]
pub(crate) struct Ticket {
    /// Set once NCCL has queued the work.
    pub(crate) event: OnceLock<Event>,
    /// Set only under the log's lock and before any failure, so an abort can never set it.
    complete: AtomicBool,
}

impl Ticket {
    /// Marks the end of the work, which `stream` has just been given.
    #[inline]
    pub(crate) fn mark(&self, mut event: Event, stream: &Stream) -> gpu_core::Result<()> {
        event.record(stream).map(|()| _ = self.event.set(event))
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.complete.load(Ordering::Acquire)
    }
}

/// How much of the communicator is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Open,
    /// It takes no more work, and finishes what it has.
    Closing,
    /// NCCL has let go of it, and will queue nothing more.
    Released,
    /// The watchdog has freed all that it held.
    Gone,
}

pub(crate) struct Log {
    pub(crate) stage: Stage,
    pub(crate) failure: Option<Arc<Failure>>,
    pub(crate) pending: VecDeque<(Operation, Arc<Ticket>)>,
    /// An operation that NCCL is capturing, and since when. That too may wait for another rank.
    pub(crate) capturing: Option<(Operation, Instant)>,
    /// Replays that found it open and are not in `pending` yet. A shutdown waits for them.
    pub(crate) replaying: usize,
    finished: VecDeque<Operation>,
    /// Tickets of finished operations, which their work may still hold.
    spare: Vec<Arc<Ticket>>,
    /// How many operations have left `pending`.
    pub(crate) passed: u64,
    pub(crate) collectives: u64,
    pub(crate) sent: Vec<u64>,
    pub(crate) received: Vec<u64>,
    /// Tasks to wake at a failure. Each leaves with its future.
    pub(crate) sleepers: Vec<(usize, Waker)>,
    pub(crate) retired: Vec<Retired>,
    /// The threads that are freeing buffers which were registered.
    pub(crate) freeing: Vec<JoinHandle<()>>,
}

impl Log {
    pub(crate) fn new(size: u32) -> Self {
        Self {
            stage: Stage::Open,
            failure: None,
            pending: VecDeque::new(),
            capturing: None,
            replaying: 0,
            finished: VecDeque::with_capacity(KEPT),
            spare: Vec::new(),
            passed: 0,
            collectives: 0,
            sent: vec![0; size as usize],
            received: vec![0; size as usize],
            sleepers: Vec::new(),
            retired: Vec::new(),
            freeing: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn expect_sound(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(Error::Failed(failure.clone())))
    }

    #[inline]
    pub(crate) fn expect_open(&self) -> Result<()> {
        self.expect_sound()?;
        if self.stage == Stage::Open { Ok(()) } else { Err(Error::Closed) }
    }

    /// A blank ticket, and an event for it. The latest are reused, being likeliest to be in the cache.
    #[inline]
    pub(crate) fn ticket(&mut self) -> (Arc<Ticket>, Event) {
        for index in (0..self.spare.len()).rev().take(4) {
            if let Some(ticket) = Arc::get_mut(&mut self.spare[index]) {
                let event = std::mem::take(ticket).event.into_inner();
                return (self.spare.swap_remove(index), event.unwrap_or_default());
            }
        }
        Default::default()
    }

    /// Numbers an operation, and puts it under watch.
    #[inline]
    pub(crate) fn push(&mut self, mut operation: Operation, ticket: Arc<Ticket>) {
        let counter = match (operation.kind, operation.peer) {
            (OperationKind::Send, Some(peer)) => &mut self.sent[peer as usize],
            (OperationKind::Receive, Some(peer)) => &mut self.received[peer as usize],
            _ => &mut self.collectives,
        };
        operation.number = *counter;
        *counter += 1;
        self.pending.push_back((operation, ticket));
    }

    /// Its event has been seen complete. That is a success unless an abort may have been the reason.
    pub(crate) fn complete(&mut self, ticket: &Ticket) -> Result<()> {
        if !ticket.is_complete() {
            self.expect_sound()?;
            ticket.complete.store(true, Ordering::Release);
        }
        // NCCL runs a communicator's operations in order, so none lingers behind the first.
        while self.pending.front().is_some_and(|(_, ticket)| ticket.is_complete()) {
            if self.finished.len() == KEPT {
                self.finished.pop_front();
            }
            let Some((operation, ticket)) = self.pending.pop_front() else { break };
            self.finished.push_back(Operation { state: OperationState::Complete, ..operation });
            // A replay's operations share one.
            let is_last = self.pending.front().is_none_or(|next| !Arc::ptr_eq(&next.1, &ticket));
            if is_last && self.spare.len() < SPARE {
                self.spare.push(ticket);
            }
            self.passed += 1;
        }
        Ok(())
    }

    /// The operations for a dump, with `state` for those that have not finished.
    pub(crate) fn operations(&self, state: OperationState) -> Vec<Operation> {
        let pending = self.pending.iter().take(KEPT).map(|(operation, ticket)| Operation {
            state: if ticket.is_complete() { OperationState::Complete } else { state },
            ..operation.clone()
        });
        self.finished.iter().cloned().chain(pending).collect()
    }
}
