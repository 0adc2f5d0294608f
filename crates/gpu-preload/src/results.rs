//! A graph's *results*: the blocks that it allocates and does not free.
//!
//! In CUDA each launch allocates them anew, at the same addresses. So a program may free a result after
//! every launch, and what the last launch has allocated outlives the graph. Here a result that is freed
//! while its graph exists only becomes *dormant*: it leaves the books, and the graph's next launch puts
//! it back. It is freed for good when the graph goes.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use gpu_core::internal::lock;
use gpu_core::sys::Status;

use crate::memory::ANY_STREAM;
use crate::real::{Call, Handle};
use crate::served::{Block, Served};
use crate::{pools, report};

struct Graphs {
    /// The graphs that have memory of ours, by the ids of their captures.
    living: BTreeMap<u64, Graph>,
    /// Every executable graph, with the capture that it came from if that is one of those.
    executables: BTreeMap<Handle, Option<u64>>,
}

struct Graph {
    /// Until the program destroys that. Executable forms keep the graph living.
    handle: Option<Handle>,
    dormant: Vec<(Arc<Served>, Block)>,
}

static GRAPHS: Mutex<Graphs> =
    Mutex::new(Graphs { living: BTreeMap::new(), executables: BTreeMap::new() });
static DORMANT: AtomicUsize = AtomicUsize::new(0);

/// Notes that the capture `id` has given the graph `handle`.
pub(crate) fn add_graph(id: u64, handle: Handle) {
    lock(&GRAPHS).living.insert(id, Graph { handle: Some(handle), dormant: Vec::new() });
}

/// Frees the dormant results of a graph that has gone.
pub(crate) fn remove_graph(id: u64) {
    let graph = lock(&GRAPHS).living.remove(&id);
    for (served, block) in graph.into_iter().flat_map(|graph| graph.dormant) {
        DORMANT.fetch_sub(1, SeqCst);
        // SAFETY: the program has freed the block, and the heap waits for all work queued since.
        let _ = unsafe { served.raw.free(block.address, ANY_STREAM) };
    }
}

/// Keeps a block that the program has freed if its graph still exists, and says whether that is so.
pub(crate) fn keep_dormant(served: &Arc<Served>, block: Block) -> bool {
    let Some(id) = block.capture else { return false };
    let mut graphs = lock(&GRAPHS);
    let Some(graph) = graphs.living.get_mut(&id) else { return false };
    graph.dormant.push((served.clone(), block));
    DORMANT.fetch_add(1, SeqCst);
    true
}

/// Any call that makes `graph` the work of an executable graph.
pub(crate) fn instantiate(
    call: Call<'_>,
    executable: impl FnOnce() -> Handle,
    graph: Handle,
) -> Status {
    let status = pools::with_room(call);
    if status == Status::SUCCESS {
        let Graphs { living, executables } = &mut *lock(&GRAPHS);
        // A later capture may have added to the same graph, and ids only grow.
        let id = living.iter().rev().find(|(_, it)| it.handle == Some(graph)).map(|(&id, _)| id);
        executables.insert(executable(), id);
    }
    status
}

/// `cuGraphDestroy`. The next graph may get the same handle.
pub(crate) fn destroy_graph(call: Call<'_>, graph: Handle) -> Status {
    for known in lock(&GRAPHS).living.values_mut() {
        known.handle.take_if(|handle| *handle == graph);
    }
    call.forward()
}

/// `cuGraphExecDestroy`
pub(crate) fn destroy(call: Call<'_>, executable: Handle) -> Status {
    lock(&GRAPHS).executables.remove(&executable);
    call.forward()
}

/// `cuGraphLaunch`
pub(crate) fn launch(call: Call<'_>, executable: Handle) -> Status {
    let status = pools::with_room(call);
    if status != Status::SUCCESS || DORMANT.load(SeqCst) == 0 {
        return status;
    }
    let Graphs { living, executables } = &mut *lock(&GRAPHS);
    // One that was made without our seeing it could be of any graph.
    let source = executables.get(&executable);
    let launched = living.iter_mut().filter(|(id, _)| source.is_none_or(|it| *it == Some(**id)));
    for (served, block) in launched.flat_map(|(_, graph)| graph.dormant.drain(..)) {
        DORMANT.fetch_sub(1, SeqCst);
        report::log("allocate", Some(block.address), block.bytes, block.home);
        served.books().put_back(block);
    }
    status
}
