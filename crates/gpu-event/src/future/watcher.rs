//! The thread that queries awaited events, and wakes their tasks.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{mem, thread};

use gpu_core::internal::{ignore_poison, lock};
use gpu_core::sys::fork;
use gpu_core::{Error, Result};

use super::pace::{self, Sleeps};
use crate::event::Handle;

/// How long the thread stays with nothing to watch.
const LINGER: Duration = Duration::from_secs(1);

struct Watcher {
    /// By the time of the next query, and a number that tells equal times apart. Each may be made from its own
    /// earlier time on, so that one wake-up serves many.
    due: BTreeMap<(Instant, u64), (Instant, Arc<Watched>)>,
    next_number: u64,
    /// When the latest wait began. The thread runs while this is set.
    newest: Option<Instant>,
    /// How long the last wait to end took.
    last_length: Duration,
    sleeps: Sleeps,
}

static WATCHER: Mutex<Watcher> = Mutex::new(Watcher {
    due: BTreeMap::new(),
    next_number: 0,
    newest: None,
    last_length: Duration::MAX,
    sleeps: Sleeps::new(),
});
static EARLIER: Condvar = Condvar::new();

/// One task's wait for one event. Once it has been dropped, the event is no longer queried.
#[derive(Debug)]
pub(super) struct Watch(Arc<Watched>);

#[derive(Debug)]
struct Watched {
    started: Instant,
    /// Locked during a query. It is shared because a future may be forgotten, and its event dropped.
    handle: Mutex<Option<Arc<Handle>>>,
    /// Set before `handle` is taken, so that further queries do not keep the lock from the drop.
    cancelled: AtomicBool,
    relaxed: AtomicBool,
    task: Mutex<Task>,
}

#[derive(Debug)]
enum Task {
    Asleep(Waker),
    Woken(Result<()>),
}

impl Watch {
    pub(super) fn start(handle: Arc<Handle>, waker: Waker) -> Result<Self> {
        let watched = Arc::new(Watched {
            started: Instant::now(),
            handle: Mutex::new(Some(handle)),
            cancelled: AtomicBool::new(false),
            relaxed: AtomicBool::new(false),
            task: Mutex::new(Task::Asleep(waker)),
        });
        let mut watcher = lock(&WATCHER);
        if watcher.newest.is_none() {
            let name = "gpu-event-watch";
            let spawned = thread::Builder::new().name(name.into()).spawn(serve);
            spawned.map_err(|error| Error::Thread { name, error: Arc::new(error) })?;
        }
        watcher.newest = Some(watched.started);
        watcher.schedule(watched.clone());
        drop(watcher);
        EARLIER.notify_one();
        Ok(Self(watched))
    }

    /// What the wait has come to. If it goes on, `waker` is the one to wake.
    pub(super) fn outcome(&self, waker: &Waker) -> Option<Result<()>> {
        // A waker's clone and drop are the executor's code, so both run with nothing locked.
        let mut spare = waker.clone();
        match &mut *lock(&self.0.task) {
            Task::Asleep(current) => mem::swap(current, &mut spare),
            Task::Woken(outcome) => return Some(outcome.clone()),
        }
        None
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !fork::is_child() {
            self.0.cancelled.store(true, Relaxed);
            let handle = lock(&self.0.handle).take();
            drop((handle, self.0.end(Ok(()))));
        }
    }
}

impl Watched {
    /// Queries the event once, and says whether to go on.
    fn look(&self) -> bool {
        if self.cancelled.load(Relaxed) {
            return false;
        }
        let answer = match &*lock(&self.handle) {
            None => return false,
            Some(handle) => {
                // Otherwise the query would spoil another library's capture in global mode.
                if !self.relaxed.swap(true, Relaxed)
                    && let Err(error) = handle.device().relax_thread()
                {
                    tracing::debug!(%error, "the watching thread keeps its capture mode");
                }
                handle.is_complete()
            }
        };
        if let Ok(false) = answer {
            return true;
        }
        if let Task::Asleep(waker) = self.end(answer.map(drop)) {
            // One executor's faulty waker must not leave every other task asleep.
            let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
        false
    }

    fn end(&self, outcome: Result<()>) -> Task {
        mem::replace(&mut *lock(&self.task), Task::Woken(outcome))
    }
}

impl Watcher {
    fn schedule(&mut self, watched: Arc<Watched>) {
        let now = Instant::now();
        let waited = now - watched.started;
        let interval = match self.due.is_empty() && pace::is_near_end(waited, self.last_length) {
            true => Duration::ZERO,
            false => pace::interval(waited, self.due.len() + 1),
        };
        self.next_number += 1;
        self.due.insert((now + interval, self.next_number), (now + interval / 2, watched));
    }
}

fn serve() {
    pace::ask_for_exact_sleeps();
    // Events tend to complete together, so after one that has, the next is queried at once.
    let (mut watcher, mut has_woken) = (lock(&WATCHER), false);
    loop {
        let now = Instant::now();
        let Some(first) = watcher.due.first_entry() else {
            let (guard, wait) = ignore_poison(EARLIER.wait_timeout(watcher, LINGER));
            watcher = guard;
            if wait.timed_out() && watcher.due.is_empty() {
                watcher.newest = None;
                return;
            }
            continue;
        };
        let due = first.key().0;
        if first.get().0 <= now || has_woken {
            let (_, watched) = first.remove();
            drop(watcher);
            let (waited, again) = (
                now.saturating_duration_since(watched.started),
                Some(watched).filter(|watched| watched.look()),
            );
            (watcher, has_woken) = (lock(&WATCHER), again.is_none());
            match again {
                Some(watched) => watcher.schedule(watched),
                None => watcher.last_length = waited,
            }
        } else if watcher.newest.is_some_and(|newest| watcher.sleeps.should_poll(now, newest)) {
            drop(watcher);
            thread::yield_now();
            watcher = lock(&WATCHER);
        } else {
            let (guard, wait) = ignore_poison(EARLIER.wait_timeout(watcher, due - now));
            watcher = guard;
            if wait.timed_out() {
                watcher.sleeps.note(due, Instant::now());
            }
        }
    }
}
