//! The work that is waiting on each stream, and what it is waiting for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use gpu_sys::Address;

use crate::execute::Task;

/// A stream for all time, unlike its handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId {
    pub(crate) device: u32,
    pub(crate) number: u64,
    pub(crate) role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Created,
    Legacy,
    PerThread,
}

impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, number, role } = self;
        match role {
            Role::Created => write!(f, "stream {number} of device {device}"),
            Role::Legacy => write!(f, "the legacy stream of device {device}"),
            Role::PerThread => write!(f, "per-thread stream {number} of device {device}"),
        }
    }
}

/// An operation's place in its stream. It is reached once that operation has finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    pub(crate) stream: StreamId,
    serial: u64,
}

pub(crate) type Timestamp = Arc<OnceLock<Instant>>;

pub(crate) enum Work {
    /// Takes one step of the schedule.
    Task(Task),
    /// A task that some thread has taken and not yet finished.
    Running,
    /// Blocks the stream until it is turned into a wait.
    Hold,
    // The rest finish by themselves, as soon as what they come after has.
    Wait,
    Stamp(Timestamp),
    Free(Address),
}

struct Operation {
    serial: u64,
    after: Vec<Point>,
    work: Work,
    /// The first addresses of the regions that it uses.
    regions: Vec<Address>,
}

/// Why a point has not been reached.
pub(crate) enum Obstacle {
    Runnable(StreamId),
    Running,
    Held(StreamId),
}

/// Only streams with unfinished work have a queue, so idle and destroyed ones cost nothing.
///
/// Each stream is indexed by what its first operation needs, so no call looks at every queue.
#[derive(Default)]
pub(crate) struct Queues {
    busy: BTreeMap<StreamId, VecDeque<Operation>>,
    /// Tasks that could run now, by serial.
    by_age: BTreeMap<u64, StreamId>,
    /// The same tasks, sorted by stream.
    runnable: Vec<StreamId>,
    /// Operations that need no step and can finish now.
    automatic: BTreeSet<StreamId>,
    /// By the serial of one operation that they are waiting for.
    blocked: BTreeMap<u64, Vec<StreamId>>,
    serial: u64,
}

impl Queues {
    pub(crate) fn is_empty(&self) -> bool {
        self.busy.is_empty()
    }

    pub(crate) fn push(
        &mut self,
        stream: StreamId,
        after: Vec<Point>,
        work: Work,
        regions: Vec<Address>,
    ) -> Point {
        self.serial += 1;
        let serial = self.serial;
        let queue = self.busy.entry(stream).or_default();
        queue.push_back(Operation { serial, after, work, regions });
        if queue.len() == 1 {
            self.index(stream);
        }
        Point { stream, serial }
    }

    /// The last unfinished operation of `stream`.
    pub(crate) fn end(&self, stream: StreamId) -> Option<Point> {
        Some(Point { stream, serial: self.busy.get(&stream)?.back()?.serial })
    }

    pub(crate) fn ends(&self) -> impl Iterator<Item = Point> {
        self.busy.keys().filter_map(|&stream| self.end(stream))
    }

    /// The last unfinished operation on each stream that uses the region at `address`.
    pub(crate) fn users(&self, address: Address) -> Vec<Point> {
        let last = |(&stream, queue): (&StreamId, &VecDeque<Operation>)| {
            let user = queue.iter().rfind(|operation| operation.regions.contains(&address))?;
            Some(Point { stream, serial: user.serial })
        };
        self.busy.iter().filter_map(last).collect()
    }

    pub(crate) fn reached(&self, point: Point) -> bool {
        self.head(point.stream).is_none_or(|head| head.serial > point.serial)
    }

    /// Whether the operation at `point` is the next of its stream.
    pub(crate) fn is_next(&self, point: Point) -> bool {
        self.head(point.stream).is_some_and(|head| head.serial == point.serial)
    }

    pub(crate) fn all_reached(&self, points: &[Point]) -> bool {
        points.iter().all(|&point| self.reached(point))
    }

