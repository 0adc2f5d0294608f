//! The messages of one direction, in a ring of shared words.
//!
//! A message is its signal, the count that the signal will reach, the two halves of its tag, the number of
//! its blocks, and those. A socket would do as well until it was full, and then two senders could wait for
//! each other. This ring has room for every block, and needs no system call while the receiver is awake.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags, Timespec};

use super::control::{Outlet, SIGNALS};
use crate::{Error, Result};

const HEADER: u32 = 5;
/// A receiver looks for this long before it sleeps, since waking it takes about as long.
const SPIN: Duration = Duration::from_micros(100);

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Message {
    pub(super) signal: usize,
    pub(super) count: u32,
    pub(super) tag: u64,
    pub(super) blocks: Vec<usize>,
}

/// One end of the ring, with the last count of each signal that has passed it.
pub(super) struct Cursor {
    pub(super) position: u32,
    counts: Vec<u32>,
    /// Where a sender starts to look for a free signal.
    next_signal: usize,
}

impl Cursor {
    pub(super) fn new() -> Self {
        Self { position: 0, counts: vec![0; SIGNALS], next_signal: 0 }
    }

    /// A signal whose last write has run, and its next count. If two writes of one signal were queued on
    /// different streams, the later could end the wait for the earlier.
    pub(super) fn free_signal(&self, outlet: Outlet<'_>) -> Option<(usize, u32)> {
        (0..SIGNALS).map(|step| (self.next_signal + step) % SIGNALS).find_map(|signal| {
            let last = self.counts[signal];
            let next = last.checked_add(1).filter(|_| outlet.count(signal).load(SeqCst) == last);
            next.map(|next| (signal, next))
        })
    }

    pub(super) fn post(&mut self, outlet: Outlet<'_>, message: &Message) {
        let Message { signal, count, tag, blocks } = message;
        let header = [*signal as u32, *count, *tag as u32, (tag >> 32) as u32, blocks.len() as u32];
        let words = header.into_iter().chain(blocks.iter().map(|&block| block as u32));
        for (offset, word) in (0..).zip(words) {
            outlet.queue[self.index(outlet, offset)].store(word, Relaxed);
        }
        self.pass(message);
        outlet.posted.store(self.position, SeqCst);
        if outlet.sleepers.load(SeqCst) != 0 {
            _ = futex::wake(outlet.posted, Flags::empty(), i32::MAX as u32);
        }
    }

    /// The next message, which stays the next until it is [passed](Self::pass).
    pub(super) fn peek(&self, outlet: Outlet<'_>) -> Result<Option<Message>> {
        let unread = outlet.posted.load(SeqCst).wrapping_sub(self.position);
        if unread == 0 {
            return Ok(None);
        }
        let word = |offset| outlet.queue[self.index(outlet, offset)].load(Relaxed);
        let [signal, count, low, high, blocks] = [0, 1, 2, 3, 4].map(word);
        let fits = blocks > 0 && blocks <= unread.saturating_sub(HEADER);
        if !fits || unread as usize > outlet.queue.len() {
            return Err(Error::malformed(format!("it has {blocks} blocks in {unread} words")));
        }
        let signal = signal as usize;
        if self.counts.get(signal).and_then(|last| last.checked_add(1)) != Some(count) {
            return Err(Error::malformed(format!("signal {signal} cannot count {count} next")));
        }
        let blocks = (0..blocks).map(|at| word(HEADER + at) as usize).collect();
        Ok(Some(Message { signal, count, tag: u64::from(low) | u64::from(high) << 32, blocks }))
    }

    pub(super) fn pass(&mut self, message: &Message) {
        self.position = self.position.wrapping_add(HEADER + message.blocks.len() as u32);
        self.counts[message.signal] = message.count;
        self.next_signal = message.signal + 1;
    }

    fn index(&self, outlet: Outlet<'_>, offset: u32) -> usize {
        self.position.wrapping_add(offset) as usize % outlet.queue.len()
    }
}

/// Blocks for up to `wait`, until something has been posted past `position`.
pub(super) fn wait_past(outlet: Outlet<'_>, position: u32, wait: Duration) {
    let start = Instant::now();
    while start.elapsed() < wait.min(SPIN) {
        if outlet.posted.load(Relaxed) != position {
            return;
        }
        std::hint::spin_loop();
    }
    if let Some(left) = wait.checked_sub(SPIN).and_then(|left| Timespec::try_from(left).ok()) {
        outlet.sleepers.fetch_add(1, SeqCst);
        _ = futex::wait(outlet.posted, Flags::empty(), position, Some(&left));
        outlet.sleepers.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::super::control::{Control, Side};
    use super::*;

    const BLOCKS: usize = 5;

    fn control() -> Control {
        Control::map(&Control::file(BLOCKS).unwrap(), BLOCKS).unwrap()
    }

    fn post(sender: &mut Cursor, outlet: Outlet<'_>, tag: u64, blocks: Vec<usize>) -> Message {
        let (signal, count) = sender.free_signal(outlet).unwrap();
        let message = Message { signal, count, tag, blocks };
        sender.post(outlet, &message);
        message
    }

    #[test]
    fn the_ring_holds_every_block_and_its_positions_wrap() {
        let (control, mut random) = (control(), fastrand::Rng::with_seed(1));
        let (outlet, mut sender, mut receiver) =
            (control.outlet(Side::Caller), Cursor::new(), Cursor::new());
        (sender.position, receiver.position) = (u32::MAX - 100, u32::MAX - 100);
        for _ in 0..2 * SIGNALS / BLOCKS {
            let one = |block| post(&mut sender, outlet, random.u64(..), vec![block]);
            for message in Vec::from_iter((0..BLOCKS).map(one)) {
                assert_eq!(receiver.peek(outlet).unwrap().as_ref(), Some(&message));
                receiver.pass(&message);
                outlet.count(message.signal).store(message.count, SeqCst);
            }
            assert_eq!(receiver.peek(outlet).unwrap(), None);
        }
    }

    #[test]
    fn a_signal_is_not_used_again_before_its_write_has_run() {
        let (control, mut sender) = (control(), Cursor::new());
        let outlet = control.outlet(Side::Caller);
        (0..SIGNALS).for_each(|_| _ = post(&mut sender, outlet, 0, vec![0]));
        assert_eq!(sender.free_signal(outlet), None);
        outlet.count(7).store(1, SeqCst);
        assert_eq!(sender.free_signal(outlet), Some((7, 2)));
    }

    #[test]
    fn damaged_words_give_an_error_or_a_message_within_bounds() {
        let (control, mut random) = (control(), fastrand::Rng::with_seed(2));
        let (outlet, mut outcomes) = (control.outlet(Side::Caller), [0; 2]);
        for _ in 0..5000 {
            post(&mut Cursor::new(), outlet, 3, vec![1, 2]);
            let value = [random.u32(..), random.u32(..40), u32::MAX][random.usize(..3)];
            outlet.queue[..7].get(random.usize(..8)).unwrap_or(outlet.posted).store(value, SeqCst);
            match Cursor::new().peek(outlet) {
                Ok(Some(Message { signal, count, blocks, .. })) => {
                    assert!(signal < SIGNALS && count == 1 && (1..=2).contains(&blocks.len()));
                    outcomes[0] += 1;
                }
                Ok(None) => {}
                Err(error) => {
                    assert!(matches!(error, Error::Malformed { .. }), "{error}");
                    outcomes[1] += 1;
                }
            }
        }
        assert!(outcomes.iter().all(|&count| count > 1000), "{outcomes:?}");
    }
}
