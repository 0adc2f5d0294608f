//! What a growable buffer, a pool and a lease have in common: each *holds* part of one address range.
//!
//! Each is used through an ordinary [`Buffer`] over the whole range, which orders its uses among themselves.
//! The holder sees every use too, and orders it behind the memory's earlier holders. A use in a capture is
//! only noted. The holder is then asked at each replay, and keeps its lock until the replay is queued, so
//! that memory cannot be taken away in between.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use gpu_alloc::{Address, Guard, Use};
use gpu_core::internal::{Attachment, NoReclaim, lock, not_forked, or_leak};
use gpu_core::sys::Annotation;
use gpu_core::{Result, Stream};
use rangemap::RangeSet;

use crate::marks::Marks;

/// A holder's lock, whatever it guards.
pub(crate) trait Lock {}
impl<T> Lock for Locked<'_, T> {}

pub(crate) type Admitted<'a> = Result<Box<dyn Lock + 'a>>;

pub(crate) trait Holder: Send + Sync + 'static {
    fn identity(&self) -> &Identity;

    /// Checks and orders a use on `stream`, which is no capture's. No memory leaves until the result is dropped.
    fn admit(&self, stream: &Stream, needs: &Needs) -> Admitted<'_>;

    /// Blocks for the work of earlier holders, before the host touches the memory.
    fn admit_host(&self) -> Result<()> {
        Ok(())
    }
}

/// What one use asks of a holder, or all the uses of one graph.
#[derive(Default)]
pub(crate) struct Needs {
    /// The bytes that a graph's views cover. Outside a graph, a view's borrow keeps them in place.
    pub(crate) ranges: RangeSet<usize>,
    /// The buffer's own fences have put it behind all earlier uses.
    pub(crate) follows_all: bool,
    /// Set if a kernel was given the first address: whether one may write.
    bound: Option<bool>,
}

/// A holder's name, and the address range that it holds part of.
pub(crate) struct Identity {
    number: u64,
    base: Address,
    /// The range's own stream, in whose order its memory is freed in the end.
    pub(crate) stream: Stream,
    source: Source,
}

/// What lies under a range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Buffer,
    /// A buffer of another library's memory.
    Borrowed,
    /// Pages that come and go.
    Pages,
}

impl Identity {
    pub(crate) fn new(base: Address, stream: &Stream, source: Source) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self { number: COUNT.fetch_add(1, Relaxed), base, stream: stream.clone(), source }
    }

    /// That of another holder in the same range.
    pub(crate) fn sibling(&self) -> Self {
        Self::new(self.base, &self.stream, self.source)
    }

    /// Tells a checking driver that this holder has `bytes` of the range from now on.
    pub(crate) fn announce_held(&self, bytes: Range<usize>) {
        self.announce(bytes, Some(self.number));
    }

    /// Tells a checking driver that nobody has them.
    pub(crate) fn announce_released(&self, bytes: Range<usize>) {
        self.announce(bytes, None);
    }

    /// Drops `memory`, which is freed in the order of the range's stream, behind the work at `ends`.
    pub(crate) fn free_behind(&self, ends: Marks, memory: impl Any + Send) {
        fn free(stream: Stream, ends: Marks, memory: impl Any + Send) {
            stream.device().clone().after_foreign_captures(move || {
                // That call does not look at the streams of other devices.
                if let Some(captured) = ends.in_foreign_capture() {
                    captured.defer(move || free(stream, ends, memory));
                } else if !or_leak("a growable buffer or a block pool", || ends.make_wait(&stream))
                {
                    std::mem::forget(memory);
                }
            });
        }
        free(self.stream.clone(), ends, memory);
    }

    fn announce(&self, bytes: Range<usize>, holder: Option<u64>) {
        let address = self.base + bytes.start as Address;
        self.stream.device().annotate(|| Annotation::Held { address, bytes: bytes.len(), holder });
    }

    fn announce_bound(&self, write: bool) {
        let (base, holder) = (self.base, self.number);
        self.stream.device().annotate(|| Annotation::Bound { base, holder, write });
    }
}

/// Locks a holder's state, unless this is a forked child, which may have inherited the lock held.
pub(crate) fn locked<T>(state: &Mutex<T>) -> Result<Locked<'_, T>> {
    not_forked().map(|()| Locked { guard: lock(state), _no_reclaim: NoReclaim::default() })
}

/// Under this lock no cache is trimmed and no borrowed stream's owner is dropped, since that may hold a lease.
pub(crate) struct Locked<'a, T> {
    guard: MutexGuard<'a, T>,
    _no_reclaim: NoReclaim,
}

impl<T> Deref for Locked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for Locked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

/// The guard for a buffer through which `holder` is used.
pub(crate) fn guard_of(holder: &Arc<impl Holder>) -> Arc<dyn Guard> {
    Arc::new(Watch(holder.clone()))
}

struct Watch<H>(Arc<H>);

impl<H: Holder> Guard for Watch<H> {
    fn on_stream(&self, stream: &Stream, Use { range, follows_all }: Use) -> Result<()> {
        // Work that is given the first address and no range may reach all that the holder has.
        let bound = (range == (0..0)).then_some(follows_all);
        let Some(capture) = stream.as_capture() else {
            let needs = Needs { follows_all, bound, ..Needs::default() };
            return admit(&*self.0, stream, &needs).map(drop);
        };
        let replays = capture.attachment(Replays::default)?;
        let (mut entries, new) =
            (locked(&replays.0)?, || -> Entry { (self.0.clone(), Needs::default()) });
        let (_, needs) = entries.entry(self.0.identity().number).or_insert_with(new);
        (needs.follows_all, needs.bound) =
            (needs.follows_all || follows_all, needs.bound.max(bound));
        needs.ranges.extend(Some(range).filter(|range| !range.is_empty()));
        Ok(())
    }

    fn on_host(&self) -> Result<()> {
        self.0.admit_host()
    }

    fn is_borrowed(&self) -> bool {
        self.0.identity().source == Source::Borrowed
    }

    fn may_be_remapped(&self) -> bool {
        self.0.identity().source == Source::Pages
    }
}

/// The holders that one graph uses, by number, which is the order that replays lock them in. It is attached
/// after the graph's buffers are, so a replay has placed their fences by the time that it is asked.
#[derive(Default)]
struct Replays(Mutex<BTreeMap<u64, Entry>>);

type Entry = (Arc<dyn Holder>, Needs);

impl Attachment for Replays {
    fn replay(&self, stream: &Stream, launch: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let entries = locked(&self.0)?;
        let locks = entries.values().map(|(holder, needs)| admit(&**holder, stream, needs));
        let _locks = locks.collect::<Result<Vec<_>>>()?;
        launch()
    }
}

fn admit<'a>(holder: &'a dyn Holder, stream: &Stream, needs: &Needs) -> Admitted<'a> {
    let lock = holder.admit(stream, needs)?;
    needs.bound.into_iter().for_each(|write| holder.identity().announce_bound(write));
    Ok(lock)
}
