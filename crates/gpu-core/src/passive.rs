//! Holding a stream without being one of its users.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crate::Stream;

/// A handle that keeps a stream usable and can tell when only its own kind are left.
///
/// A cache that files memory under a stream must be able to record an event there later, and must
/// also notice that the program has finished with the stream.
#[derive(Debug)]
pub struct PassiveStream(Stream);

impl PassiveStream {
    /// A passive handle to `stream`.
    pub fn new(stream: &Stream) -> Self {
        let stream = stream.clone();
        stream.0.passive.fetch_add(1, Ordering::Relaxed);
        Self(stream)
    }

    /// Whether every ordinary handle has gone. A hint: other threads may be changing the answer.
    pub fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0.0) <= self.0.0.passive.load(Ordering::Relaxed)
    }
}

impl Deref for PassiveStream {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        &self.0
    }
}

impl Drop for PassiveStream {
    fn drop(&mut self) {
        self.0.0.passive.fetch_sub(1, Ordering::Relaxed);
    }
}
