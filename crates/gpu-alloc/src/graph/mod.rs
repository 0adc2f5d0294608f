//! The pools that graph captures allocate from.

mod holding;
mod pages;
mod pool;
mod store;

use std::sync::Arc;

use gpu_core::internal::Attachment;
use gpu_core::sys::MemoryKind;
use gpu_core::{Capture, Result};
pub(crate) use holding::{PageBlock, PoolCount};
pub use pool::{GraphMemory, GraphPool};
use store::{Store, Users};

use crate::allocator::Purpose;
use crate::buffer::{Footprint, Storage};
use crate::{Kind, Memory, Request};

/// The memory that one capture allocates from, which its graph then keeps.
struct PoolMemory(Arc<Store>);

impl Attachment for PoolMemory {}

/// Serves an allocation made inside `capture`, from a pool of its own unless it was given one.
pub(crate) fn allocate<K: Kind>(
    capture: &Capture,
    memory: &Memory<K>,
    request: &Request,
) -> Result<Storage> {
    let (footprint, stream) = (Footprint::of(capture)?, capture.target());
    // The host fills such memory during the capture, once, so no other buffer may reuse it.
    if K::KIND != MemoryKind::Device {
        return Storage::from_allocator(memory.allocator(), request, stream);
    }
    let (_permit, mut request) = (memory.admit()?, *request);
    if let Some(gate) = &memory.gate {
        // A temporary leaves no other trace in the graph.
        footprint.uses_region(gate, true)?;
        request = request.for_purpose(Purpose::GraphPool);
    }
    let pool = capture.attachment(|| PoolMemory(Store::new(stream, Users::OneGraph)))?;
    let (block, canonical) = pool.0.take(memory, &request)?;
    let storage = Storage::internal(request.place(block.start), request.bytes(), stream, block);
    memory.enrol(&storage)?;
    footprint.allocated(storage.born_in(footprint.id())?, canonical)?;
    Ok(storage)
}
