//! Awaiting an event.
//!
//! One thread, the [`watcher`], queries every awaited event and wakes its task once. A host function
//! would stall the stream, and is skipped after a context error, which would leave the task asleep
//! for ever.

mod pace;
mod watcher;

use std::borrow::Borrow;
use std::pin::Pin;
use std::task::{Context, Poll};

use gpu_core::Result;
use gpu_core::internal::not_forked;
use watcher::Watch;

use crate::Event;

/// Resolves when an [`Event`], owned or borrowed, is complete or its device has failed.
///
/// It works on any executor. A thread queries the event about every 20 µs at first, and then at
/// intervals of a 256th of the time waited, up to a millisecond. With many events awaited at once, each
/// is queried less often. That thread sleeps between queries,
/// except around the time that the last wait took. Where the system's sleeps are too coarse, it polls for the first 25 ms of a wait. It uses no
/// processor time while nothing is awaited.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct EventFuture<E> {
    /// First, so that the watching has ended before an owned event goes back to its pool.
    watch: Option<Watch>,
    event: E,
}

impl<E: Borrow<Event> + Unpin> Future for EventFuture<E> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { watch, event } = &mut *self;
        let Some(handle) = (*event).borrow().last_record()? else { return Poll::Ready(Ok(())) };
        not_forked()?;
        let outcome = match watch.as_ref().and_then(|watch| watch.outcome(context.waker())) {
            Some(outcome) => outcome,
            None => match handle.is_complete() {
                Ok(false) if watch.is_some() => return Poll::Pending,
                Ok(false) => {
                    *watch = Some(Watch::start(handle.clone(), context.waker().clone())?);
                    return Poll::Pending;
                }
                answer => answer.map(drop),
            },
        };
        *watch = None;
        Poll::Ready(outcome)
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture<Self>;

    fn into_future(self) -> Self::IntoFuture {
        EventFuture { watch: None, event: self }
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture<Self>;

    fn into_future(self) -> Self::IntoFuture {
        EventFuture { watch: None, event: self }
    }
}
