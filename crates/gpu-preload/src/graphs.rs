//! The program's graph captures.
//!
//! Every heap is told of a capture before it begins, since a stream of any device may join it. The
//! graph then gets a *user object*, which CUDA passes on to its clones, its parents and its executable
//! forms, and destroys once the last of them has gone and has run. That gives up the graph's memory.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use gpu_alloc::RawCapture;
use gpu_core::internal::lock;
use gpu_core::sys::{Status, fork};

use crate::real::{self, Call, Capturing, Handle, Passed};
use crate::served::Served;
use crate::settings::SETTINGS;
use crate::{devices, results};

/// What one graph has of each heap. The capture comes first, so that it goes before its heap.
type Memory = Vec<(RawCapture, Arc<Served>)>;

/// A stream's [identity](Passed::identity), after the current context if it is a default stream.
pub(crate) type StreamName = (Handle, usize);

/// Who serves the allocations of a capture.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Server {
    Heap,
    Driver,
}

struct Open {
    id: Option<u64>,
    origin: StreamName,
    /// The context of that stream.
    context: Handle,
    /// The streams that the heaps have been told of.
    streams: Vec<StreamName>,
    server: Server,
    memory: Memory,
}

static OPEN: Mutex<Vec<Open>> = Mutex::new(Vec::new());
/// Counts a capture from before it begins until after it has ended.
static OPEN_COUNT: AtomicUsize = AtomicUsize::new(0);
/// The memory of graphs that have gone. CUDA says so on a thread that may not call it.
static DEAD: Mutex<Vec<(u64, Memory)>> = Mutex::new(Vec::new());
static ANY_DEAD: AtomicBool = AtomicBool::new(false);

pub(crate) fn any_open() -> bool {
    OPEN_COUNT.load(SeqCst) != 0
}

pub(crate) fn is_open(id: u64) -> bool {
    lock(&OPEN).iter().any(|open| open.id == Some(id))
}

/// Gives the memory of the graphs that have gone back to the heaps.
pub(crate) fn release_dead() {
    if ANY_DEAD.load(SeqCst) && ANY_DEAD.swap(false, SeqCst) {
        let dead = mem::take(&mut *lock(&DEAD));
        dead.iter().for_each(|(id, _)| results::remove_graph(*id));
    }
}

fn name(stream: Passed) -> StreamName {
    (if stream.raw().is_default() { real::current_context() } else { 0 }, stream.identity())
}

/// `cuStreamBeginCapture`, and with `Server::Driver` the form that adds to an existing graph, which
/// may be the body of a node and unable to own memory.
pub(crate) fn begin(call: Call<'_>, stream: Passed, server: Server) -> Status {
    let (Ok(Capturing::No), Ok(context)) = (stream.capturing(), stream.context()) else {
        return call.forward();
    };
    let _own_heap = SETTINGS.memory.then(|| devices::of_context(context));
    release_dead();
    let memory = devices::without_changes(|| {
        OPEN_COUNT.fetch_add(1, SeqCst);
        // SAFETY: no stream is named, and this hook announces every capture unless the driver has
        // refused to describe its stream.
        let announce =
            |served: Arc<Served>| Some((unsafe { served.raw.begin_capture(&[]) }.ok()?, served));
        devices::active().filter_map(announce).collect()
    });
    let status = call.forward();
    if status == Status::SUCCESS {
        let origin = name(stream);
        let server = if SETTINGS.graphs { server } else { Server::Driver };
        lock(&OPEN).push(Open {
            id: stream.capture_id(),
            origin,
            context,
            streams: Vec::new(),
            server,
            memory,
        });
    } else {
        drop(memory);
        OPEN_COUNT.fetch_sub(1, SeqCst);
    }
    status
}

/// Tells the heaps that `stream` is in its capture, and gives that capture's id and server, unless
/// the heap `served` knows nothing of it.
pub(crate) fn join(served: &Served, stream: Passed) -> Option<(u64, Server)> {
    let (id, name) = (stream.capture_id()?, name(stream));
    let mut all = lock(&OPEN);
    let open = all.iter_mut().find(|open| open.id == Some(id))?;
    if !open.streams.contains(&name) {
        open.memory.iter().try_for_each(|(capture, _)| capture.add_stream(stream.raw())).ok()?;
        open.streams.push(name);
    }
    open.memory.iter().any(|(_, heap)| ptr::eq(&**heap, served)).then_some((id, open.server))
}

