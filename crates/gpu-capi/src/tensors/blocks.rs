//! Allocating and freeing tensors' blocks, and keeping the heap quiet while a graph may be captured.

use std::ffi::c_int;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use gpu_alloc::{Address, Error, RawHeap, RawStream};
use gpu_sys::fork;

use super::books::{Block, InRegion, books};
use super::figures::Amount;
use crate::failure::Failure;
use crate::heaps::{check_number, existing_heap, heap};
use crate::regions;

/// The number of pauses. Every call that may reach the driver holds it, so a pause begins after those.
static PAUSES: RwLock<usize> = RwLock::new(0);

fn pauses() -> RwLockReadGuard<'static, usize> {
    PAUSES.read().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
///
/// `stream` must be a live stream of `device`, and live for good if it is `pooled`.
pub(crate) unsafe fn allocate(
    requested: usize,
    device: c_int,
    stream: RawStream,
    pooled: bool,
) -> Result<Address, Failure> {
    let pauses = pauses();
    if *pauses > 0 {
        return Err(Failure::Paused);
    }
    // SAFETY: as the caller promises.
    let allocate = |region| unsafe { allocate_in(region, requested, device, stream, pooled) };
    match regions::current(device)? {
        Some(part) => part.allocating(|| allocate(Some(part))),
        None => allocate(None),
    }
}

/// # Safety
///
/// As for [`allocate`], and there must be no pause.
#[inline]
unsafe fn allocate_in(
    region: InRegion,
    requested: usize,
    device: c_int,
    stream: RawStream,
    pooled: bool,
) -> Result<Address, Failure> {
    let raw = raw_heap(region, device)?;
    let (limit, is_new, stale) = {
        let mut books = books();
        let own = books.of(device);
        let stale = own.figures.peak_depends_on_awaited(requested.min(isize::MAX as usize / 2));
        (own.room(), pooled && !own.adopted.contains(&(region, stream)), stale)
    };
    if is_new {
        // SAFETY: a pooled stream lives for good.
        unsafe { raw.adopt(stream) }?;
        books().of(device).adopted.push((region, stream));
    }
    if stale {
        refresh_awaited(device)?;
    }
    // SAFETY: the caller vouches for the stream.
    let allocated = unsafe { raw.allocate_within(requested, stream, limit) };
    let (held, mut books) = (heap(device)?.raw.holdings()?, books());
    let figures = &mut books.of(device).figures;
    let address = allocated.map_err(|error| {
        figures.note_holdings(held);
        if error.is_out_of_memory() {
            figures.note_refusal();
        }
        blame_fraction(error)
    })?;
    figures.note_allocation(requested);
    figures.note_holdings(held);
    let (users, counted) = (Vec::new(), true);
    books
        .blocks
        .insert(address, Block { device, stream, pooled, requested, users, region, counted });
    Ok(address)
}

fn raw_heap(region: InRegion, device: c_int) -> Result<&'static RawHeap, Failure> {
    region.map_or_else(|| Ok(&heap(device)?.raw), |part| Ok(&part.raw))
}

/// The heap's own advice on a limit names a Rust function.
pub(crate) fn blame_fraction(error: Error) -> Failure {
    match error {
        Error::OutOfMemory(mut error) if error.limit.is_some_and(|it| !it.from_environment) => {
            error.limit = None;
            Failure::OverFraction(Error::OutOfMemory(error))
        }
        error => error.into(),
    }
}

/// Frees a block, and says whether it is a tensor's. `current` gives a device's current stream, if that
/// lives for good.
///
/// # Safety
///
/// Only work on the block's own stream, its recorded streams and the current one may use it.
pub(crate) unsafe fn free(
    address: Address,
    current: impl FnOnce(c_int) -> Option<RawStream>,
) -> Result<bool, Failure> {
    // A forked child has none of the memory, and may have been left with a lock held.
    if fork::is_child() {
        return Ok(true);
    }
    let (pauses, mut books) = (pauses(), books());
    let Some(mut block) = books.blocks.remove(&address) else { return Ok(false) };
    // PyTorch gives a freed block only to its own stream, so programs free blocks that the current stream
    // is still reading, and order the owner behind it later. FSDP does so with its gradients. Memory
    // leaves any other stream than a pooled one behind the whole device.
    let mut reader = current(block.device).filter(|&stream| block.pooled && stream != block.stream);
    let own = books.of(block.device);
    if !block.users.is_empty() {
        block.users.extend(reader.take().filter(|reader| !block.users.contains(reader)));
    }
    let new_reader =
        reader.filter(|&reader| !own.readers.contains(&(block.region, block.stream, reader)));
    if *pauses > 0 {
        block.users.extend(new_reader);
    }
    match (block.counted, block.users.is_empty()) {
        (true, true) => own.figures.note_free(block.requested),
        (true, false) => own.figures.note_awaited_free(block.requested),
        (false, _) => {}
    }
    // The free of a region's last block also frees its host copy, which waits for the device.
    let frees_host_copy = || block.region.is_some_and(|part| part.region.host_bytes() > 0);
    if *pauses > 0 && (!block.users.is_empty() || frees_host_copy()) {
        books.deferred.push((address, block));
        return Ok(true);
    }
    drop(books);
    // SAFETY: as the caller promises.
    unsafe { release(address, block, new_reader) }.map(|()| true)
}

