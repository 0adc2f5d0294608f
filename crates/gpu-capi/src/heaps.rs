//! The process's heaps, one for each device.

use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};

use gpu_alloc::{Device, Error, Heap, RawHeap, RawStream, allow_peer_access};

use crate::GpurtStatistics;
use crate::failure::Failure;

/// More devices than any one machine has.
pub(crate) const MOST_DEVICES: usize = 128;

/// As with PyTorch's and CuPy's allocators. A texture over linear memory needs as much.
pub(crate) const ALIGNMENT: usize = 512;

/// A heap rounds its limit up to a multiple of this, its smallest page.
pub(crate) const LIMIT_STEP: usize = 2 << 20;

/// Never dropped: callers free during exit, in an order that nobody controls.
static HEAPS: [OnceLock<Box<DeviceHeap>>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();

pub(crate) struct DeviceHeap {
    pub(crate) raw: RawHeap,
    pub(crate) heap: Heap,
    bad_frees: AtomicU64,
}

/// For a Rust program that links this crate: makes device numbers mean `devices`, such as the
/// simulator's, rather than CUDA's. It affects heaps not yet made, and says whether it was the first.
pub fn use_devices(devices: Vec<Device>) -> bool {
    DEVICES.set(devices).is_ok()
}

#[inline(always)]
pub(crate) fn heap(device: c_int) -> Result<&'static DeviceHeap, Failure> {
    match existing_heap(device) {
        Some(heap) => Ok(heap),
        None => create(device),
    }
}

/// The heap of `device`, if it has been made.
#[inline(always)]
pub(crate) fn existing_heap(device: c_int) -> Option<&'static DeviceHeap> {
    HEAPS.get(device as usize).and_then(OnceLock::get).map(Box::as_ref)
}

/// Refuses a number that no device can have. It does not start CUDA.
pub(crate) fn check_number(device: c_int) -> Result<(), Failure> {
    HEAPS.get(device as usize).map(drop).ok_or(Failure::NoDevice(device))
}

/// The heaps made so far.
fn existing() -> impl Iterator<Item = &'static DeviceHeap> {
    HEAPS.iter().filter_map(|slot| slot.get().map(Box::as_ref))
}

/// The device of `number`. It is kept for good, and with it the staging memory of its copies.
pub(crate) fn device(number: c_int) -> Result<&'static Device, Failure> {
    static OPENED: [OnceLock<Device>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
    if let Some(devices) = DEVICES.get() {
        return devices.get(number as usize).ok_or(Failure::NoDevice(number));
    }
    let slot = OPENED.get(number as usize).ok_or(Failure::NoDevice(number))?;
    match slot.get() {
        Some(device) => Ok(device),
        None => Ok(Device::open(number as u32).map(|device| slot.get_or_init(|| device))?),
    }
}

#[cold]
fn create(number: c_int) -> Result<&'static DeviceHeap, Failure> {
    let slot = HEAPS.get(number as usize).ok_or(Failure::NoDevice(number))?;
    let device = device(number)?.clone();
    // A heap that loses the race to another thread's has no memory yet, and just goes.
    let heap =
        Heap::builder(&device).alignment(ALIGNMENT).slabs(has_unreachable_peer(&device)).build()?;
    // One at a time, so that of any two heaps the later one sees the earlier.
    static CREATING: Mutex<()> = Mutex::new(());
    let _turn = CREATING.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(slot.get_or_init(|| {
        for other in existing() {
            open_to_peer(&device, other.heap.device());
            open_to_peer(other.heap.device(), &device);
        }
        Box::new(DeviceHeap { raw: RawHeap::new(&heap), heap, bad_frees: AtomicU64::new(0) })
    }))
}

/// Whether some other visible device and this one cannot reach each other. PyTorch and CuPy copy between
/// devices with a plain `cudaMemcpyAsync`, which then works on plain allocations but not on mapped pages.
fn has_unreachable_peer(device: &Device) -> bool {
    let (Ok(driver), own) = (device.driver(), device.ordinal()) else { return false };
    let reaches = |user, owner| driver.peer_possible(user, owner).unwrap_or(false);
    (0..driver.device_count())
        .any(|other| other != own && !(reaches(own, other) && reaches(other, own)))
}

/// Callers turn on the driver's peer access and expect it to cover their blocks, but it leaves out
/// mapped pages. A failure must not cost them the device, since most never cross to another.
fn open_to_peer(user: &Device, owner: &Device) {
    match allow_peer_access(user, owner) {
        Ok(()) | Err(Error::Unsupported { .. }) => {}
        Err(error) => {
            let (user, owner) = (user.ordinal(), owner.ordinal());
            let _ = writeln!(
                std::io::stderr(),
                "gpurt: device {user} cannot reach the heap of device {owner}: {error}"
            );
        }
    }
}

impl DeviceHeap {
    /// # Safety
    ///
    /// `stream` must be a live stream of the heap's device, or a default stream's handle.
    #[inline]
    pub(crate) unsafe fn is_capturing(&self, stream: RawStream) -> Result<bool, Error> {
        let device = self.heap.device();
        // SAFETY: as the caller promises.
        let ask = || Ok(unsafe { device.driver()?.stream_is_capturing(device.ordinal(), stream) }?);
        // The legacy stream cannot capture.
        if stream <= RawStream::LEGACY { Ok(false) } else { ask() }
    }

    /// A free returns nothing, so few callers would ever learn of a bad one otherwise.
    #[cold]
    pub(crate) fn note_bad_free(&self, error: &Error) {
        if matches!(error, Error::WrongAllocator { .. })
            && self.bad_frees.fetch_add(1, Relaxed) == 0
        {
            let _ = writeln!(
                std::io::stderr(),
                "gpurt: ignored a free: {error}; any more are only counted"
            );
        }
    }

    pub(crate) fn statistics(&self) -> Result<GpurtStatistics, Error> {
        let (usage, workings) = (self.heap.usage()?, self.heap.heap_statistics()?);
        Ok(GpurtStatistics {
            held: usage.held as u64,
            peak_held: workings.peak_held as u64,
            live: usage.live as u64,
            pending: usage.pending as u64,
            blocks: usage.blocks as u64,
            bad_frees: self.bad_frees.load(Relaxed),
            waits: workings.waits,
        })
    }
}
