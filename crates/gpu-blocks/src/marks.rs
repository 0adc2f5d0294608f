//! Where the work on some memory ends, so that the next holder waits for no more than that.
//!
//! A buffer's own fences make one stream wait for another. That will not do between the holders of a block,
//! since the stream that decodes must never wait for a copy of other blocks. So when memory changes hands, an
//! event is recorded on each stream that used it, and only the streams that use it next wait for those.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use gpu_core::internal::{PassiveStream, RelaxedMode};
use gpu_core::{Result, Stream};
use gpu_event::Event;

/// Up to this many users, none is looked at to see whether it has finished.
const FEW_USERS: usize = 8;

/// A point in one stream.
struct Mark {
    stream: Stream,
    /// None if the driver refused it, or another library was capturing the stream. The mark then stands for
    /// wherever the stream ends when it is waited for, so making one cannot fail.
    event: Option<Event>,
    /// Of two marks in one stream, the one with the greater number covers all that the other must.
    number: u64,
}

impl Mark {
    fn is_complete(&self) -> Result<bool> {
        let _relaxed = RelaxedMode::if_shared(self.stream.device());
        self.event.as_ref().map_or_else(|| self.stream.is_idle(), Event::is_complete)
    }
}

/// At most one point in each of some streams.
#[derive(Clone, Default)]
pub(crate) struct Marks(Vec<Arc<Mark>>);

impl Marks {
    /// The present end of `stream`, or nothing if its work has run.
    pub(crate) fn at_end(stream: &Stream) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let number = COUNT.fetch_add(1, SeqCst);
        let _relaxed = RelaxedMode::if_shared(stream.device());
        // Another thread's per-thread stream has no handle here. A record on the legacy stream follows it.
        if !stream.raw_internal().is_default() && matches!(stream.is_idle(), Ok(true)) {
            return Self::default();
        }
        let mut event = Event::new();
        let event = event.record(stream).is_ok().then_some(event);
        Self(vec![Arc::new(Mark { stream: stream.clone(), event, number })])
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn add(&mut self, other: &Self) {
        for mark in &other.0 {
            match self.0.iter_mut().find(|known| known.stream == mark.stream) {
                Some(known) if known.number < mark.number => *known = mark.clone(),
                Some(_) => {}
                None => self.0.push(mark.clone()),
            }
        }
    }

    /// Forgets those whose work has run. A failure of the driver counts as no.
    pub(crate) fn prune(&mut self) {
        self.0.retain(|mark| !matches!(mark.is_complete(), Ok(true)));
    }

    pub(crate) fn are_complete(&self) -> Result<bool> {
        self.0.iter().try_fold(true, |all, mark| Ok(all && mark.is_complete()?))
    }

    /// A stream that cannot be waited for yet, since its mark has no event and another library is capturing it.
    pub(crate) fn in_foreign_capture(&self) -> Option<Stream> {
        let mut unrecorded = self.0.iter().filter(|mark| mark.event.is_none());
        unrecorded.find(|mark| mark.stream.in_foreign_capture()).map(|mark| mark.stream.clone())
    }

    pub(crate) fn make_wait(&self, stream: &Stream) -> Result<()> {
        self.0.iter().filter(|mark| mark.stream != *stream).try_for_each(|mark| match &mark.event {
            Some(event) => event.make_wait(stream),
            None => stream.wait_for(&mark.stream),
        })
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.0.iter().try_for_each(|mark| {
            let _relaxed = RelaxedMode::if_shared(mark.stream.device());
            mark.event.as_ref().map_or_else(|| mark.stream.synchronize(), Event::synchronize)
        })
    }
}

/// The streams that have used some memory. Work that was declared may not be queued yet, so a stream is
/// struck off only where the borrow checker shows that it has been.
#[derive(Default)]
pub(crate) struct Users(Vec<User>);

struct User {
    stream: PassiveStream,
    /// The holder's own count of changes, at this stream's last use.
    version: u64,
    /// Where its uses end, if that has been marked since the last one.
    end: Option<Marks>,
}

impl Users {
    /// The version at the last use on `stream`, if there has been one.
    pub(crate) fn version(&self, stream: &Stream) -> Option<u64> {
        self.0.iter().find(|user| user.stream == *stream).map(|user| user.version)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes a use. One that `follows_all` the earlier ones stands for them.
    pub(crate) fn note(&mut self, stream: &Stream, version: u64, follows_all: bool) {
        if follows_all {
            self.0.retain(|user| user.stream == *stream);
        }
        if let Some(user) = self.0.iter_mut().find(|user| user.stream == *stream) {
            (user.version, user.end) = (version, None);
            return;
        }
        // Or a cache would keep every stream that ever read it. A borrowed stream lives on elsewhere.
        if self.0.len() >= self.0.capacity().max(FEW_USERS) {
            self.0.retain(|user| user.stream.is_borrowed() || !user.stream.is_finished());
            self.0.reserve(self.0.len());
        }
        self.0.push(User { stream: PassiveStream::new(stream), version, end: None });
    }

    /// Marks where the uses so far end. All of their work must have been queued.
    pub(crate) fn mark_ends(&mut self) {
        for user in &mut self.0 {
            user.end.get_or_insert_with(|| Marks::at_end(&user.stream.upgrade()));
        }
    }

    /// Points behind all the queued work of the streams that have used `version` or a later one.
    pub(crate) fn ends_since(&self, version: u64) -> Marks {
        let mut marks = Marks::default();
        for user in self.0.iter().filter(|user| user.version >= version) {
            marks.add(&user.end.clone().unwrap_or_else(|| Marks::at_end(&user.stream.upgrade())));
        }
        marks
    }

    /// Points behind all the queued work.
    pub(crate) fn ends(&self) -> Marks {
        self.ends_since(0)
    }

    /// Whether all the queued work has run.
    pub(crate) fn are_idle(&self) -> Result<bool> {
        let has_run = |user: &User| match &user.end {
            Some(end) => end.are_complete(),
            None => user.stream.upgrade().is_idle_relaxed(),
        };
        self.0.iter().try_fold(true, |all, user| Ok(all && has_run(user)?))
    }
}
