//! Keeping true what a program learns of its memory, and what it asks of the default pool.
//!
//! The heap counts as a part of each device's default pool. Unlike that pool, it keeps its free memory
//! at a synchronize, unless the program has set a release threshold. So it gives that memory back
//! whenever the difference would show: when the program asks how much is free, or a call finds none.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use gpu_core::Limit;
use gpu_core::internal::lock;
use gpu_core::sys::Status;

use crate::real::{self, Call, Handle};
use crate::served::Served;
use crate::settings::SETTINGS;
use crate::{devices, graphs};

const RELEASE_THRESHOLD: c_uint = 4;
const RESERVED_MEM_CURRENT: c_uint = 5;
const RESERVED_MEM_HIGH: c_uint = 6;
const USED_MEM_CURRENT: c_uint = 7;
const USED_MEM_HIGH: c_uint = 8;

/// Whether the program has ever chosen a device's current pool.
static ANY_CHOSEN: AtomicBool = AtomicBool::new(false);
/// The release thresholds that the program has set, by pool.
static THRESHOLDS: Mutex<BTreeMap<Handle, usize>> = Mutex::new(BTreeMap::new());
/// Whether any of them has been less than "keep everything".
static ANY_THRESHOLD: AtomicBool = AtomicBool::new(false);

/// The pool that `cuMemAllocAsync` would take from.
pub(crate) fn current(served: &Served) -> Option<Handle> {
    let mut pool = served.pool;
    if ANY_CHOSEN.load(Relaxed) {
        // SAFETY: it only writes the result.
        unsafe { real::cuDeviceGetMemPool(&mut pool, served.device.ordinal() as _) }.ok()?;
    }
    Some(pool)
}

/// `cuDeviceSetMemPool`. A pool of the program's own may be special, so the driver serves from it.
pub(crate) fn choose(call: Call<'_>) -> Status {
    ANY_CHOSEN.store(true, Relaxed);
    call.forward()
}

fn standing_for(pool: Handle) -> Option<Arc<Served>> {
    graphs::release_dead();
    devices::active().find(|served| served.pool == pool)
}

fn threshold(served: &Served) -> Option<usize> {
    lock(&THRESHOLDS).get(&served.pool).copied()
}

/// `cuMemPoolTrimTo`
pub(crate) fn trim(call: Call<'_>, pool: Handle, keep: usize) -> Status {
    call.forward_then(|| standing_for(pool).into_iter().for_each(|served| served.trim_to(keep)))
}

/// `cuMemPoolGetAttribute`
///
/// # Safety
///
/// `value` must be the program's own argument.
pub(crate) unsafe fn get(
    call: Call<'_>,
    pool: Handle,
    attribute: c_uint,
    value: *mut c_void,
) -> Status {
    call.forward_then(|| {
        let Some(served) = standing_for(pool) else { return };
        let ours = match attribute {
            RESERVED_MEM_CURRENT => served.held(),
            RESERVED_MEM_HIGH => served.held_high(),
            USED_MEM_CURRENT => served.books().live,
            USED_MEM_HIGH => served.books().live_high,
            _ => return,
        };
        let value = value.cast::<u64>();
        // SAFETY: the driver has just written its own share there, which for these is 64 bits.
        unsafe { value.write_unaligned(value.read_unaligned() + ours as u64) };
    })
}

/// `cuMemPoolSetAttribute`
///
/// # Safety
///
/// `value` must be the program's own argument.
pub(crate) unsafe fn set(
    call: Call<'_>,
    pool: Handle,
    attribute: c_uint,
    value: *mut c_void,
) -> Status {
    call.forward_then(|| match (attribute, standing_for(pool)) {
        (RELEASE_THRESHOLD, _) => {
            // SAFETY: the driver has just read the same 64 bits.
            let bytes = unsafe { value.cast::<u64>().read_unaligned() } as usize;
            lock(&THRESHOLDS).insert(pool, bytes);
            ANY_THRESHOLD.fetch_or(bytes != usize::MAX, Relaxed);
        }
        (RESERVED_MEM_HIGH, Some(served)) => served.reset_held_high(),
        (USED_MEM_HIGH, Some(served)) => {
            let mut books = served.books();
            books.live_high = books.live;
        }
        _ => {}
    })
}

/// `cuMemPoolSetAccess`
pub(crate) fn set_access(call: Call<'_>, pool: Handle) -> Status {
    call.forward_then(|| standing_for(pool).into_iter().for_each(|served| served.open_to_peers()))
}

/// A synchronize, at which a pool gives back what it has beyond its release threshold.
pub(crate) fn synchronize(call: Call<'_>) -> Status {
    call.forward_then(|| {
        if ANY_THRESHOLD.load(Relaxed) {
            graphs::release_dead();
            for served in devices::active() {
                threshold(&served).into_iter().for_each(|keep| served.trim_to(keep));
            }
        }
    })
}

/// `cuMemGetInfo`. Under a limit the device looks no larger than that, so that a program which sizes
/// its caches by these figures stays within it.
///
/// # Safety
///
/// `free` and `total` must each be null or writable.
pub(crate) unsafe fn memory_info(call: Call<'_>, free: *mut usize, total: *mut usize) -> Status {
    let mut ordinal = 0;
    // SAFETY: it only writes the result.
    if unsafe { real::cuCtxGetDevice(&mut ordinal) }.is_err() || !SETTINGS.memory {
        return call.forward();
    }
    graphs::release_dead();
    let served = devices::active().find(|served| served.device.ordinal() == ordinal as u32);
    served.iter().for_each(|served| served.trim_to(threshold(served).unwrap_or(0)));
    call.forward_then(|| {
        let (limit, held) = match &served {
            Some(served) => (served.limit, served.held()),
            None => (Limit::from_environment().ok().flatten().map(|limit| limit.bytes), 0),
        };
        let Some(limit) = limit else { return };
        for (figure, most) in [(free, limit.saturating_sub(held)), (total, limit)] {
            // SAFETY: as the caller promises.
            unsafe { figure.as_mut() }.into_iter().for_each(|figure| *figure = most.min(*figure));
        }
    })
}

/// Any call that takes device memory. If there is none, the heaps give back what they have free and
/// the call is made again.
#[inline]
pub(crate) fn with_room(call: Call<'_>) -> Status {
    let status = call.forward();
    if status == Status::OUT_OF_MEMORY && make_room() { call.forward() } else { status }
}

/// Says whether any heap has given memory back.
#[cold]
fn make_room() -> bool {
    graphs::release_dead();
    let shrinks = |served: &Arc<Served>| {
        let before = served.held();
        served.trim_to(0);
        served.release_all();
        served.held() < before
    };
    devices::active().filter(shrinks).count() > 0
}
