//! Holding a stream without being one of its users.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use crate::Stream;

/// A handle that keeps a stream alive and can tell when only its own kind are left.
///
/// A cache that files memory under a stream must be able to record an event there later, and must
/// also notice that the program has finished with the stream. Using it takes an ordinary handle,
/// from [`upgrade`](Self::upgrade), so a stream never seems abandoned in the middle of a call.
#[derive(Debug)]
pub struct PassiveStream(Stream);

/// A stream's passive handles, as two counts that only rise. One count could not be read at the same
/// instant as the count of all handles.
#[derive(Default)]
pub(crate) struct Passives {
    made: AtomicU64,
    dropped: AtomicU64,
}

impl PassiveStream {
    /// A passive handle to `stream`.
    pub fn new(stream: &Stream) -> Self {
        let stream = stream.clone();
        stream.0.passive.made.fetch_add(1, Release);
        Self(stream)
    }

    /// An ordinary handle to the stream.
    pub fn upgrade(&self) -> Stream {
        self.0.clone()
    }

    /// As [`Stream::index`].
    #[inline]
    pub fn index(&self) -> usize {
        self.0.index()
    }

    /// Whether, at some moment during the call, there was no ordinary handle. While other threads
    /// make or drop passive ones, it may wrongly say no, but never wrongly yes.
    pub fn is_abandoned(&self) -> bool {
        // Read in this order, the difference is at most the passive handles counted in `all`.
        let made = self.0.0.passive.made.load(Acquire);
        let all = Arc::strong_count(&self.0.0) as u64;
        fence(Acquire);
        all + self.0.0.passive.dropped.load(Relaxed) <= made
    }

    /// Whether it is abandoned and all of its work has run. A failure of the driver counts as no.
    pub fn is_finished(&self) -> bool {
        // The query refuses a capturing stream, and leaves its capture alone.
        self.is_abandoned() && matches!(self.upgrade().is_idle_relaxed(), Ok(true))
    }

    /// As [`Stream::is_borrowed`].
    pub fn is_borrowed(&self) -> bool {
        self.0.is_borrowed()
    }
}

impl PartialEq<Stream> for PassiveStream {
    #[inline]
    fn eq(&self, other: &Stream) -> bool {
        self.0 == *other
    }
}

impl Drop for PassiveStream {
    fn drop(&mut self) {
        // The release of the handle itself, which follows, publishes this.
        self.0.0.passive.dropped.fetch_add(1, Relaxed);
    }
}