/// Gives a block back to its heap.
///
/// # Safety
///
/// The block's users must be live, and `new_reader` and then its own stream must live for good. No other
/// work may use it.
unsafe fn release(
    address: Address,
    mut block: Block,
    new_reader: Option<RawStream>,
) -> Result<(), Failure> {
    let raw = raw_heap(block.region, block.device)?;
    if let Some(reader) = new_reader {
        // SAFETY: as the caller promises.
        match unsafe { raw.add_reader(block.stream, reader) } {
            Ok(()) => books().of(block.device).readers.push((block.region, block.stream, reader)),
            Err(_) => block.users.push(reader),
        }
    }
    // SAFETY: as the caller promises.
    unsafe {
        block.users.iter().try_for_each(|&user| raw.record_live_stream(address, user))?;
        raw.free(address, block.stream)?;
    }
    block.region.into_iter().for_each(|part| part.region.tidy_after_free());
    Ok(())
}

/// Notes that `stream` of `device` uses the block too, and says whether that is a tensor's.
pub(crate) fn record_stream(address: Address, device: Option<c_int>, stream: RawStream) -> bool {
    let mut books = books();
    let Some(block) = books.blocks.get_mut(&address) else { return false };
    // The default streams of all devices have one handle.
    let is_own = stream == block.stream && (stream.0 != 0 || device == Some(block.device));
    if !is_own && !block.users.contains(&stream) {
        block.users.push(stream);
    }
    true
}

/// Keeps a pause from beginning, unless there is one.
pub(crate) fn unless_paused() -> Option<RwLockReadGuard<'static, usize>> {
    Some(pauses()).filter(|pauses| **pauses == 0)
}

pub(super) fn pause() {
    *PAUSES.write().unwrap_or_else(PoisonError::into_inner) += 1;
}

pub(super) fn resume() -> Result<(), Failure> {
    let mut pauses = PAUSES.write().unwrap_or_else(PoisonError::into_inner);
    *pauses = pauses.checked_sub(1).ok_or(Failure::NotPaused)?;
    let deferred = if *pauses == 0 { std::mem::take(&mut books().deferred) } else { Vec::new() };
    // SAFETY: whoever freed each block vouched for its streams.
    let released = deferred.into_iter().map(|(at, block)| unsafe { release(at, block, None) });
    // One failure must not keep the other blocks from their heaps.
    released.collect::<Vec<_>>().into_iter().collect()
}

/// Returns all free memory of `device` to the driver.
pub(crate) fn release_cache(device: c_int) -> Result<(), Failure> {
    check_number(device)?;
    let Some(heap) = existing_heap(device) else { return Ok(()) };
    let _no_new_pause = pauses();
    let (released, held) = (regions::trim(device), heap.raw.holdings()?);
    books().of(device).figures.note_holdings(held);
    released
}

/// Brings up to date the figures that change with no call from the framework.
pub(super) fn refresh(device: c_int) -> Result<(), Failure> {
    check_number(device)?;
    let Some(heap) = existing_heap(device) else { return Ok(()) };
    let pauses = pauses();
    if *pauses == 0 && books().of(device).figures.has_awaited() {
        refresh_awaited(device)?;
    }
    let held = heap.raw.holdings()?;
    books().of(device).figures.note_holdings(held);
    // A reclaim may have trimmed them.
    regions::report_holdings(device)
}

/// There must be no pause, and so no deferred block.
fn refresh_awaited(device: c_int) -> Result<(), Failure> {
    let mut awaited = Amount::default();
    for raw in awake_heaps(device)? {
        awaited = awaited.plus(Amount::of_spans(&raw.awaited()?));
    }
    books().of(device).figures.set_awaited(awaited);
    Ok(())
}

/// The heap of `device`, and those of its regions that are awake.
pub(super) fn awake_heaps(device: c_int) -> Result<Vec<&'static RawHeap>, Failure> {
    let awake = regions::parts_on(device)?.into_iter().filter(|part| !part.region.is_asleep());
    Ok(awake.map(|part| &part.raw).chain([&heap(device)?.raw]).collect())
}
