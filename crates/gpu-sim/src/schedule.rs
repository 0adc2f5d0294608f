//! When queued work runs, and on which thread.

use std::fmt;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use gpu_sys::{RawStream, Status};

use crate::call::Call;
use crate::engine::{Engine, Locked};
use crate::queue::{Obstacle, Point, StreamId, Work};
use crate::state::{Outcome, State};
use crate::{ReportKind, Sim};

/// How long a worker with nothing to do stays.
const WORKER_LINGER: Duration = Duration::from_millis(500);

/// How often a word is read again while a stream waits for it.
const WORD_POLL: Duration = Duration::from_millis(1);

/// When queued work runs. The checker's findings do not depend on it, except where the program
/// acts on what it sees complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// Soon, on background threads. A thread is added whenever all are busy, so work that blocks
    /// stalls only its own stream.
    #[default]
    Background,
    /// Inside driver calls, on the caller's thread, in an order that the seed decides. Each query
    /// runs at least one operation, so polling ends. Work must not block on the calling thread.
    Seeded(u64),
    /// Only in [`Sim::step`], [`Sim::step_stream`] and [`Sim::finish`], and in a synchronize,
    /// which runs just what it waits for.
    Manual,
}

#[derive(Default)]
pub(crate) struct Scheduler {
    /// For a seeded schedule: the generator, and the chance in 256 of one more step in a call.
    seeded: Option<(fastrand::Rng, u8)>,
    /// Workers that are running no task.
    free_workers: usize,
    blocked_threads: usize,
    /// The simulator is gone, so workers should leave.
    pub(crate) closed: bool,
}

impl Scheduler {
    pub(crate) fn new(schedule: Schedule) -> Self {
        let Schedule::Seeded(seed) = schedule else { return Self::default() };
        let mut random = fastrand::Rng::with_seed(seed);
        // Some bugs need a device that lags far behind the host, and others one that keeps up.
        let pace = [0, 16, 64, 160][random.u8(..4) as usize];
        Self { seeded: Some((random, pace)), ..Self::default() }
    }
}

impl State {
    /// The stream to step next.
    fn pick(&mut self) -> Option<StreamId> {
        let Some((random, _)) = &mut self.scheduler.seeded else { return self.queues.oldest() };
        let runnable = self.queues.runnable();
        (!runnable.is_empty()).then(|| runnable[random.u32(..runnable.len() as u32) as usize])
    }
}

impl Engine {
    /// Acts on a change to the queues.
    pub(crate) fn advance(self: &Arc<Self>, state: &mut State) {
        state.settle();
        if state.scheduler.blocked_threads > 0 {
            self.progress.notify_all();
        }
        // One free worker stays to look at the words that streams wait for.
        let unwatched = state.words.has_waits() && state.scheduler.free_workers == 0;
        let idle = state.queues.runnable().is_empty() && !unwatched;
        if state.options.schedule != Schedule::Background || idle {
            return;
        }
        if state.scheduler.free_workers > 0 {
            return self.work.notify_one();
        }
        let engine = Arc::clone(self);
        let worker = std::thread::Builder::new().name("gpu-sim".into());
        // Without a thread the work still runs, in the next synchronize.
        state.scheduler.free_workers += usize::from(worker.spawn(move || engine.serve()).is_ok());
    }

    fn serve(self: Arc<Self>) {
        let mut state = self.lock();
        let mut bored = false;
        while !state.scheduler.closed {
            if let Some(stream) = state.pick() {
                state.scheduler.free_workers -= 1;
                state = self.run(state, stream).0;
                state.scheduler.free_workers += 1;
                self.advance(&mut state);
                bored = false;
            } else if state.words.has_waits() {
                state = self
                    .work
                    .wait_timeout(state, WORD_POLL)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
                self.advance(&mut state);
            } else if bored {
                break;
            } else {
                let woken = self.work.wait_timeout(state, WORKER_LINGER);
                let (guard, wait) = woken.unwrap_or_else(PoisonError::into_inner);
                (state, bored) = (guard, wait.timed_out());
            }
        }
        state.scheduler.free_workers -= 1;
    }

