//! Moving pageable memory at the speed of pinned memory.
//!
//! A transfer is cut into *chunks*, each of which takes a lease on part of the pinned [`Ring`] and
//! one copy on the stream. The [`Crew`] fills or empties a chunk in *pieces*, several threads at a
//! time. Only the calling thread talks to the driver.

mod crew;
mod memcpy;
mod pipeline;
mod ring;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

pub(crate) use crew::{Crew, Piece};
pub(crate) use memcpy::{Store, memcpy};
pub(crate) use pipeline::Chunk;
pub(crate) use ring::{Lease, Ring};

/// Nothing that can panic runs under these locks.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for something that usually takes microseconds, and may be a slow disk.
#[derive(Default)]
struct Backoff(Option<Instant>);

impl Backoff {
    fn pause(&mut self) {
        match self.0.get_or_insert_with(Instant::now).elapsed().as_micros() {
            ..20 => std::hint::spin_loop(),
            20..1000 => thread::yield_now(),
            _ => thread::sleep(Duration::from_micros(50)),
        }
    }

    fn waited(&self) -> Duration {
        self.0.map_or(Duration::ZERO, |start| start.elapsed())
    }
}