    /// Follows waits back to what stands in the way. They only point to the past, so this ends.
    pub(crate) fn obstacle(&self, points: &[Point]) -> Option<Obstacle> {
        let mut stream = points.iter().find(|&&point| !self.reached(point))?.stream;
        loop {
            let head = self.head(stream)?;
            match (head.after.last(), &head.work) {
                (Some(point), _) => stream = point.stream,
                (None, Work::Task(_)) => return Some(Obstacle::Runnable(stream)),
                (None, Work::Hold) => return Some(Obstacle::Held(stream)),
                (None, _) => return Some(Obstacle::Running),
            }
        }
    }

    /// The streams whose next task could run now.
    pub(crate) fn runnable(&self) -> &[StreamId] {
        &self.runnable
    }

    /// The runnable task that was enqueued first.
    pub(crate) fn oldest(&self) -> Option<StreamId> {
        self.by_age.values().next().copied()
    }

    /// Takes the next task of `stream` if it can run now. [`pop`](Self::pop) must follow.
    pub(crate) fn start(&mut self, stream: StreamId) -> Option<Task> {
        self.runnable.remove(self.runnable.binary_search(&stream).ok()?);
        let head = self.busy.get_mut(&stream)?.front_mut()?;
        self.by_age.remove(&head.serial);
        let Work::Task(task) = std::mem::replace(&mut head.work, Work::Running) else {
            return None;
        };
        Some(task)
    }

    /// Finishes the first operation of `stream`.
    pub(crate) fn pop(&mut self, stream: StreamId) -> Option<Work> {
        let queue = self.busy.get_mut(&stream)?;
        let operation = queue.pop_front()?;
        if queue.is_empty() {
            self.busy.remove(&stream);
        }
        self.index(stream);
        for waiter in self.blocked.remove(&operation.serial).unwrap_or_default() {
            self.index(waiter);
        }
        Some(operation.work)
    }

    /// Finishes one operation that needs no step, if any can.
    pub(crate) fn pop_automatic(&mut self) -> Option<Work> {
        let stream = self.automatic.pop_first()?;
        self.pop(stream)
    }

    /// Turns the task that `stream` has started into a hold, in place of a [`pop`](Self::pop).
    pub(crate) fn stall(&mut self, stream: StreamId) -> Option<Point> {
        let head = self.busy.get_mut(&stream)?.front_mut()?;
        head.work = Work::Hold;
        Some(Point { stream, serial: head.serial })
    }

    /// Lifts the hold at `point`.
    pub(crate) fn release(&mut self, point: Point) {
        if let Some(queue) = self.busy.get_mut(&point.stream)
            && let Ok(position) = queue.binary_search_by_key(&point.serial, |held| held.serial)
        {
            queue[position].work = Work::Wait;
            if position == 0 {
                self.automatic.insert(point.stream);
            }
        }
    }

    pub(crate) fn release_all(&mut self) {
        let mut holds = Vec::new();
        for (&stream, queue) in &self.busy {
            let held = queue.iter().filter(|operation| matches!(operation.work, Work::Hold));
            holds.extend(held.map(|operation| Point { stream, serial: operation.serial }));
        }
        holds.into_iter().for_each(|point| self.release(point));
    }

    fn head(&self, stream: StreamId) -> Option<&Operation> {
        self.busy.get(&stream)?.front()
    }

    /// Enters the first operation of `stream`, which is in no index, where it belongs. Afterwards
    /// its list of points is empty, or ends in one that has not been reached.
    fn index(&mut self, stream: StreamId) -> Option<()> {
        let after = &self.head(stream)?.after;
        let pending = after.iter().rposition(|&point| !self.reached(point));
        let head = self.busy.get_mut(&stream)?.front_mut()?;
        head.after.truncate(pending.map_or(0, |last| last + 1));
        match (head.after.last(), &head.work) {
            (Some(point), _) => self.blocked.entry(point.serial).or_default().push(stream),
            (None, Work::Task(_)) => {
                self.by_age.insert(head.serial, stream);
                self.runnable.insert(self.runnable.partition_point(|&id| id < stream), stream);
            }
            (None, Work::Running | Work::Hold) => {}
            (None, _) => _ = self.automatic.insert(stream),
        }
        Some(())
    }
}
