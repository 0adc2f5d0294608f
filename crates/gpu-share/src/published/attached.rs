//! Attaching to another process's tensors, and asking about them.

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use super::Tensors;
use crate::endpoint::Admission;
use crate::segment::Segment;
use crate::wire::{Manifest, Request, decode_holders, memfd, socket};
use crate::{Device, Endpoint, Error, Layout, Process, Result, Uuid};

/// Another process's tensors. They stay valid whatever becomes of that process.
#[derive(Debug)]
pub struct Attached {
    tensors: Tensors,
    owner: Process,
    /// Last, so that the owner lists this process until it has let go.
    lease: OwnedFd,
}

/// What a name holds, and for whom.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The process that published it.
    pub owner: Process,
    /// The GPU that holds it.
    pub gpu: Uuid,
    /// Its tensors.
    pub layout: Layout,
    /// The processes that are attached, oldest first.
    pub attached: Vec<Process>,
}

impl Endpoint {
    /// Maps the tensors that are published under this name, read-only, on whichever of `devices` is the
    /// GPU that holds them. Pass [`Device::all`] for any.
    ///
    /// # Safety
    ///
    /// No process that holds the memory may write it. This crate never does, but CUDA would let any of
    /// them map it for writing, and no other process could tell.
    pub unsafe fn attach(&self, devices: &[Device]) -> Result<Attached> {
        let Admission { socket, owner, files: [manifest, page] } = self.call(Request::Attach)?;
        let manifest = Manifest::read(manifest)?;
        let segment =
            Segment::import(manifest.device(devices)?, page.as_fd(), manifest.page_bytes)?;
        // SAFETY: the mapping is new, a manifest's layout fits in its page, the owner waited for its own
        // writes before it answered, and the caller vouches that none follow.
        let tensors = unsafe {
            segment.allow_only_reads()?;
            Tensors::new(segment, manifest.layout)?
        };
        Ok(Attached { tensors, owner, lease: socket })
    }

    /// Asks the owner what is published under this name, and who is attached. It needs no GPU.
    pub fn status(&self) -> Result<Status> {
        let Admission { owner, files: [manifest, holders], .. } = self.call(Request::Status)?;
        let Manifest { gpu, layout, .. } = Manifest::read(manifest)?;
        Ok(Status { owner, gpu, layout, attached: decode_holders(&memfd::read(holders)?)? })
    }
}

impl Attached {
    /// The process that published the tensors.
    pub fn owner(&self) -> &Process {
        &self.owner
    }

    /// Gives [`Error::PeerGone`] once the owner has ended or given up the name, and blocks for up to `wait`
    /// until then. The tensors are not affected, but a restart could no longer attach.
    pub fn watch_owner(&self, wait: Duration) -> Result<()> {
        if socket::has_ended(&self.lease, wait)? { Err(Error::PeerGone) } else { Ok(()) }
    }
}

impl Deref for Attached {
    type Target = Tensors;

    fn deref(&self) -> &Tensors {
        &self.tensors
    }
}
