//! Making the two ends of a channel, and taking one down.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpu_core::internal::{RelaxedMode, not_forked, or_leak};

use super::Channel;
use super::block::Stock;
use super::control::{Control, Side};
use super::link::Link;
use crate::endpoint::Admission;
use crate::listener::Caller;
use crate::segment::Segment;
use crate::wire::{Answer, Manifest, Request};
use crate::worker::Worker;
use crate::{Device, Endpoint, Error, Layout, Listener, Result};

/// What must outlive every wait and write that a channel has queued.
pub(super) struct Session {
    pub(super) link: Arc<Link>,
    watchdog: Option<Worker>,
    /// Set once the signals are pinned.
    segment: Option<Arc<Segment>>,
}

impl Session {
    /// Starts the heartbeat. This comes before the slow driver calls, which may make a context.
    fn start(control: Control, side: Side, socket: OwnedFd, timeout: Duration) -> Result<Self> {
        let link = Arc::new(Link::new(control, side, socket, timeout));
        let watched = link.clone();
        let watchdog = Worker::start("gpu-share-watch", move |stop| watched.watch(&stop))?;
        Ok(Self { link, watchdog: Some(watchdog), segment: None })
    }

    fn pin(&mut self, segment: &Arc<Segment>) -> Result<()> {
        let (device, (address, bytes)) = (segment.device(), self.link.control.signals());
        let _relaxed = RelaxedMode::if_shared(device);
        // SAFETY: the link keeps the memory mapped, and is leaked if it cannot be unregistered.
        unsafe { device.driver()?.host_register(device.ordinal(), address, bytes) }?;
        self.segment = Some(segment.clone());
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some(segment) = self.segment.take().filter(|_| !gpu_core::sys::fork::is_child()) else {
            return;
        };
        // While the watchdog still ends waits. The other side then finds that every send has arrived.
        segment.quiesce();
        self.watchdog = None;
        let (device, (address, _)) = (segment.device(), self.link.control.signals());
        let _relaxed = RelaxedMode::if_shared(device);
        // SAFETY: it was registered for this value, and no work is left that uses it.
        let unpin = || Ok(unsafe { device.driver()?.host_unregister(device.ordinal(), address) }?);
        if !or_leak("a channel's signals", unpin) {
            std::mem::forget(self.link.clone());
        }
    }
}

impl Listener {
    /// Blocks for up to `wait` until a process [connects](Endpoint::connect), and makes a channel to it.
    /// This side starts with every block of `layout`, as zeros.
    ///
    /// Each channel has new memory on `device`, since a dead peer's work may still be running on the old.
    /// Callers that are turned away are told why and logged, and the wait goes on.
    ///
    /// # Safety
    ///
    /// The other process must touch only the blocks that it owns, and signal only what it has sent, as it does
    /// through this crate. No process can check that of another, since both can reach all of the memory.
    ///
    /// When a channel fails, the receiver's work on a block may overlap the sender's. So work on a block must do
    /// no harm whatever the bytes are, if it is queued before the block's [`Arrival`](crate::Arrival) is complete
    /// or has not run when the block is sent. Copies do none, and a kernel that takes addresses or indices from
    /// the block may.
    pub unsafe fn accept(
        &mut self,
        layout: &Layout,
        device: &Device,
        wait: Duration,
    ) -> Result<Option<Channel>> {
        // A child would take a caller from its parent, and could not serve it.
        not_forked()?;
        let start = Instant::now();
        loop {
            self.poll([], wait.saturating_sub(start.elapsed()))?;
            match self.next_caller() {
                Some(Ok(caller)) if caller.request == Request::Channel => {
                    match self.open(caller, layout, device) {
                        // It gave up while it waited.
                        Err(Error::PeerGone) => {}
                        opened => return opened.map(Some),
                    }
                }
                Some(Ok(caller)) => {
                    tracing::warn!(error = %caller.request.wrong_kind(), "a caller was turned away");
                    caller.refuse(Answer::WrongKind);
                }
                Some(Err(error)) => tracing::warn!(%error, "a caller was turned away"),
                None => {}
            }
            if start.elapsed() >= wait {
                return Ok(None);
            }
        }
    }

    fn open(&self, caller: Caller, layout: &Layout, device: &Device) -> Result<Channel> {
        let prepare = || -> Result<_> {
            let segment = Segment::create(device, layout.bytes())?;
            let manifest = Manifest::write(&segment, layout)?;
            let files = [manifest, segment.export()?, Control::file(layout.blocks())?];
            Ok((Control::map(&files[2], layout.blocks())?, files, Arc::new(segment)))
        };
        let (control, files, segment) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) if error.is_out_of_memory() => {
                caller.refuse(Answer::Full);
                return Err(error);
            }
            Err(error) => return Err(error),
        };
        caller.admit(&files.each_ref().map(AsFd::as_fd))?;
        let timeout = self.endpoint.timeout;
        let mut session = Session::start(control, Side::Listener, caller.socket, timeout)?;
        session.pin(&segment)?;
        // SAFETY: the segment is new, idle and large enough.
        let stock = unsafe { Stock::new(segment, layout.clone(), true) };
        Ok(Channel::new(session, stock, caller.process))
    }
}

impl Endpoint {
    /// Makes a channel to the process that [accepts](Listener::accept) under this name, on whichever of
    /// `devices` is the GPU that holds its memory. This side starts with no block.
    ///
    /// # Safety
    ///
    /// As for [`Listener::accept`].
    pub unsafe fn connect(&self, devices: &[Device]) -> Result<Channel> {
        let Admission { socket, owner, files: [manifest, page, control] } =
            self.call(Request::Channel)?;
        let manifest = Manifest::read(manifest)?;
        let control = Control::map(&control, manifest.layout.blocks())?;
        let mut session = Session::start(control, Side::Caller, socket, self.timeout)?;
        let device = manifest.device(devices)?;
        let segment = Arc::new(Segment::import(device, page.as_fd(), manifest.page_bytes)?);
        segment.allow_writes()?;
        session.pin(&segment)?;
        // SAFETY: the mapping is new, and a manifest's layout fits in its page.
        let stock = unsafe { Stock::new(segment, manifest.layout, false) };
        Ok(Channel::new(session, stock, owner))
    }
}