/// `cuStreamEndCapture`
///
/// # Safety
///
/// `graph` must be the program's own argument.
pub(crate) unsafe fn end(call: Call<'_>, stream: Passed, graph: *mut Handle) -> Status {
    // It is taken first, because another thread may begin the next capture as soon as this one ends.
    let Some(open) = take(name(stream)) else { return call.forward() };
    let status = call.forward();
    let goes_on = [Ok(Capturing::Yes), Err(Status::STREAM_CAPTURE_INVALIDATED)];
    let has_ended = [Status::SUCCESS, Status::STREAM_CAPTURE_INVALIDATED].contains(&status);
    if !has_ended && goes_on.contains(&stream.capturing()) {
        lock(&OPEN).push(open);
        return status;
    }
    let (id, is_whole_graph) = (open.id.unwrap_or(0), open.server == Server::Heap);
    let memory = close(open);
    // SAFETY: after a success, the driver has written the graph there unless the pointer is null.
    let made = if status == Status::SUCCESS { unsafe { graph.as_ref() } } else { None };
    match made {
        Some(&graph) => give_to(graph, id, memory),
        // What was captured into an existing graph may be there even after a failure.
        None if !is_whole_graph => mem::forget(memory),
        None => drop(memory),
    }
    status
}

/// `cuStreamDestroy`. The next stream may get the same handle, and has no place in the capture's order.
pub(crate) fn destroy_stream(call: Call<'_>, stream: Passed) -> Status {
    let Some(name) = any_open().then(|| name(stream)) else { return call.forward() };
    forget_order(name);
    call.forward_then(|| abandon(name))
}

/// `cuStreamUpdateCaptureDependencies`. Once those are replaced, the stream's next work may run
/// beside its earlier work.
pub(crate) fn set_dependencies(call: Call<'_>, stream: Passed, flags: c_uint) -> Status {
    const SET: c_uint = 1;
    call.forward_then(|| {
        if flags & SET != 0 {
            forget_order(name(stream));
        }
    })
}

/// Makes the stream [`join`] anew, so that it reuses none of its earlier temporaries.
fn forget_order(name: StreamName) {
    lock(&OPEN).iter_mut().for_each(|open| open.streams.retain(|&joined| joined != name));
}

/// The streams on which captures have begun in the primary context of `device`.
pub(crate) fn open_on(device: c_int) -> Vec<StreamName> {
    let mut all = Vec::from_iter(lock(&OPEN).iter().map(|open| (open.origin, open.context)));
    all.retain(|&(_, context)| devices::device_of_primary(context) == Some(device as u32));
    all.into_iter().map(|(origin, _)| origin).collect()
}

/// Ends the capture, if any, that began on a stream which has gone.
pub(crate) fn abandon(origin: StreamName) {
    drop(take(origin).map(close));
}

fn take(origin: StreamName) -> Option<Open> {
    let mut all = lock(&OPEN);
    all.iter().position(|open| open.origin == origin).map(|position| all.swap_remove(position))
}

/// Ends a capture, and gives the memory that its graph needs.
fn close(open: Open) -> Memory {
    let mut memory = open.memory;
    // The end would let a retired heap make the driver calls that it has put off.
    memory.extract_if(.., |(_, served)| served.is_retired()).for_each(mem::forget);
    memory.retain(|(capture, _)| capture.end().is_ok() && capture.holds_any());
    OPEN_COUNT.fetch_sub(1, SeqCst);
    memory
}

/// Keeps `memory` as long as `graph`, or for good if the driver cannot say how long that is.
fn give_to(graph: Handle, id: u64, memory: Memory) {
    const NO_DESTRUCTOR_SYNC: u32 = 1;
    const MOVE: u32 = 1;

    extern "C" fn bury(memory: usize) {
        if !fork::is_child() {
            // SAFETY: it is the box that was made below, and CUDA calls this once.
            lock(&DEAD).push(*unsafe {
                Box::<(u64, Memory)>::from_raw(ptr::with_exposed_provenance_mut(memory))
            });
            ANY_DEAD.store(true, SeqCst);
        }
    }
    if memory.is_empty() {
        return;
    }
    results::add_graph(id, graph);
    let (memory, mut object) = (Box::into_raw(Box::new((id, memory))).expose_provenance(), 0);
    // SAFETY: the graph has just been made, and the object's one reference moves to it.
    let _ = unsafe {
        real::cuUserObjectCreate(&mut object, memory, bury, 1, NO_DESTRUCTOR_SYNC)
            .and_then(|()| real::cuGraphRetainUserObject(graph, object, 1, MOVE))
    };
}
