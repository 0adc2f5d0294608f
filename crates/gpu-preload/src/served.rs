//! One device's heap, and the blocks that the program has from it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use gpu_alloc::{Heap, RawHeap, open_mappings};
use gpu_core::internal::lock;
use gpu_core::sys::{Address, Cuda, Version};
use gpu_core::{Device, Limit, Result};

use crate::real::{self, Handle};
use crate::report::Peaks;

/// As the driver's pool aligns. A texture over linear memory needs as much.
const ALIGNMENT: usize = 512;

pub(crate) struct Served {
    pub(crate) raw: RawHeap,
    heap: Heap,
    pub(crate) device: Device,
    /// The device's primary context.
    pub(crate) context: Handle,
    /// The device's default pool, which the heap stands in for.
    pub(crate) pool: Handle,
    pub(crate) limit: Option<usize>,
    /// The context has been reset, and with it went the heap's events. Only the books may be used.
    is_retired: AtomicBool,
    books: Mutex<Books>,
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) address: Address,
    pub(crate) bytes: usize,
    /// The [identity](real::Passed::identity) of the stream that it was allocated on.
    pub(crate) home: usize,
    /// The id of the capture that it was allocated in.
    pub(crate) capture: Option<u64>,
    /// Unique in the process, and far above the driver's own buffer ids.
    pub(crate) id: u64,
}

#[derive(Default)]
pub(crate) struct Books {
    blocks: BTreeMap<Address, Block>,
    pub(crate) live: usize,
    /// The most that has been live, since the program last reset that figure.
    pub(crate) live_high: usize,
    /// The most that has been seen held since the program last reset that figure, and the heap's own
    /// peak at that time.
    held_high: (usize, usize),
    peaks: Peaks,
}

impl Books {
    pub(crate) fn add(
        &mut self,
        address: Address,
        bytes: usize,
        home: usize,
        capture: Option<u64>,
    ) {
        static IDS: AtomicU64 = AtomicU64::new(1 << 62);
        self.put_back(Block { address, bytes, home, capture, id: IDS.fetch_add(1, Relaxed) });
        self.live_high = self.live_high.max(self.live);
        self.peaks.live = self.peaks.live.max(self.live);
        self.peaks.allocations += 1;
    }

    pub(crate) fn put_back(&mut self, block: Block) {
        self.live += block.bytes;
        self.blocks.insert(block.address, block);
    }

    pub(crate) fn remove(&mut self, address: Address) -> Option<Block> {
        self.blocks.remove(&address).inspect(|block| self.live -= block.bytes)
    }

    /// The block that `address` lies in.
    pub(crate) fn around(&self, address: Address) -> Option<Block> {
        let (_, block) = self.blocks.range(..=address).next_back()?;
        (address - block.address < block.bytes as u64).then_some(*block)
    }
}

/// A `Cuda` for one heap, since one that has seen a context before a reset is of no use after it.
pub(crate) fn load_driver() -> Result<Arc<Cuda>> {
    let file = OsStr::from_bytes(real::file().unwrap_or_default().to_bytes());
    // SAFETY: the file is the driver that the program itself is using.
    Ok(unsafe { Cuda::load_from(&[file]) }?)
}

impl Served {
    /// Makes the heap of a device whose primary context is `context`, and retains that once.
    pub(crate) fn new(driver: Arc<Cuda>, ordinal: u32, context: Handle) -> Result<Self> {
        let device = Device::with_driver(driver, ordinal)?;
        let limit = Limit::from_environment()?.map(|limit| limit.bytes);
        device.raw_context()?;
        // The driver cannot copy between the mapped pages of two devices that no link joins.
        let slabs = (0..device.driver()?.device_count())
            .any(|other| other != ordinal && !is_linked(&device, other));
        let heap = Heap::builder(&device).alignment(ALIGNMENT).slabs(slabs).build();
        let heap = heap.inspect_err(|_| release_context(ordinal))?;
        let mut pool = 0;
        // SAFETY: it only writes the result. A device without pools leaves that null.
        let _ = unsafe { real::cuDeviceGetDefaultMemPool(&mut pool, ordinal as _) };
        let (raw, is_retired, books) = (RawHeap::new(&heap), false.into(), Mutex::default());
        Ok(Self { raw, heap, device, context, pool, limit, is_retired, books })
    }