    fn step<'a>(self: &'a Arc<Self>, state: Locked<'a>, stream: StreamId) -> (Locked<'a>, bool) {
        let (mut state, ran) = self.run(state, stream);
        self.advance(&mut state);
        (state, ran)
    }

    /// Lets a seeded device make some progress, as a real one does between any two calls.
    pub(crate) fn drift<'a>(self: &'a Arc<Self>, mut state: Locked<'a>, call: Call) -> Locked<'a> {
        let mut owed = matches!(call, Call::StreamQuery | Call::EventQuery | Call::EventElapsed);
        while !state.queues.is_empty()
            && let Some((random, pace)) = &mut state.scheduler.seeded
            && (std::mem::take(&mut owed) || random.u8(..) < *pace)
            && let Some(stream) = state.pick()
        {
            state = self.step(state, stream).0;
        }
        state
    }

    /// Waits for `points`. Fails if the context of `device` does, or if a hold outlasts patience.
    pub(crate) fn block<'a>(
        self: &'a Arc<Self>,
        mut state: Locked<'a>,
        device: Option<u32>,
        mut points: &[Point],
    ) -> Outcome<Locked<'a>> {
        let (call, mut held_since) = (state.call, None);
        loop {
            state.call = call;
            device.map_or(Ok(()), |device| state.health(device))?;
            points = &points[points.iter().take_while(|&&p| state.queues.reached(p)).count()..];
            let Some(obstacle) = state.queues.obstacle(points) else { return Ok(state) };
            let next = match (state.options.schedule, &obstacle) {
                (Schedule::Seeded(_), _) => state.pick(),
                (Schedule::Background, _) if state.scheduler.free_workers > 0 => None,
                (_, &Obstacle::Runnable(stream)) => Some(stream),
                // The word may be written by any other stream.
                (Schedule::Manual, Obstacle::Held(_)) if state.words.has_waits() => state.pick(),
                _ => None,
            };
            if let Some(stream) = next {
                state = self.step(state, stream).0;
                continue;
            }
            let mut timeout = Duration::from_secs(3600);
            if let Obstacle::Held(stream) = obstacle {
                let patience = state.options.patience;
                let waited = held_since.get_or_insert_with(Instant::now).elapsed();
                if waited >= patience {
                    let summary = format!("{stream} is still held after {patience:?}");
                    state.report(ReportKind::Deadlock, summary);
                    // As on CUDA. The caller takes the work for over, and may free what it uses.
                    device.inspect(|&device| state.poison(device, Status::LAUNCH_TIMEOUT));
                    self.advance(&mut state);
                    return Err(Status::LAUNCH_TIMEOUT);
                }
                timeout = timeout.min(patience - waited);
            }
            if state.words.has_waits() {
                state = self.sleep(state, timeout.min(WORD_POLL));
                self.advance(&mut state);
            } else {
                state = self.sleep(state, timeout);
            }
        }
    }

    /// Gives up the lock until something may have changed, or for `timeout`.
    pub(crate) fn sleep<'a>(&self, mut state: Locked<'a>, timeout: Duration) -> Locked<'a> {
        state.scheduler.blocked_threads += 1;
        let woken = self.progress.wait_timeout(state, timeout);
        state = woken.unwrap_or_else(PoisonError::into_inner).0;
        state.scheduler.blocked_threads -= 1;
        state
    }
}

impl Sim {
    /// Runs one copy, fill, prefetch, kernel or host function on this thread, and says whether any
    /// could run. It takes the oldest, or under [`Schedule::Seeded`] a random one. Waits and event
    /// records need no step. Stepping orders nothing in the checker's eyes.
    pub fn step(&self) -> bool {
        let mut state = self.engine.lock();
        state.pick().is_some_and(|stream| self.engine.step(state, stream).1)
    }

    /// As [`step`](Self::step), for the next operation of one stream.
    pub fn step_stream(&self, device: u32, stream: RawStream) -> bool {
        let mut state = self.engine.lock();
        let stream = state.control_stream("step_stream", device, stream);
        stream.is_some_and(|stream| self.engine.step(state, stream).1)
    }

    /// Stalls a stream, as a long kernel would. Work queued after this, event records too, does
    /// not run until the guard is dropped.
    ///
    /// ```
    /// use gpu_sim::{Driver, RawStream, Sim};
    ///
    /// let sim = Sim::new();
    /// let hold = sim.hold(0, RawStream::LEGACY);
    /// // SAFETY: the legacy stream is always live.
    /// let idle = || unsafe { sim.stream_query(0, RawStream::LEGACY) };
    /// assert_eq!(idle(), Ok(false));
    /// drop(hold);
    /// assert_eq!(idle(), Ok(true));
    /// ```
    pub fn hold(&self, device: u32, stream: RawStream) -> Hold {
        let mut state = self.engine.lock();
        let stream = state.control_stream("hold", device, stream);
        let point = stream.map(|stream| state.enqueue(stream, Work::Hold, Vec::new()));
        Hold { engine: Arc::clone(&self.engine), point }
    }
}

/// Keeps a stream stalled until it is dropped, on any thread. See [`Sim::hold`].
#[must_use = "the stream goes on as soon as this is dropped"]
pub struct Hold {
    engine: Arc<Engine>,
    point: Option<Point>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(point) = self.point {
            let mut state = self.engine.lock();
            state.queues.release(point);
            self.engine.advance(&mut state);
        }
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hold").field("point", &self.point).finish_non_exhaustive()
    }
}
