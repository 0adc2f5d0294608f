//! Copies between the device and a host copy that is not pinned.
//!
//! Pinning memory for one trip costs more than the trip, and so does unpinning it. Both also hold up other
//! threads' launches. So such a copy goes through a few small pinned slots. Each thread has two, so that the
//! host's part of one chunk overlaps the device's part of another.

use std::sync::Mutex;
use std::thread;

use gpu_core::internal::{RelaxedMode, lock, or_leak};
use gpu_core::sys::{Address, MemoryKind};
use gpu_core::{Device, Result, Stream};
use gpu_event::Event;

use super::threads::spawn;
use crate::host::{Cores, StoreKind, memcpy, useful_threads};
use crate::source::DirectAllocation;

/// The size of a slot, and of a huge page.
const CHUNK: usize = 2 << 20;
/// Fewer bytes than this are not worth a thread.
const SHARE: u64 = 8 << 20;

/// Bytes on the device, and their place on the host.
#[derive(Clone, Copy)]
pub(super) struct Move {
    pub(super) on_device: Address,
    pub(super) on_host: Address,
    pub(super) len: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    ToHost,
    ToDevice,
}

/// The slots. They stay for the next time, since freeing them waits for the device.
pub(super) struct Staging {
    device: Device,
    memory: Option<DirectAllocation>,
    threads: usize,
    near: Option<Cores>,
}

impl Move {
    /// Queues it, for a host end that is pinned.
    ///
    /// # Safety
    ///
    /// Both ends must stay valid until it has run, and nothing else may use them.
    pub(super) unsafe fn queue(self, direction: Direction, stream: &Stream) -> Result<()> {
        let (to, from) = match direction {
            Direction::ToHost => (self.on_host, self.on_device),
            Direction::ToDevice => (self.on_device, self.on_host),
        };
        let (device, raw) = (stream.device(), stream.raw_internal());
        // SAFETY: as the caller promises.
        Ok(unsafe { device.driver()?.copy(device.ordinal(), to, from, self.len, raw) }?)
    }

    /// Cut at the host's huge pages, so that two threads seldom fault on the same one.
    fn chunks(mut self) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let len = self.len.min(CHUNK - self.on_host as usize % CHUNK);
            let chunk = Self { len, ..self };
            self.on_device += len as Address;
            self.on_host += len as Address;
            self.len -= len;
            (len > 0).then_some(chunk)
        })
    }
}

impl Staging {
    /// Enough for moving `bytes`.
    pub(super) fn new(device: &Device, bytes: u64) -> Result<Self> {
        let near = Cores::near(device);
        let threads = Self::threads_for(bytes, near.as_ref());
        let memory = Some(DirectAllocation::new(device, MemoryKind::Pinned, 2 * threads * CHUNK)?);
        Ok(Self { device: device.clone(), memory, threads, near })
    }

    pub(super) fn is_enough_for(&self, bytes: u64) -> bool {
        self.threads >= Self::threads_for(bytes, self.near.as_ref())
    }

    fn threads_for(bytes: u64, near: Option<&Cores>) -> usize {
        (bytes.div_ceil(SHARE) as usize).clamp(1, useful_threads(near))
    }

    /// Makes `moves` after the work on `stream`, and blocks until they have ended.
    ///
    /// # Safety
    ///
    /// Their ends must be valid and apart, and nothing else may use them. After a failure, `stream` must be
    /// waited for before they or the slots are used or freed.
    pub(super) unsafe fn run(
        &mut self,
        moves: &[Move],
        direction: Direction,
        stream: &Stream,
    ) -> Result<()> {
        let Some(first) = self.memory.as_ref().map(DirectAllocation::address) else {
            return Ok(());
        };
        let chunks = Vec::from_iter(moves.iter().flat_map(|one| one.chunks()));
        let threads = self.threads.min(chunks.len());
        let (chunks, outcome) = (Mutex::new(chunks.into_iter()), Mutex::new(Ok(())));
        let work = |thread: usize| {
            let slots = [0, 1].map(|slot| first + ((2 * thread + slot) * CHUNK) as Address);
            let wanted = std::iter::from_fn(|| lock(&chunks).next());
            // SAFETY: the chunks and the slots are this thread's alone.
            if let Err(error) = unsafe { pass(wanted, slots, direction, stream) } {
                lock(&chunks).by_ref().for_each(drop);
                *lock(&outcome) = Err(error);
            }
        };
        let near = self.near.as_ref();
        thread::scope(|scope| {
            for thread in 1..threads {
                spawn(scope, &self.device, move || {
                    near.into_iter().for_each(Cores::confine_this_thread);
                    work(thread);
                });
            }
            work(0);
        });
        lock(&outcome).clone()
    }
}

/// Moves `chunks` through the two `slots` by turns, and blocks until they have arrived.
///
/// # Safety
///
/// As for [`Staging::run`], and nothing else may use the slots.
unsafe fn pass(
    chunks: impl Iterator<Item = Move>,
    slots: [Address; 2],
    direction: Direction,
    stream: &Stream,
) -> Result<()> {
    let finish = |(chunk, slot, copied): (Move, Address, Event)| {
        copied.synchronize().map(|()| {
            if direction == Direction::ToHost {
                // A new page has just been cleared by the system, and so is in the cache.
                // SAFETY: as the caller promises, and the slot's copy has ended.
                unsafe { memcpy(chunk.on_host, slot, chunk.len, StoreKind::Cached) };
            }
        })
    };
    let mut previous = None;
    for (chunk, slot) in chunks.zip(slots.into_iter().cycle()) {
        // SAFETY: as the caller promises, and the last chunk in this slot was finished a round ago.
        unsafe {
            if direction == Direction::ToDevice {
                memcpy(slot, chunk.on_host, chunk.len, StoreKind::Streaming);
            }
            Move { on_host: slot, ..chunk }.queue(direction, stream)?;
        }
        let mut copied = Event::new();
        copied.record(stream)?;
        previous.replace((chunk, slot, copied)).map_or(Ok(()), finish)?;
    }
    previous.map_or(Ok(()), finish)
}

impl Drop for Staging {
    fn drop(&mut self) {
        let (Some(mut memory), device) = (self.memory.take(), self.device.clone()) else { return };
        let free = move || {
            // A capture in global mode forbids the free, whichever device it is on.
            let _relaxed = RelaxedMode::new(&device);
            // SAFETY: whoever ran copies through the slots has waited for them.
            or_leak("a region's staging", || unsafe { memory.free(&device) });
        };
        // This fails only in a forked child, which frees nothing.
        let _ = self.device.between_captures(free);
    }
}
