//! A region as an allocator, and how buffers come to know their region.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use gpu_core::internal::{Permit, lock};
use gpu_core::sys::MemoryKind;
use gpu_core::{Device, Error, Result, Stream};

use super::Gate;
use super::sleeper::{Sleeper, Tidy};
use crate::allocator::Purpose;
use crate::buffer::Storage;
use crate::{Allocator, Block, Kind, Memory, Rejected, Request, Usage};

// SAFETY: the blocks are the heap's. They go only to this crate's own callers, which check the gate before
// each use, so no work meets one while it has no pages.
unsafe impl Allocator for Sleeper {
    fn device(&self) -> &Device {
        self.space.device()
    }

    fn kind(&self) -> MemoryKind {
        MemoryKind::Device
    }

    fn allocate(&self, request: &Request, stream: &Stream) -> Result<Block> {
        if request.purpose == Purpose::Raw {
            let what = "a region's memory as raw blocks or for another allocator, whose users would \
                        not know when it sleeps";
            return Err(Error::CannotBorrow { what });
        }
        let _permit = self.gate.admit(true)?;
        let block = self.heap.allocate(request, stream)?;
        if request.purpose == Purpose::GraphPool {
            let end = block.address() + block.bytes() as u64;
            lock(&self.graph_blocks).insert(block.address(), end);
        }
        Ok(block)
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) -> Result<(), Rejected> {
        if let Err(error) = gpu_core::internal::not_forked() {
            return Err(Rejected { block, error });
        }
        // Struck off first, since another thread may be given the address as soon as it is free.
        let start = block.address();
        let of_graph = lock(&self.graph_blocks).remove(&start);
        // SAFETY: as the caller promises.
        unsafe { self.heap.deallocate(block, stream) }
            .inspect_err(|_| lock(&self.graph_blocks).extend(of_graph.map(|end| (start, end))))?;
        self.free_host_copy_if_empty();
        Ok(())
    }

    fn release(&self, bytes: usize) -> Result<()> {
        self.trimming(|| self.heap.release(bytes))
    }

    fn usage(&self) -> Result<Usage> {
        let usage = Allocator::usage(&*self.heap)?;
        if !self.gate.is_closed() {
            return Ok(usage);
        }
        Ok(Usage { held: self.space.resident() as usize, pending: 0, ..usage })
    }
}

impl Sleeper {
    /// Runs `trim` between sleeps and wakes, and frees what the host copy no longer needs.
    pub(super) fn trimming(&self, trim: impl FnOnce() -> Result<()>) -> Result<()> {
        let _tidy = Tidy(self);
        // A sleep trims once the calls that it waits for have ended, and the caller may be inside one.
        let Some(mut state) = self.state_unless_draining()? else { return Ok(()) };
        trim()?;
        state.saved.forget_all_but(&self.space.freeze()?.pages());
        if self.gate.is_written()? {
            state.saved.forget_present();
        }
        self.free_unused(&mut state);
        Ok(())
    }

    /// Frees the host copy once the last block has gone. If another call has the state, its [`Tidy`] does.
    pub(super) fn free_host_copy_if_empty(&self) {
        let is_due = || {
            self.host_bytes.load(SeqCst) > 0
                && Allocator::usage(&*self.heap).is_ok_and(|usage| usage.blocks == 0)
        };
        // This has the state too, so it looks again after letting go of it.
        while is_due()
            && let Ok(mut state) = self.state.try_lock()
        {
            if is_due() {
                state.saved.forget_all();
                self.free_unused(&mut state);
            }
        }
    }
}

impl<K: Kind> Memory<K> {
    /// If this is a region, fails while it is asleep, and otherwise keeps it awake for a change of its
    /// contents or its pages.
    pub(crate) fn admit(&self) -> Result<Option<Permit>> {
        self.gate.as_ref().map(|gate| gate.admit(true)).transpose()
    }

    /// Marks a request as one whose memory will only be used through [enrolled](Self::enrol) buffers.
    pub(crate) fn vouch(&self, request: Request) -> Request {
        // With no gate, a region further upstream is out of sight, and must refuse.
        request.for_purpose(if self.gate.is_some() { Purpose::Buffer } else { Purpose::Raw })
    }

    /// Makes each use of `storage`, which is new and lies in this memory, check the region if there is one.
    pub(crate) fn enrol(&self, storage: &Storage) -> Result<()> {
        self.gate.as_ref().map_or(Ok(()), |gate| storage.set_gate(gate))
    }

    pub(super) fn behind(mut self, gate: Arc<Gate>) -> Self {
        self.gate = Some(gate);
        self
    }
}
