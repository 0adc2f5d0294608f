//! Memory that gives its pages to the driver and keeps its addresses.
//!
//! | File | Job |
//! |---|---|
//! | `gate` | The check that each use, allocation and replay makes |
//! | `ranges`, `host_copy` | Which bytes are saved, and the host memory that takes them |
//! | `link`, `staging`, `threads` | The copies, direct or through pinned slots |
//! | `moving` | The release and return of pages, in batches |
//! | `sleeper` | The order of a sleep and of a wake |
//! | `allocator`, `raw` | The region as an allocator, by buffer and by address |

mod allocator;
mod gate;
mod host_copy;
mod link;
mod moving;
mod ranges;
mod raw;
mod sleeper;
mod staging;
mod threads;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use gpu_core::{Device, Error, Result};

pub(crate) use self::gate::Gate;
use self::sleeper::Sleeper;
use crate::memory::stands_for_memory;
use crate::{Heap, HeapBuilder, Memory};

/// A named allocator of device memory that can *sleep*: it gives all of its pages back to the driver
/// and keeps its addresses. After the wake its buffers and the graphs that use them work as before.
///
/// While it is asleep, an allocation, a use of one of its buffers and a replay of such a graph give
/// [`Error::Asleep`]. Dropping them is fine. Clones are the same region.
///
/// ```
/// use gpu_alloc::{Contents, Error, Region};
///
/// # let device = gpu_alloc::Device::with_driver(gpu_sim::Sim::new(), 0)?;
/// let (region, stream) = (Region::new(&device, "cache")?, device.stream()?);
/// let mut cache = region.zeroed::<u8>(8 << 20, &stream)?;
/// let (step, ()) = stream.capture(|stream| cache.fill_bytes(1, stream))?;
///
/// region.sleep(Contents::Discard)?;
/// assert_eq!(region.usage()?.held, 0);
/// assert!(matches!(step.replay(), Err(Error::Asleep { .. })));
///
/// region.wake()?;
/// step.replay()?;
/// # Ok::<(), Error>(())
/// ```
///
/// It has a [`Heap`] of its own, and takes adaptors as any allocator does. It serves buffers only: raw
/// blocks are refused, and so are caches that stand over it.
#[derive(Clone)]
pub struct Region {
    memory: Memory,
    sleeper: Arc<Sleeper>,
}

stands_for_memory!(Region);

/// What a [sleep](Region::sleep) does with the bytes of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They are copied to host memory, which the wake frees.
    Keep,
    /// They are dropped, and the buffers wake as zeros. Only the pools of graphs are kept, since a
    /// replay may rely on what lies there.
    Discard,
    /// As `Keep`, for contents that do not change, such as weights. The host copy is pinned and outlasts
    /// the wake, so the next sleep of this kind copies nothing. If anything has been written or allocated in
    /// between, that sleep copies again.
    Unchanged,
}

impl Region {
    /// An empty region, within `GPURT_MEMORY_LIMIT` if that is set. `name` appears in its errors. It
    /// needs a device with virtual memory.
    pub fn new(device: &Device, name: &str) -> Result<Self> {
        Self::on(Heap::builder(device), name)
    }

    /// As [`new`](Self::new), on a heap with these choices.
    #[doc(hidden)]
    pub fn on(heap: HeapBuilder, name: &str) -> Result<Self> {
        let (heap, gate) = (heap.build()?, Gate::new(name));
        let handle = heap.handle().clone();
        let space = handle.space()?.ok_or(Error::Unsupported {
            device: heap.device().ordinal(),
            feature: "regions, which need virtual memory and no GPURT_SLABS",
        })?;
        handle.put_behind(gate.clone());
        let sleeper = Arc::new(Sleeper::new(handle, space, gate.clone())?);
        Ok(Self { memory: heap.adapted(sleeper.clone()).behind(gate), sleeper })
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.sleeper.gate.name
    }

    /// Whether uses are refused, as they are from the start of a sleep until the end of the wake.
    pub fn is_asleep(&self) -> bool {
        self.sleeper.gate.is_closed()
    }

    /// The bytes of host memory that hold its contents, as of the last sleep, wake or trim.
    pub fn host_bytes(&self) -> usize {
        self.sleeper.host_bytes.load(SeqCst)
    }

    /// Blocks until the work on every device in use has run, and gives all pages back to the driver.
    /// It does nothing to a region that is asleep, and is refused during a graph capture on the device.
    ///
    /// Another thread may have declared a use and not yet queued its work. That is waited for, but after
    /// two seconds the sleep gives [`Error::RegionInUse`], as it does for an [`Access`](crate::Access)
    /// that the caller still has.
    ///
    /// After a failure the region is awake, with all that was to be kept. If it cannot wake either, it is
    /// asleep and whole.
    pub fn sleep(&self, contents: Contents) -> Result<()> {
        self.sleeper.begin_sleep()?.sleep(contents)
    }

    /// Maps new pages at the old addresses, and blocks until the contents are back. It does nothing to a
    /// region that is awake.
    ///
    /// If the device is full, it waits for the regions that are falling asleep, and trims the caches. After
    /// a failure, such as [`Error::OutOfMemory`], the region is asleep and whole, and can be woken later.
    pub fn wake(&self) -> Result<()> {
        self.sleeper.wake()
    }

    /// Puts this region to sleep while `other` wakes, so that both directions of the link are busy. The
    /// device needs room for only the larger of the two. After a failure, either may have succeeded.
    pub fn swap(&self, contents: Contents, other: &Self) -> Result<()> {
        thread::scope(|scope| {
            let falling = self.sleeper.begin_sleep()?;
            let name = "gpu-alloc-wake";
            let waker = thread::Builder::new().name(name.to_owned());
            let waking = waker.spawn_scoped(scope, || other.wake());
            let waking = waking.map_err(|error| Error::Thread { name, error: Arc::new(error) })?;
            let slept = falling.sleep(contents);
            slept.and(waking.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}
