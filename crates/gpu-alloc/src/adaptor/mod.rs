//! Allocators that watch or constrain another. Each is added by a method of `Memory`.

mod limit;
mod logged;
mod retry;
mod statistics;
mod tracked;

use std::sync::Arc;

use gpu_core::sys::MemoryKind;
use gpu_core::{Device, Result, Stream};
pub use logged::Logged;
pub use statistics::{Counted, Statistics};
pub use tracked::{LiveBlock, Tracked};

use crate::{Allocator, Block, Issuer, Kind, Memory, Rejected, Request, Usage};

/// What an adaptor does around its upstream's calls. It passes each block on as it came.
trait Policy: Send + Sync + 'static {
    fn allocate(
        &self,
        upstream: &dyn Allocator,
        request: &Request,
        stream: &Stream,
    ) -> Result<Block>;

    /// `block` may not be one of ours, so nothing is counted until the upstream has accepted it.
    fn deallocate(
        &self,
        upstream: impl FnOnce(Block) -> Result<(), Rejected>,
        block: Block,
        _: &Stream,
    ) -> Result<(), Rejected> {
        upstream(block)
    }
}

struct Adaptor<P> {
    policy: P,
    upstream: Arc<dyn Allocator>,
    issuer: Issuer,
}

impl<K: Kind> Memory<K> {
    fn adapt<P: Policy>(&self, policy: P) -> (Self, Arc<Adaptor<P>>) {
        let adaptor =
            Arc::new(Adaptor { policy, upstream: self.allocator(), issuer: Issuer::default() });
        (self.adapted(adaptor.clone()), adaptor)
    }
}

// SAFETY: the blocks are the upstream's, and each policy here passes them on with their stream.
unsafe impl<P: Policy> Allocator for Adaptor<P> {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn kind(&self) -> MemoryKind {
        self.upstream.kind()
    }

    fn allocate(&self, request: &Request, stream: &Stream) -> Result<Block> {
        self.policy.allocate(&*self.upstream, request, stream).map(|block| self.issuer.stamp(block))
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) -> Result<(), Rejected> {
        // SAFETY: as the caller promises, since a policy passes on the block that it was given.
        let upstream = |block| unsafe { self.upstream.deallocate(block, stream) };
        self.issuer.pass_back(block, |block| self.policy.deallocate(upstream, block, stream))
    }

    fn release(&self, bytes: usize) -> Result<()> {
        self.upstream.release(bytes)
    }

    fn usage(&self) -> Result<Usage> {
        self.upstream.usage()
    }
}