    pub(crate) fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.books)
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    /// Gives back what it can of a heap that must outlive its context, and never calls the driver again.
    pub(crate) fn retire(&self) {
        let _ = self.raw.release_all();
        self.is_retired.store(true, Relaxed);
        self.retained().into_iter().for_each(release_context);
    }

    /// Frees the heap and the staging memory, and lets go of the contexts.
    pub(crate) fn close(self) {
        let retained = self.retained();
        drop(self);
        retained.into_iter().for_each(release_context);
    }

    /// The devices whose active contexts the heap's `Cuda` has retained, each once. It does that at a
    /// context's first use, so this uses them all.
    fn retained(&self) -> Vec<u32> {
        let others = self.others_in_use().filter(|other| other.raw_context().is_ok());
        others.map(|other| other.ordinal()).chain([self.device.ordinal()]).collect()
    }

    /// Waits for the work on all free memory and gives that back, unless a capture forbids it.
    pub(crate) fn release_all(&self) {
        if !crate::graphs::any_open() {
            let _relaxed = real::Relaxed::begin();
            let _ = self.raw.release_all();
        }
    }

    pub(crate) fn held(&self) -> usize {
        self.raw.holdings().map_or(0, |holdings| holdings.small + holdings.large)
    }

    pub(crate) fn peaks(&self) -> Peaks {
        let held = self.heap.heap_statistics().map_or(0, |figures| figures.peak_held);
        Peaks { held, ..self.books().peaks }
    }

    /// The most that has been held since [`reset_held_high`](Self::reset_held_high).
    pub(crate) fn held_high(&self) -> usize {
        let (held, peak) = (self.held(), self.peaks().held);
        let (high, peak_at_reset) = &mut self.books().held_high;
        *high = (*high).max(if peak > *peak_at_reset { peak } else { held });
        *high
    }

    pub(crate) fn reset_held_high(&self) {
        let peak = self.peaks().held;
        self.books().held_high = (0, peak);
    }

    /// Gives free memory back until `keep` bytes are held, as far as its work has run.
    pub(crate) fn trim_to(&self, keep: usize) {
        let excess = self.held().saturating_sub(keep);
        if excess == 0 {
            return;
        }
        let _relaxed = real::Relaxed::begin();
        self.held_high();
        // Slabs cannot be released without waiting, and an older driver cannot say what has run.
        let must_wait =
            self.device.properties().driver_version < Version::new(12, 5) || !self.uses_pages();
        // After a failure the memory stays, and the figures say so.
        let _ = match must_wait && !crate::graphs::any_open() {
            true => self.heap.trim_by(excess),
            false => self.raw.release_finished(excess),
        };
    }

    pub(crate) fn uses_pages(&self) -> bool {
        self.heap.heap_statistics().is_ok_and(|figures| figures.uses_pages)
    }

    /// Lets each linked device that the program is using reach the heap. The driver's peer access does
    /// not cover mapped pages.
    pub(crate) fn open_to_peers(&self) {
        for user in self.others_in_use().filter(|user| is_linked(&self.device, user.ordinal())) {
            // If it fails, so does the program's own use of the memory there, with the driver's status.
            let _ = open_mappings(&user, &self.device);
        }
    }

    /// The other devices whose primary contexts are active.
    fn others_in_use(&self) -> impl Iterator<Item = Device> {
        self.device.driver().into_iter().flat_map(move |driver| {
            (0..driver.device_count())
                .filter(move |&other| other != self.device.ordinal())
                .filter(move |&other| driver.context_is_active(other).unwrap_or(false))
                .filter_map(move |other| self.device.sibling(other).ok())
        })
    }
}

fn is_linked(device: &Device, other: u32) -> bool {
    let reaches = |from, to| device.driver().is_ok_and(|it| it.peer_possible(from, to) == Ok(true));
    reaches(device.ordinal(), other) && reaches(other, device.ordinal())
}

fn release_context(ordinal: u32) {
    // SAFETY: a heap's `Cuda` has retained it, and that makes no further call.
    let _ = unsafe { real::cuDevicePrimaryCtxRelease_v2(ordinal as _) };
}
