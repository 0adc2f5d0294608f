//! When the watcher queries an event again, and how it passes the time until then.
//!
//! A task is late by half the interval between queries on average, so the interval is short and grows
//! with the wait. Linux can sleep for such intervals. Some sandboxes round every sleep up to a
//! millisecond, so the watcher times its sleeps, and polls through short waits where they are coarse.
//! A program's steps tend to be equally long, so it also polls around the time that the last wait took.

use std::time::{Duration, Instant};

const SHORTEST: Duration = Duration::from_micros(20);
const LONGEST: Duration = Duration::from_millis(1);
/// The interval is the time waited over this.
const DIVISOR: u32 = 256;
/// The interval is at least this for each event, up to the second figure, since queries take the driver's lock
/// from the threads that launch work.
const PER_EVENT: Duration = Duration::from_micros(10);
const LONGEST_AMONG_MANY: Duration = Duration::from_millis(20);

/// A sleep is coarse if it ends this long after its time.
const COARSE: Duration = Duration::from_micros(40);
/// Only a wait up to this long is worth a core.
const POLLED: Duration = Duration::from_millis(25);
/// While it polls, it sleeps once in this time, to learn whether sleeps are still coarse.
const RETRY: Duration = Duration::from_millis(250);
/// The most that the count of coarse sleeps can be. From half of it, sleeps count as coarse.
const MOST_DOUBT: u8 = 6;

/// The time until the next query of an event that has been awaited for `waited`, among `events`.
pub(super) fn interval(waited: Duration, events: usize) -> Duration {
    let shared = PER_EVENT.saturating_mul(events.try_into().unwrap_or(u32::MAX));
    (waited / DIVISOR).clamp(SHORTEST, LONGEST).max(shared.min(LONGEST_AMONG_MANY))
}

/// Whether a wait is about to end if it is as long as the `last`.
pub(super) fn is_near_end(waited: Duration, last: Duration) -> bool {
    last < POLLED && waited.abs_diff(last) < SHORTEST + last / 64
}

/// How exact the recent sleeps have been.
pub(super) struct Sleeps {
    /// Raised by each coarse sleep, and lowered by each exact one.
    doubt: u8,
    last: Option<Instant>,
}

impl Sleeps {
    pub(super) const fn new() -> Self {
        Self { doubt: 0, last: None }
    }

    /// Notes a sleep that should have ended at `due`.
    pub(super) fn note(&mut self, due: Instant, ended: Instant) {
        self.doubt = match ended.saturating_duration_since(due) > COARSE {
            true => (self.doubt + 1).min(MOST_DOUBT),
            false => self.doubt.saturating_sub(1),
        };
        self.last = Some(ended);
    }

    /// Whether to poll rather than sleep, if the newest wait began at `newest`.
    pub(super) fn should_poll(&self, now: Instant, newest: Instant) -> bool {
        self.doubt >= MOST_DOUBT / 2
            && now.saturating_duration_since(newest) < POLLED
            && self.last.is_some_and(|last| now.saturating_duration_since(last) < RETRY)
    }
}

/// Linux lets a thread's sleeps end 50 µs late, unless it is told otherwise.
pub(super) fn ask_for_exact_sleeps() {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes a number and changes only this thread. A refusal shows as coarse sleeps.
    unsafe {
        libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong)
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn the_interval_grows_with_the_wait_and_with_the_events() {
        let cases = [(0, 1), (5, 1), (64, 1), (10_000, 1), (0, 64), (0, usize::MAX)];
        let micros = cases.map(|(waited, events)| interval(MS * waited, events).as_micros());
        assert_eq!(micros, [20, 20, 250, 1000, 640, 20_000]);
    }

    #[test]
    fn only_a_small_part_of_a_short_wait_is_near_its_end() {
        let near = |last: Duration| {
            (0..100_000).filter(|&at| is_near_end(Duration::from_micros(at), last)).count()
        };
        assert!(is_near_end(5 * MS, 5 * MS));
        assert_eq!([near(MS), near(5 * MS), near(POLLED)], [71, 197, 0]);
    }

    #[test]
    fn it_polls_only_in_short_waits_and_while_sleeps_are_coarse() {
        let (mut sleeps, start) = (Sleeps::new(), Instant::now());
        for _ in 0..10 {
            sleeps.note(start - MS, start);
            sleeps.note(start, start);
            assert!(!sleeps.should_poll(start, start), "a late sleep now and then is noise");
        }
        (0..10).for_each(|_| sleeps.note(start - MS, start));
        assert!(sleeps.should_poll(start + 5 * MS, start));
        assert!(!sleeps.should_poll(start + POLLED, start));
        assert!(!sleeps.should_poll(start + RETRY, start + RETRY));
        (0..4).for_each(|_| sleeps.note(start, start));
        assert!(!sleeps.should_poll(start, start));
    }
}
