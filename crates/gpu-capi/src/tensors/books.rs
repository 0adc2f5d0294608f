//! What is known of every tensor's block, on all devices.

use std::ffi::c_int;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use gpu_alloc::{Address, Limit, RawHoldings, RawStream};

use super::figures::Figures;
use super::segments::Segment;
use crate::heaps::LIMIT_STEP;
use crate::regions::Part;

/// The region that a block is in, or none for the device's heap.
pub(super) type InRegion = Option<&'static Part>;

#[derive(Clone)]
pub(super) struct Block {
    pub(super) device: c_int,
    pub(super) stream: RawStream,
    /// The stream lives for good.
    pub(super) pooled: bool,
    pub(super) requested: usize,
    /// The other streams that have been recorded on it.
    pub(super) users: Vec<RawStream>,
    pub(super) region: InRegion,
    /// It is in the statistics, which leave out what is asleep.
    pub(super) counted: bool,
}

#[derive(Default)]
pub(super) struct DeviceBooks {
    pub(super) figures: Figures,
    /// The most that the heap, the regions and the framework's own allocator may hold together.
    pub(super) limit: Option<usize>,
    /// The streams that each heap has adopted.
    pub(super) adopted: Vec<(InRegion, RawStream)>,
    /// The pairs of an owner and a reader that each heap has been told of.
    pub(super) readers: Vec<(InRegion, RawStream, RawStream)>,
    /// As they were last reported, in address order.
    pub(super) segments: Vec<Segment>,
}

#[derive(Default)]
pub(super) struct Books {
    pub(super) blocks: HashMap<Address, Block>,
    /// Freed during a pause, and still live in the heap.
    pub(super) deferred: Vec<(Address, Block)>,
    devices: Vec<DeviceBooks>,
}

/// The books are never held through a call that can wait for the device.
pub(super) fn books() -> MutexGuard<'static, Books> {
    static BOOKS: LazyLock<Mutex<Books>> = LazyLock::new(Mutex::default);
    BOOKS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl DeviceBooks {
    /// What the limit leaves to the heap and the regions together. It is rounded down, since a heap rounds
    /// its limit up and PyTorch never passes its own.
    pub(super) fn room(&self) -> Option<usize> {
        let left = self.limit?.saturating_sub(self.figures.reserved_beside());
        Some(left - left % LIMIT_STEP)
    }
}

/// What the memory fraction leaves to the heap and the regions of `device` together.
pub(crate) fn fraction_limit(device: c_int) -> Option<Limit> {
    books().of(device).room().map(Limit::new)
}

/// Notes what the regions of `device` hold together.
pub(crate) fn note_regions(device: c_int, held: RawHoldings) {
    books().of(device).figures.note_regions(held);
}

/// Counts the tensors of `part` as freed if it has fallen asleep, and as allocated if it has woken.
pub(crate) fn recount(part: &'static Part) {
    let mut books = books();
    let (awake, mut changed) = (!part.region.is_asleep(), Vec::new());
    for block in books.blocks.values_mut().filter(|block| block.region == Some(part)) {
        if std::mem::replace(&mut block.counted, awake) != awake {
            changed.push(block.requested);
        }
    }
    let note = if awake { Figures::note_allocation } else { Figures::note_free };
    changed.into_iter().for_each(|requested| note(&mut books.of(part.device).figures, requested));
}

impl Books {
    /// `device` must have passed [`check_number`](crate::heaps::check_number).
    pub(super) fn of(&mut self, device: c_int) -> &mut DeviceBooks {
        let index = device as usize;
        if index >= self.devices.len() {
            self.devices.resize_with(index + 1, DeviceBooks::default);
        }
        &mut self.devices[index]
    }
}
