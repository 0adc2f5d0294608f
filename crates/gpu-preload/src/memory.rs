//! Stream-ordered allocations and frees.

use gpu_core::Error;
use gpu_core::sys::{Address, RawStream, Status};

use crate::graphs::{self, Server};
use crate::real::{self, Call, Capturing, Handle, Passed, Relaxed};
use crate::served::{Block, Served};
use crate::settings::SETTINGS;
use crate::{devices, pools, report, results};

/// No stream's handle. A block that is freed on it waits for all work queued so far on every device.
pub(crate) const ANY_STREAM: RawStream = RawStream(usize::MAX);

/// `cuMemAllocAsync`, and with a `pool` `cuMemAllocFromPoolAsync`.
///
/// # Safety
///
/// `result` must be null or writable.
pub(crate) unsafe fn allocate(
    call: Call<'_>,
    result: *mut Address,
    bytes: usize,
    pool: Option<Handle>,
    stream: Passed,
) -> Status {
    match (bytes > 0 && !result.is_null()).then(|| serve(bytes, pool, stream)).flatten() {
        Some(Ok(address)) => {
            // SAFETY: as the caller promises.
            unsafe { result.write(address) };
            Status::SUCCESS
        }
        Some(Err(Full { error, is_limited })) => {
            // The driver's pool may have room in memory that it cannot give up.
            let status = if is_limited { Status::OUT_OF_MEMORY } else { call.forward() };
            if status == Status::OUT_OF_MEMORY {
                report::note_out_of_memory(&error, bytes, stream);
            }
            status
        }
        None => pools::with_room(call),
    }
}

/// The heap has no room.
struct Full {
    error: Error,
    /// There is a limit, which the driver's pool would not keep to.
    is_limited: bool,
}

/// Gives nothing for a request that is the driver's to serve or to refuse.
fn serve(bytes: usize, pool: Option<Handle>, stream: Passed) -> Option<Result<Address, Full>> {
    let capturing = stream.capturing().ok().filter(|_| SETTINGS.memory)?;
    let served = devices::of_context(stream.context().ok()?)?;
    if served.pool == 0 || pool.or_else(|| pools::current(&served))? != served.pool {
        return None;
    }
    let capture = match capturing {
        Capturing::No => None,
        Capturing::Yes => Some(graphs::join(&served, stream).filter(|it| it.1 == Server::Heap)?.0),
    };
    graphs::release_dead();
    // Another thread may begin a capture at any moment, and a miss makes calls that it forbids.
    let relaxed = Relaxed::begin();
    // SAFETY: the stream is live, and of the heap's context.
    let allocated = unsafe { served.raw.allocate(bytes, stream.raw()) };
    drop(relaxed);
    match allocated {
        Ok(address) => {
            report::note_served();
            report::log("allocate", Some(address), bytes, stream.identity());
            served.books().add(address, bytes, stream.identity(), capture);
            Some(Ok(address))
        }
        Err(error) if error.is_out_of_memory() => {
            report::note_served();
            Some(Err(Full { error, is_limited: served.limit.is_some() }))
        }
        // The driver gives its own status for a broken context, and serves the request otherwise.
        Err(_) => None,
    }
}

/// How a block goes back to the heap.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    After(RawStream),
    /// The capture of this stream has recorded the free.
    InGraph(RawStream),
}

/// `cuMemFreeAsync`, and with no stream `cuMemFree`.
pub(crate) fn free(call: Call<'_>, address: Address, stream: Option<Passed>) -> Status {
    let Some((served, block)) = devices::find_block(|books| books.remove(address)) else {
        return call.forward();
    };
    let (order, status) = match stream.map(|stream| order_on(stream, &served, block)) {
        None => (Order::After(ANY_STREAM), Status::SUCCESS),
        Some(Ok(order)) => (order, Status::SUCCESS),
        // In CUDA a spoiled capture has allocated nothing, so the program will not free this again.
        Some(Err(status @ Status::STREAM_CAPTURE_INVALIDATED))
            if block.capture.is_some_and(graphs::is_open) =>
        {
            (Order::After(ANY_STREAM), status)
        }
        Some(Err(status)) => {
            served.books().put_back(block);
            return status;
        }
    };
    // The row comes first, since another thread may be given the address as soon as it is free.
    report::log("free", Some(address), block.bytes, stream.map_or(block.home, Passed::identity));
    let (Order::After(handle) | Order::InGraph(handle)) = order;
    if served.is_retired() || order == Order::After(handle) && results::keep_dormant(&served, block)
    {
        return status;
    }
    // SAFETY: the program has ordered every use of the block before this free.
    match unsafe { served.raw.free(address, handle) } {
        Ok(()) => status,
        // The context is broken or the driver is shutting down, so nothing could reuse the block.
        Err(Error::Driver(error)) => error.status,
        Err(_) => Status::UNKNOWN,
    }
}

fn order_on(stream: Passed, served: &Served, block: Block) -> Result<Order, Status> {
    let ask = || {
        if stream.capturing()? == Capturing::Yes {
            // CUDA refuses a free of ordinary memory in a capture, and so do we in one that is new to us.
            graphs::join(served, stream).ok_or(Status::INVALID_VALUE)?;
            return Ok(Order::InGraph(stream.raw()));
        }
        let context = stream.context()?;
        if context != served.context && devices::device_of_primary(context).is_none() {
            // The heap's events cover only primary contexts.
            let _relaxed = Relaxed::begin();
            stream.synchronize()?;
        }
        let is_home = context == served.context && stream.identity() == block.home;
        Ok(Order::After(if is_home { stream.raw() } else { ANY_STREAM }))
    };
    match ask() {
        // cudarc drops a slice on any thread, without giving that a context.
        Err(Status::INVALID_CONTEXT) if !stream.raw().is_default() => {
            if served.is_retired() {
                // Its blocks are never reused, so any order will do.
                return Ok(Order::After(ANY_STREAM));
            }
            // SAFETY: a heap that is in service keeps its context.
            unsafe { real::within(served.context, ask) }
        }
        order => order,
    }
}
