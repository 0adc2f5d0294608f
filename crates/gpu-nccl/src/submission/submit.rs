//! Submitting operations: the checks of a whole group, and its entries in the logs.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use gpu_core::Stream;
use gpu_core::internal::{Queuing, lock, not_forked};
use gpu_event::Event;
use gpu_sys::RawStream;
use gpu_sys::nccl::{Call, Pattern};

use super::check::check;
use super::enqueue::{Interruption, Locked, enqueue};
use super::plan::Plan;
use super::staging::{Staged, stage};
use super::{SmallList, Work, replay};
use crate::state::{OperationEnd, RankState};
use crate::{Communicator, Error, Result};

/// An operation that has passed its own checks.
pub(super) struct Submission<'a> {
    comm: &'a Communicator,
    stream: &'a Stream,
    pub(super) plan: Plan<'a>,
    /// From when it is in the log, the event that will be recorded behind it.
    event: Event,
    /// In a capture, what stands in for its buffers.
    staged: Vec<Staged>,
}

impl<'a> Submission<'a> {
    #[inline]
    pub(super) fn new(comm: &'a Communicator, plan: Plan<'a>, stream: &'a Stream) -> Result<Self> {
        plan.check(comm, stream).map(|()| Self {
            comm,
            stream,
            plan,
            event: Event::default(),
            staged: Vec::new(),
        })
    }

    /// Queues it alone.
    ///
    /// This copy of [`submit`] is compiled for one operation, which takes its loops and its sorting
    /// away. The size of the code counts, because NCCL's call leaves little of it in the caches.
    pub(super) fn submit(&mut self) -> Result<Work> {
        submit(std::slice::from_mut(self))
    }

    /// Checks that it can be in one group with `first`.
    fn expect_alike(&self, first: &Self) -> Result<()> {
        first.comm.device().expect_same_driver(self.comm.device(), "group")?;
        let reason = if self.is_captured() != first.is_captured() {
            "a group cannot be partly captured in a graph"
        } else if self.comm.state().duplicate != first.comm.state().duplicate {
            "a group cannot mix uniform communicators with others"
        } else {
            return Ok(());
        };
        Err(Error::Invalid { reason })
    }

    #[inline]
    fn is_captured(&self) -> bool {
        self.stream.as_capture().is_some()
    }

    /// Orders the stream for the buffers, and adds the calls.
    #[inline]
    fn declare(&mut self, calls: &mut SmallList<Call>) -> Result<()> {
        let stream = self.stream;
        stream.expect_not_target()?;
        stream.as_capture().map_or(Ok(()), |capture| capture.expect_open())?;
        stream.set_may_block();
        // NCCL may launch from a thread of its own, where the per-thread handle means another stream.
        // The legacy stream keeps the order.
        let raw = match stream.raw_internal() {
            RawStream::PER_THREAD => RawStream::LEGACY,
            raw => raw,
        };
        let mut sides = self.plan.declare(stream)?;
        if self.is_captured() {
            self.staged =
                stage(self.comm.state(), &mut sides, self.plan.may_be_remapped()?, stream)?;
        }
        self.plan.add_calls(self.comm, raw, &sides, calls);
        Ok(())
    }

    /// Logs it before its call, so that the watchdog also times a call that never returns.
    #[inline]
    fn log(&mut self) -> Result<Arc<OperationEnd>> {
        let mut log = self.comm.state().log();
        log.expect_open()?;
        let end;
        (end, self.event) = log.blank_end();
        log.push(self.plan.operation(), end.clone());
        Ok(end)
    }

    /// Leaves it for the graph's replays to log. Until the call returns, the watchdog times it.
    #[cold]
    fn log_capture(&self) -> Result<Arc<OperationEnd>> {
        let state = self.comm.state();
        state.log().expect_open()?;
        state.captured.store(true, SeqCst);
        replay::attach(self.comm, self.stream, self.plan.operation())?;
        state.log().on_host = Some((self.plan.operation(), Instant::now()));
        Ok(Arc::default())
    }
}

