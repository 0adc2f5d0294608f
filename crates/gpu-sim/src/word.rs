//! Words of pinned memory that streams write and wait for.
//!
//! A wait is a hold that lifts itself. The host can store to the word unseen, so it is read again at each
//! driver call, and every millisecond by a worker or a thread that synchronizes.
//!
//! For the checker, a wait comes after the first queued write that satisfies it, if that was queued before
//! it. A store by the host orders nothing. Processes map one word at different addresses, so a word of a
//! shared mapping goes by its file and offset.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use gpu_sys::{Address, MemoryKind, Status};

use crate::Access;
use crate::check::Clock;
use crate::execute::{Action, Verdict};
use crate::memory::{Extent, Reach};
use crate::queue::{Point, StreamId, Work};
use crate::state::{Outcome, State, require};

/// The writes that are remembered for each word. A wait for an older one is ordered after a later write,
/// which can hide a race but not invent one.
const KEPT_WRITES: usize = 64;

/// A file's inode and an offset in it, or else 0 and an address.
type Place = (u64, u64);

struct Wait {
    point: Point,
    word: Extent,
    value: u64,
}

#[derive(Default)]
pub(crate) struct Words {
    waits: Vec<Wait>,
    writes: BTreeMap<Place, VecDeque<(u32, Clock)>>,
    /// Where each pinned region starts, by its address.
    places: BTreeMap<Address, Place>,
}

impl Words {
    pub(crate) fn has_waits(&self) -> bool {
        !self.waits.is_empty()
    }

    /// The memory at `address` is no longer pinned, and other memory may be mapped there.
    pub(crate) fn forget(&mut self, address: Address) {
        self.places.remove(&address);
    }

    fn place(&mut self, word: &Extent) -> Place {
        let region = word.regions().next().unwrap_or_default();
        let (file, start) =
            *self.places.entry(region).or_insert_with(|| in_file(region).unwrap_or((0, region)));
        (file, start + (word.access.address - region))
    }
}

impl State {
    pub(crate) fn write_word(&mut self, stream: StreamId, at: Address, value: u32) -> Outcome<()> {
        let word = self.word(Access::write(at, 4))?;
        let place = self.words.place(&word);
        self.push_task(stream, Action::Word(value), vec![word], Verdict::Run);
        let clock = self.marker(stream).clock;
        let writes = self.words.writes.entry(place).or_default();
        // A count that starts again belongs to a new use of the word.
        writes.retain(|&(earlier, _)| earlier < value);
        writes.drain(..writes.len().saturating_sub(KEPT_WRITES - 1));
        writes.push_back((value, clock));
        Ok(())
    }

    pub(crate) fn wait_word(&mut self, stream: StreamId, at: Address, value: u64) -> Outcome<()> {
        let word = self.word(Access::read(at, 8))?;
        let place = self.words.place(&word);
        let mut writes = self.words.writes.get(&place).into_iter().flatten();
        if let Some((_, clock)) = writes.find(|write| u64::from(write.0) >= value)
            && let Some(checker) = &mut self.checker
        {
            checker.order.wait(stream, clock);
        }
        let point = self.enqueue(stream, Work::Hold, word.regions().collect());
        self.words.waits.push(Wait { point, word, value });
        Ok(())
    }

    /// Finishes one wait whose word has come, or whose context has failed, if there is any.
    pub(crate) fn pop_word_wait(&mut self) -> Option<Work> {
        self.words.waits.retain(|wait| !self.queues.reached(wait.point));
        let over = self.words.waits.iter().position(|Wait { point, word, value }| {
            let lost = self.health(point.stream.device).is_err() || !self.memory.still_holds(word);
            self.queues.is_next(*point) && (lost || load(word).wrapping_sub(*value) as i64 >= 0)
        })?;
        let Wait { point, word, .. } = self.words.waits.remove(over);
        self.may_touch(point.stream.device, &[word]);
        self.queues.release(point);
        self.queues.pop_automatic()
    }

    fn word(&mut self, access: Access) -> Outcome<Extent> {
        let Access { address, bytes, .. } = access;
        let pinned = self.memory.kind_of(address, bytes) == Some(MemoryKind::Pinned);
        require(pinned && address.is_multiple_of(bytes), Status::INVALID_VALUE)?;
        self.memory.translate(access, Reach::Fill).map_err(|_| Status::INVALID_VALUE)
    }
}

/// The word must be live, which the callers check under the lock.
fn half(word: &Extent, index: u64) -> &AtomicU32 {
    let start = word.spans().next().map_or(word.access.address, |span| span.start);
    let pointer = std::ptr::with_exposed_provenance_mut((start + 4 * index) as usize);
    // SAFETY: it is aligned, live host memory, which the host uses only atomically beside a stream.
    unsafe { AtomicU32::from_ptr(pointer) }
}

/// In halves, since the host may store either alone.
fn load(word: &Extent) -> u64 {
    u64::from(half(word, 0).load(SeqCst)) | u64::from(half(word, 1).load(SeqCst)) << 32
}

pub(crate) fn store(word: &Extent, value: u32) {
    half(word, 0).store(value, SeqCst);
}

/// The place of `address`, if Linux lists it in a shared mapping.
fn in_file(address: Address) -> Option<Place> {
    fn hex(text: &str) -> Option<u64> {
        u64::from_str_radix(text, 16).ok()
    }
    let maps = std::fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().take(5).collect();
        let [range, mode, offset, _, inode] = fields[..] else { return None };
        let (start, end) = range.split_once('-')?;
        let (start, end) = (hex(start)?, hex(end)?);
        let found = (start..end).contains(&address) && mode.ends_with('s');
        found.then(|| Some((inode.parse().ok()?, hex(offset)? + (address - start))))?
    })
}
