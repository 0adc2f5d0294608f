//! Queued operations, and waiting for them.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use gpu_core::internal::not_forked;
use gpu_core::{GraphError, Stream};

use crate::deadline::Deadline;
use crate::log::Ticket;
use crate::shared::Shared;
use crate::submit::Few;
use crate::{CoreError, Result};

/// How often a blocked thread looks for a failure that has not released its stream.
const LOOK: Duration = Duration::from_millis(10);

type Part = (Arc<Shared>, Arc<Ticket>);

/// Queued operations. Dropping it cancels nothing, and the watchdog still watches them.
///
/// It alone tells a result from an abort, after which the stream reports success. It can be awaited
/// on any executor.
pub struct Work {
    parts: Few<Part>,
    captured: bool,
}

impl Work {
    #[inline]
    pub(crate) fn queued(parts: Few<Part>) -> Self {
        Self { parts, captured: false }
    }

    pub(crate) fn captured(parts: Few<Part>) -> Self {
        Self { parts, captured: true }
    }

    /// Whether the result is there. It is an error if it never will be.
    pub fn is_complete(&self) -> Result<bool> {
        let mut all = true;
        for (shared, ticket) in self.on_host()? {
            all &= shared.is_complete(ticket)?;
        }
        Ok(all)
    }

    /// Blocks until the result is there, or the communicator has failed.
    pub fn synchronize(&self) -> Result<()> {
        self.synchronize_timeout(Duration::MAX)
    }

    /// As [`synchronize`](Self::synchronize), but gives [`CoreError::Timeout`] after `timeout`. The
    /// work stays queued, and the communicator sound.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        for (shared, ticket) in self.on_host()? {
            while !shared.is_complete(ticket)? {
                if deadline.has_passed() {
                    let (device, waited) = (shared.who.place.device, deadline.waited());
                    return Err(CoreError::Timeout { device, waited }.into());
                }
                match ticket.event.get() {
                    // Whatever ends this wait, the next look finds it again.
                    Some(event) => _ = event.synchronize_timeout(LOOK.min(deadline.left())),
                    None => deadline.pause(),
                }
            }
        }
        Ok(())
    }

    /// Makes work queued on `stream` from now on wait for this. The host does not block. The
    /// operations' own buffers need no such call.
    pub fn make_wait(&self, stream: &Stream) -> Result<()> {
        not_forked()?;
        stream.set_may_block();
        for (shared, ticket) in &self.parts {
            let clock = Deadline::after(Duration::MAX);
            // There is no event yet only while another thread is still in its call.
            while !ticket.is_complete() {
                shared.log().expect_sound()?;
                if let Some(event) = ticket.event.get() {
                    event.make_wait(stream)?;
                    break;
                }
                clock.pause();
            }
        }
        Ok(())
    }

    fn on_host(&self) -> Result<&[Part]> {
        let refusal = GraphError::NotCapturable { what: "a wait by the host" };
        if self.captured { Err(CoreError::from(refusal).into()) } else { Ok(&self.parts) }
    }
}

/// A task's place among those that a failure wakes.
struct Sleeper<'a>(&'a Shared);

impl Sleeper<'_> {
    fn listen(&self, waker: Option<&Waker>) {
        let (key, waker) = (std::ptr::from_ref(self).addr(), waker.cloned());
        if not_forked().is_ok() {
            let mut log = self.0.log();
            let old = log.sleepers.iter().position(|sleeper| sleeper.0 == key);
            let old = old.map(|index| log.sleepers.swap_remove(index));
            log.sleepers.extend(waker.map(|waker| (key, waker)));
            // Dropping a waker may drop another task's sleeper.
            drop((log, old));
        }
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.listen(None);
    }
}

async fn finish(shared: &Shared, ticket: &Ticket) -> Result<()> {
    let sleeper = pin!(Sleeper(shared));
    let mut alarm = None;
    poll_fn(|context| {
        sleeper.listen(Some(context.waker()));
        if shared.is_complete(ticket)? {
            return Poll::Ready(Ok(()));
        }
        alarm = alarm.take().or_else(|| ticket.event.get().map(IntoFuture::into_future));
        match alarm.as_mut().map(|alarm| Pin::new(alarm).poll(context)) {
            Some(Poll::Pending) => {}
            Some(Poll::Ready(Err(error))) => return Poll::Ready(Err(error.into())),
            // The event has just completed, or another thread has yet to record it.
            _ => context.waker().wake_by_ref(),
        }
        Poll::Pending
    })
    .await
}

impl IntoFuture for Work {
    type Output = Result<()>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            for (shared, ticket) in self.on_host()? {
                finish(shared, ticket).await?;
            }
            Ok(())
        })
    }
}

impl fmt::Debug for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Work({} operations)", self.parts.len())
    }
}
