//! What a copy returns.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use gpu_event::Event;

use crate::{Error, Result};

/// How far a copy had come when its call returned.
#[derive(Clone, Debug)]
pub(crate) enum Progress {
    Done,
    Queued(Arc<Event>),
    /// It went into a graph.
    Captured,
}

/// A copy that has been made or queued. It can be polled, blocked on, or awaited on any executor.
///
/// Dropping it is fine and cancels nothing: buffers order their own uses, so this is only for a
/// host that wants to know when the bytes have arrived.
#[derive(Clone, Debug)]
pub struct Transfer {
    progress: Progress,
    label: Option<Arc<str>>,
}

impl Transfer {
    pub(crate) fn new(progress: Progress, label: Option<Arc<str>>) -> Self {
        Self { progress, label }
    }

    /// A transfer with nothing left to do.
    pub const fn done() -> Self {
        Self { progress: Progress::Done, label: None }
    }

    /// Whether the call left work on the stream. If not, the bytes had arrived when it returned.
    pub fn is_queued(&self) -> bool {
        !matches!(self.progress, Progress::Done)
    }

    /// Whether the bytes have arrived.
    pub fn is_complete(&self) -> Result<bool> {
        self.ask(true, Event::is_complete)
    }

    /// Blocks until the bytes have arrived. Work queued after the copy does not hold it up.
    pub fn synchronize(&self) -> Result<()> {
        self.ask((), Event::synchronize)
    }

    /// As [`synchronize`](Self::synchronize), but gives a timeout error after `timeout`.
    pub fn synchronize_timeout(&self, timeout: Duration) -> Result<()> {
        self.ask((), |event| event.synchronize_timeout(timeout))
    }

    fn ask<T>(&self, done: T, ask: impl FnOnce(&Event) -> gpu_core::Result<T>) -> Result<T> {
        let answer = match &self.progress {
            Progress::Done => Ok(done),
            Progress::Queued(event) => ask(event).map_err(Error::from),
            Progress::Captured => Err(Error::not_capturable("the host's wait for a copy")),
        };
        answer.map_err(|error| error.with_label(self.label.as_ref()))
    }
}

impl IntoFuture for Transfer {
    type Output = Result<()>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let Progress::Queued(event) = &self.progress else { return self.synchronize() };
            (&**event).await.map_err(|error| Error::from(error).with_label(self.label.as_ref()))
        })
    }
}
