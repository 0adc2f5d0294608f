//! The untyped inside of a buffer: its block, its owner, and the record of its uses.
//!
//! | File | Job |
//! |---|---|
//! | `origin`, `ownership` | Who keeps the memory, and giving it back |
//! | `ordering` | The fences for a use on a stream or the host |
//! | `capture` | Uses inside a graph capture |
//! | `scope` | Ending the uses of memory that is borrowed for one call |
//! | `annotation` | Telling a checking driver of allocations and frees |

mod annotation;
mod capture;
mod ordering;
mod origin;
mod ownership;
mod scope;

use std::sync::{Arc, OnceLock};

use gpu_core::internal::not_forked;
use gpu_core::sys::Address;
use gpu_core::{Device, Result};
use origin::Origin;
pub(crate) use scope::Waiter;

use super::record::Record;
use super::uses::Uses;
use crate::Block;
use crate::region::Gate;
use crate::sync::atomic::AtomicUsize;
use crate::sync::{Mutex, MutexGuard};

/// What may still be queued, as far as the host has seen.
const WRITES: usize = 2;
const READS: usize = 1;
const NOTHING: usize = 0;

pub(crate) struct Storage {
    block: Block,
    /// Its stream is the buffer's home until `uses` says otherwise.
    origin: Origin,
    /// Made at the first use that involves a second stream or a graph.
    uses: OnceLock<Record>,
    /// Spares the host a second synchronize. Relaxed, as the borrow of the buffer orders it.
    queued: AtomicUsize,
}

impl Storage {
    #[inline(always)]
    fn new(block: Block, origin: Origin) -> Self {
        // The memory's last user may still be at work on it.
        Self { block, origin, uses: OnceLock::new(), queued: AtomicUsize::new(WRITES) }
    }

    #[inline]
    pub(crate) fn address(&self) -> Address {
        self.block.address()
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.block.bytes()
    }

    #[inline]
    pub(super) fn device(&self) -> &Device {
        self.origin.stream().device()
    }

    /// Makes each use check `gate`. The storage must be new.
    pub(crate) fn set_gate(&self, gate: &Arc<Gate>) -> Result<()> {
        self.uses().map(|mut uses| uses.gate = Some(gate.clone()))
    }

    /// The gate of the region that it lies in.
    pub(crate) fn gate(&self) -> Result<Option<Arc<Gate>>> {
        self.uses.get().map_or(Ok(None), |uses| Ok(uses.lock()?.gate.clone()))
    }

    fn uses(&self) -> Result<MutexGuard<'_, Uses>> {
        not_forked()?;
        self.record().lock()
    }

    fn record(&self) -> &Record {
        self.uses.get_or_init(|| Arc::new(Mutex::new(Uses::new(self.origin.stream().clone()))))
    }
}
