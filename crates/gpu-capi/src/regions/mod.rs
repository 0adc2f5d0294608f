//! The C functions for regions: named memory that sleeps and wakes at the same addresses.

mod device;
mod named;

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::Ordering::Relaxed;

use gpu_alloc::Contents;

pub(crate) use self::device::{on_owner, report_holdings, trim};
use self::named::Named;
pub(crate) use self::named::{Part, current, parts_on};
use crate::failure::{Failure, status};
use crate::sized::write_sized;
use crate::tensors::{blocks, recount};

/// A sleep copies the region's bytes to host memory, which the wake frees.
pub const GPURT_CONTENTS_KEEP: c_int = 0;
/// A sleep drops the region's bytes, and its blocks wake as zeros.
pub const GPURT_CONTENTS_DISCARD: c_int = 1;
/// As `GPURT_CONTENTS_KEEP`, and the host copy outlasts the wake. The next sleep of this kind copies
/// nothing unless a block has been allocated since, so it loses whatever has been written since.
pub const GPURT_CONTENTS_UNCHANGED: c_int = 2;

/// What a region holds on all devices, in bytes unless said otherwise. Fields are only ever added at
/// the end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpurtRegionStatistics {
    /// Device memory taken from the driver.
    pub held: u64,
    /// Allocated and not yet freed, as requested, whether or not it is asleep.
    pub live: u64,
    /// The number of live blocks.
    pub blocks: u64,
    /// Host memory that holds its contents.
    pub host: u64,
    /// 1 if it is asleep on any device, and otherwise 0.
    pub asleep: u64,
}

/// Makes the calling thread's `gpurt_alloc` and `gpurt_tensor_alloc` take memory from the region `name`,
/// which is made if it is new. Null goes back to the device's heap. Any thread frees the blocks as usual.
/// While the region is asleep, an allocation from it gives `GPURT_ASLEEP`.
///
/// # Safety
///
/// `name` must be null or a terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_region_use(name: *const c_char) -> c_int {
    // SAFETY: as the caller promises.
    status(|| named::set_current((!name.is_null()).then(|| unsafe { text(name) }).transpose()?))
}

/// Blocks until every device in use is idle, and gives the region's pages back to the driver. Its blocks
/// keep their addresses, and may be freed meanwhile. `contents` is a `GPURT_CONTENTS_` value. It does
/// nothing to a region that is asleep.
///
/// # Safety
///
/// `name` must be null or a terminated string. No work on the region's blocks may be queued from this
/// call until `gpurt_region_wake` has succeeded, and no graph may be being captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_region_sleep(name: *const c_char, contents: c_int) -> c_int {
    // SAFETY: as the caller promises.
    status(|| change(Some((unsafe { find(name) }?, parse(contents)?)), None))
}

/// Maps new pages at the region's addresses, and blocks until its contents are back. After a failure, such
/// as `GPURT_OUT_OF_MEMORY`, nothing is lost and the call can be made again.
///
/// # Safety
///
/// `name` must be null or a terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_region_wake(name: *const c_char) -> c_int {
    // SAFETY: as the caller promises.
    status(|| change(None, Some(unsafe { find(name) }?)))
}

/// Puts the region `sleeping` to sleep while `waking` wakes, which takes its memory as that becomes free.
/// After a failure, either may have succeeded.
///
/// # Safety
///
/// As for `gpurt_region_sleep` and `gpurt_region_wake`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_region_swap(
    sleeping: *const c_char,
    contents: c_int,
    waking: *const c_char,
) -> c_int {
    // SAFETY: as the caller promises.
    status(|| unsafe { change(Some((find(sleeping)?, parse(contents)?)), Some(find(waking)?)) })
}

/// Fills in `statistics` as `gpurt_statistics` does.
///
/// # Safety
///
/// `name` must be null or a terminated string, and `statistics` null or point to `size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_region_statistics(
    name: *const c_char,
    statistics: *mut GpurtRegionStatistics,
    size: usize,
) -> c_int {
    status(|| {
        // SAFETY: as the caller promises.
        let named = unsafe { find(name) }?;
        let (parts, mut sum) = (named.parts()?, GpurtRegionStatistics::default());
        sum.asleep = u64::from(parts.is_empty() && named.asleep.load(Relaxed));
        for Part { region, .. } in parts {
            let usage = region.usage()?;
            sum.held += usage.held as u64;
            sum.live += usage.live as u64;
            sum.blocks += usage.blocks as u64;
            sum.host += region.host_bytes() as u64;
            sum.asleep |= u64::from(region.is_asleep());
        }
        // SAFETY: as the caller promises.
        unsafe { write_sized(&sum, statistics, size) }
    })
}

/// Puts one region to sleep, wakes one, or both, one device after another.
fn change(sleep: Option<(&Named, Contents)>, wake: Option<&Named>) -> Result<(), Failure> {
    let _no_pause = blocks::unless_paused().ok_or(Failure::RegionInCapture)?;
    change_parts(sleep, wake).inspect_err(|_| {
        // Half of a swap may have succeeded.
        sleep.iter().map(|&(named, _)| named).chain(wake).for_each(Named::follow_parts);
    })
}

fn change_parts(sleep: Option<(&Named, Contents)>, wake: Option<&Named>) -> Result<(), Failure> {
    let mut waking = wake.map_or(Ok(Vec::new()), Named::parts)?;
    if let Some((named, contents)) = sleep {
        for part in named.parts()? {
            // Under a limit that has no room for both, the wake comes afterwards.
            let fits =
                |other: &mut &Part| other.device == part.device && other.check_limit().is_ok();
            let other = waking.extract_if(.., fits).next();
            let result = match other {
                Some(other) => part.region.swap(contents, &other.region),
                None => part.region.sleep(contents),
            };
            other.into_iter().chain([part]).try_for_each(settle)?;
            result?;
        }
        named.asleep.store(true, Relaxed);
    }
    for part in waking.into_iter().filter(|part| part.region.is_asleep()) {
        part.check_limit().or_else(|_| trim(part.device).and_then(|()| part.check_limit()))?;
        let result = part.region.wake();
        settle(part)?;
        result?;
    }
    wake.into_iter().for_each(|named| named.asleep.store(false, Relaxed));
    Ok(())
}

/// Brings the statistics up to date after a sleep or a wake, whether or not it succeeded.
fn settle(part: &'static Part) -> Result<(), Failure> {
    recount(part);
    report_holdings(part.device)
}

fn parse(contents: c_int) -> Result<Contents, Failure> {
    match contents {
        GPURT_CONTENTS_KEEP => Ok(Contents::Keep),
        GPURT_CONTENTS_DISCARD => Ok(Contents::Discard),
        GPURT_CONTENTS_UNCHANGED => Ok(Contents::Unchanged),
        _ => Err(Failure::Argument(format!("{contents} is no GPURT_CONTENTS_ value"))),
    }
}

/// # Safety
///
/// `name` must be null or a terminated string that outlives the result.
unsafe fn text<'a>(name: *const c_char) -> Result<&'a str, Failure> {
    if name.is_null() {
        return Err(Failure::Null("name"));
    }
    // SAFETY: as the caller promises.
    let text = unsafe { CStr::from_ptr(name) }.to_str();
    text.map_err(|_| Failure::Argument("the region's name is not UTF-8".into()))
}

/// # Safety
///
/// `name` must be null or a terminated string.
unsafe fn find(name: *const c_char) -> Result<&'static Named, Failure> {
    // SAFETY: as the caller promises.
    named::find(unsafe { text(name) }?)
}
