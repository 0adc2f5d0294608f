//! Which contexts are served, and for how long.
//!
//! A device's primary context gets a heap at its first use. Any other context is left to the driver.
//! The heap goes when the program lets go of the context, so that the context can end as it would
//! without us.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use gpu_core::internal::{ignore_poison, lock};
use gpu_core::sys::{Address, Status, fork};

use crate::graphs;
use crate::real::{self, Call, Handle};
use crate::report::{note_peaks, say};
use crate::served::{self, Block, Books, Served};

/// How many contexts that are not served are remembered as such.
const REMEMBERED: usize = 64;

static SERVED: RwLock<Vec<Arc<Served>>> = RwLock::new(Vec::new());
/// Held while a heap is made or taken down. It comes before every other lock but the loader's.
static CHANGES: Mutex<Changes> = Mutex::new(Changes { refused: Vec::new(), retains: Vec::new() });

struct Changes {
    refused: Vec<Handle>,
    /// A device for each retain of a primary context that the program has not yet released.
    retains: Vec<c_int>,
}

fn changes() -> MutexGuard<'static, Changes> {
    real::look_up_all();
    lock(&CHANGES)
}

/// Every heap, retired ones too.
pub(crate) fn all() -> Vec<Arc<Served>> {
    ignore_poison(SERVED.read()).clone()
}

/// The heaps that are in service.
pub(crate) fn active() -> impl Iterator<Item = Arc<Served>> {
    all().into_iter().filter(|served| !served.is_retired())
}

/// Runs `work` while no heap is made or taken down.
pub(crate) fn without_changes<T>(work: impl FnOnce() -> T) -> T {
    let _changes = changes();
    work()
}

/// The first block that `look` finds in any heap's books.
pub(crate) fn find_block(
    look: impl Fn(&mut Books) -> Option<Block>,
) -> Option<(Arc<Served>, Block)> {
    let all = ignore_poison(SERVED.read());
    all.iter().find_map(|served| look(&mut served.books()).map(|block| (served.clone(), block)))
}

pub(crate) fn block_around(address: Address) -> Option<(Arc<Served>, Block)> {
    find_block(|books| books.around(address))
}

/// The heap of `context`, which is made if this is its first use.
pub(crate) fn of_context(context: Handle) -> Option<Arc<Served>> {
    existing(context).or_else(|| create(context))
}

fn existing(context: Handle) -> Option<Arc<Served>> {
    let all = ignore_poison(SERVED.read());
    all.iter().find(|served| served.context == context && !served.is_retired()).cloned()
}

#[cold]
fn create(context: Handle) -> Option<Arc<Served>> {
    // A heap that is made during a capture would know nothing of it.
    let is_barred = |changes: &Changes| changes.refused.contains(&context) || graphs::any_open();
    if is_barred(&lock(&CHANGES)) {
        return existing(context);
    }
    // This takes the loader's lock.
    let driver = served::load_driver();
    let mut changes = changes();
    if is_barred(&changes) {
        return existing(context);
    }
    if let Some(served) = existing(context) {
        return Some(served);
    }
    let made = device_of_primary(context).and_then(|ordinal| {
        let made = driver.and_then(|driver| Served::new(driver, ordinal, context));
        made.inspect_err(|error| {
            say(format_args!("device {ordinal} is left to the driver: {error}"))
        })
        .ok()
    });
    let Some(served) = made.map(Arc::new) else {
        changes.refused.insert(0, context);
        changes.refused.truncate(REMEMBERED);
        return None;
    };
    ignore_poison(SERVED.write()).push(served.clone());
    active().for_each(|served| served.open_to_peers());
    Some(served)
}

/// The device whose primary context this is. It starts no context.
pub(crate) fn device_of_primary(context: Handle) -> Option<u32> {
    let mut count = 0;
    // SAFETY: each call only writes its results, and the one retain is released again.
    unsafe {
        real::cuDeviceGetCount(&mut count).ok()?;
        let is_its_device = |&device: &c_int| {
            let (mut flags, mut is_active, mut primary) = (0, 0, 0);
            real::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active).is_ok()
                && is_active != 0
                && real::cuDevicePrimaryCtxRetain(&mut primary, device).is_ok()
                && real::cuDevicePrimaryCtxRelease_v2(device).is_ok()
                && primary == context
        };
        (0..count).find(is_its_device).map(|device| device as u32)
    }
}

/// `cuDevicePrimaryCtxRetain`
pub(crate) fn retain(call: Call<'_>, device: c_int) -> Status {
    call.forward_then(|| {
        // CUDA has started, so a child that is forked from now on cannot use it.
        fork::watch();
        let mut changes = changes();
        if !changes.retains.contains(&device) {
            active().for_each(|served| served.open_to_peers());
        }
        changes.retains.push(device);
    })
}

/// `cuDevicePrimaryCtxRelease`. A heap with blocks out stays, and keeps the context.
pub(crate) fn release(call: Call<'_>, device: c_int) -> Status {
    let mut changes = changes();
    if let Some(position) = changes.retains.iter().position(|&retained| retained == device) {
        changes.retains.swap_remove(position);
    }
    if !changes.retains.contains(&device) {
        close_if_unused(device);
    }
    drop(changes);
    call.forward()
}

/// `cuDevicePrimaryCtxReset`. Live blocks outlast a reset, as those of the driver's pool do.
pub(crate) fn reset(call: Call<'_>, device: c_int) -> Status {
    let _changes = changes();
    // Every heap may have events in this context, and one that stays goes on recording them there.
    let ordinals = Vec::from_iter(active().map(|served| served.device.ordinal() as c_int));
    ordinals.into_iter().for_each(close_if_unused);
    for served in active() {
        match served.device.ordinal() as c_int == device {
            true => served.retire(),
            false => served.release_all(),
        }
    }
    let captures = graphs::open_on(device);
    call.forward_then(|| captures.into_iter().for_each(graphs::abandon))
}

fn close_if_unused(device: c_int) {
    graphs::release_dead();
    let mut all = ignore_poison(SERVED.write());
    // Each call under way and each graph has a count, and no new one can be had without the lock.
    let is_unused = |served: &Arc<Served>| {
        served.device.ordinal() as c_int == device
            && !served.is_retired()
            && Arc::strong_count(served) == 1
            && served.books().live == 0
    };
    let unused = all.iter().position(is_unused).map(|position| all.remove(position));
    drop(all);
    if let Some(served) = unused.and_then(Arc::into_inner) {
        note_peaks(served.device.ordinal(), served.peaks());
        served.close();
    }
}