/// Queues the operations as one group. Until the first is in its log, an error changes nothing.
#[inline(always)]
pub(super) fn submit(group: &mut [Submission<'_>]) -> Result<Work> {
    not_forked()?;
    let Some((first, others)) = group.split_first() else {
        return Ok(Work::queued(SmallList::new()));
    };
    for each in &*group {
        each.stream.expect_no_foreign_capture("an NCCL operation")?;
    }
    others.iter().try_for_each(|other| other.expect_alike(first))?;
    let (captured, alone) = (first.is_captured(), others.is_empty());

    let (mut calls, _queuing) = (SmallList::new(), Queuing::begin());
    for each in &mut *group {
        each.declare(&mut calls)?;
    }
    let ranks = if alone { [lock_rank(group[0].comm.state())].into() } else { lock_ranks(group)? };
    for (state, _) in &ranks {
        expect_own_sends_received(state, &calls)?;
    }

    let mut watched = SmallList::new();
    let outcome = 'queue: {
        for each in &mut *group {
            match if captured { each.log_capture() } else { each.log() } {
                Ok(end) => watched.push((each.comm.state().clone(), end)),
                Err(error) if watched.is_empty() => return Err(error),
                Err(error) => break 'queue Err(Interruption::from(error)),
            }
        }
        if ranks.iter().any(|(state, _)| state.check.is_some()) {
            // SAFETY: each communicator is locked, and was open when its operation was logged.
            if let Err(interruption) = unsafe { check_group(&ranks, group) } {
                break 'queue Err(interruption);
            }
        }
        // SAFETY: each communicator is locked, and was open when its operation was logged. The plans
        // have checked lengths and devices, have ordered the streams, and still borrow the buffers.
        unsafe { enqueue(&ranks, &calls) }.and_then(|()| {
            for (each, (_, end)) in group.iter_mut().zip(&watched) {
                for staged in &each.staged {
                    // SAFETY: it was staged on this stream, and the plan still borrows the buffers.
                    unsafe { staged.deliver(each.stream) }?;
                }
                end.record(std::mem::take(&mut each.event), each.stream)?;
            }
            Ok(())
        })
    };
    if captured {
        ranks.iter().for_each(|(state, _)| state.log().on_host = None);
    }
    match outcome {
        Ok(()) if captured => Ok(Work::captured(watched)),
        Ok(()) => Ok(Work::queued(watched)),
        // SAFETY: a lone communicator was open when it was logged, and `lock_ranks` found a group's so.
        Err(interruption) => Err(unsafe { interruption.fail(ranks) }),
    }
}

/// # Safety
///
/// As for [`check`].
#[cold]
#[inline(never)]
unsafe fn check_group(ranks: &[Locked<'_>], group: &[Submission<'_>]) -> Result<(), Interruption> {
    let plans: Vec<_> = group.iter().map(|each| (&**each.comm.state(), &each.plan)).collect();
    // SAFETY: the two functions have one contract.
    unsafe { check(ranks, &plans, !group[0].is_captured()) }
}

#[inline]
fn lock_rank(state: &RankState) -> Locked<'_> {
    (state, lock(&state.handle_lock))
}

/// Locks each communicator of `group` once, and checks that all are open before any is given work.
fn lock_ranks<'a>(group: &[Submission<'a>]) -> Result<SmallList<Locked<'a>>> {
    let mut states: Vec<&RankState> = group.iter().map(|each| &**each.comm.state()).collect();
    // In one order, so that groups which share communicators cannot deadlock.
    states.sort_unstable_by_key(|&state| std::ptr::from_ref(state));
    states.dedup_by(|a, b| std::ptr::eq(*a, *b));
    let ranks: SmallList<_> = states.into_iter().map(lock_rank).collect();
    ranks.iter().try_for_each(|(state, _)| state.log().expect_open())?;
    Ok(ranks)
}

#[inline]
fn expect_own_sends_received(state: &RankState, calls: &[Call]) -> Result<()> {
    let own = |pattern| {
        let calls = calls.iter().filter(move |c| c.pattern == pattern && c.comm == state.raw);
        calls.map(|call| (call.count, call.data_type))
    };
    let rank = state.identity.membership.rank;
    if own(Pattern::Send(rank)).eq(own(Pattern::Receive(rank))) {
        return Ok(());
    }
    Err(Error::Invalid { reason: "a rank's send to itself needs its receive in the same group" })
}
