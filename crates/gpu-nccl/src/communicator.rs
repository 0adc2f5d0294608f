//! One rank of a group of GPUs.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use gpu_core::Device;
use gpu_core::internal::not_forked;
use gpu_sys::nccl::RawComm;

use crate::log::Stage;
use crate::shared::{Shared, lock};
use crate::{Builder, Cause, Dump, Error, Rendezvous, Result, UniqueId, Work};

/// How long NCCL gets to let go of a communicator that has no work left.
const RELEASE: Duration = Duration::from_secs(4);

/// One rank of a group of GPUs. Clones are the same rank, and work from any thread; the ranks must
/// still agree on the order of their collectives.
///
/// Dropping the last clone does a [`shutdown`](Self::shutdown), or during a panic an
/// [`abort`](Self::abort). A graph that has captured one of its operations counts as a clone.
#[derive(Clone)]
pub struct Communicator(Arc<Owner>);

struct Owner {
    shared: Arc<Shared>,
    /// None until the communicator has reached its caller, and again once the thread has ended.
    watchdog: Mutex<Option<JoinHandle<()>>>,
}

impl Communicator {
    /// Options, and the other ways to make one.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Joins the job that torchrun, Slurm or Open MPI has started, on this rank's own device. See
    /// [`Rendezvous::from_env`].
    pub fn from_env() -> Result<Self> {
        let rendezvous = Rendezvous::from_env()?;
        Self::builder().join(&rendezvous, &rendezvous.device()?)
    }

    /// Joins as `rank` of `size`. See [`Builder::with_id`].
    pub fn new(id: &UniqueId, rank: u32, size: u32, device: &Device) -> Result<Self> {
        Self::builder().with_id(id, rank, size, device)
    }

    pub(crate) fn wrap(shared: Arc<Shared>) -> Self {
        Self(Arc::new(Owner { shared, watchdog: Mutex::new(None) }))
    }

    pub(crate) fn watched_by(self, thread: JoinHandle<()>) -> Self {
        *lock(&self.0.watchdog) = Some(thread);
        self
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    /// Its number, from 0.
    #[inline]
    pub fn rank(&self) -> u32 {
        self.shared().who.place.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> u32 {
        self.shared().who.place.size
    }

    /// The device that its streams and buffers must be on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.shared().who.device
    }

    /// The id that formed it. An adopted one has none.
    pub fn id(&self) -> Option<UniqueId> {
        self.shared().who.id
    }

    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.shared().who.options.name
    }

    /// For each rank, its number in the whole job. They differ after a split or a regrouping.
    pub fn members(&self) -> &[u32] {
        &self.shared().who.members
    }

    /// NCCL's handle, which stays owned by this one. The watchdog frees it after a failure or a
    /// shutdown, and does not see calls made with it.
    pub fn raw(&self) -> RawComm {
        self.shared().raw
    }

    /// Fails if it has failed or been shut down.
    pub fn check(&self) -> Result<()> {
        not_forked()?;
        self.shared().log().expect_open()
    }

    /// All that is queued on it now, graph replays included.
    pub fn outstanding(&self) -> Result<Work> {
        not_forked()?;
        let log = self.shared().log();
        log.expect_sound()?;
        let parts = log.pending.iter().map(|(_, ticket)| (self.shared().clone(), ticket.clone()));
        Ok(Work::queued(parts.collect()))
    }

    /// Blocks until all that is [`outstanding`](Self::outstanding) has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.outstanding()?.synchronize()
    }

    /// Its recent operations, or after a failure those that led up to it.
    pub fn dump(&self) -> Result<Dump> {
        not_forked()?;
        self.shared().reap();
        Ok(self.shared().dump(&self.shared().log(), None))
    }

    /// Fails it now, and returns at once. Its unfinished operations end with no result, and so do
    /// the other ranks', by an error or by their timeout.
    pub fn abort(&self) {
        self.0.abort();
    }

    /// Takes no more work, finishes what is queued, and frees NCCL's resources. Queued work has the
    /// usual timeout, and the rest a few seconds. If the communicator has failed, that is the error.
    pub fn shutdown(&self) -> Result<()> {
        self.0.shutdown()
    }

    /// Aborts it, and forms a new one of the ranks that call this within `window` of the first to
    /// do so, in their old order. [`members`](Self::members) tells who they are.
    ///
    /// Ranks learn of a failure at different times, so `window` should be longer than the timeout.
    /// The rendezvous must have outlived the lost ranks, which one served by a lost rank 0 has not.
    pub fn regroup(&self, rendezvous: &Rendezvous, window: Duration) -> Result<Self> {
        not_forked()?;
        let who = &self.shared().who;
        let id =
            who.id.ok_or(Error::Invalid { reason: "an adopted communicator cannot regroup" })?;
        if who.members[self.rank() as usize] != rendezvous.rank() {
            return Err(Error::Invalid { reason: "the rendezvous is another rank's" });
        }
        self.abort();
        let topic = format!("regroup {}", id.fingerprint());
        let members = rendezvous.survivors(&topic, &who.members, window)?;
        // Forming allocates, which would wait behind a kernel that is still stuck.
        self.shared().reaches(Stage::Released, RELEASE);
        who.options.meet(rendezvous, &topic, &members, &who.device)
    }
}

impl Owner {
    fn abort(&self) {
        if not_forked().is_ok() && self.shared.log().stage < Stage::Released {
            self.shared.reap();
            self.shared.fail(Cause::Aborted);
        }
    }

    fn shutdown(&self) -> Result<()> {
        not_forked()?;
        let shared = &self.shared;
        shared.advance(Stage::Closing);
        // The watchdog drops a communicator itself if its caller has given up, and cannot wait.
        if thread::current().name() == Some(crate::watchdog::NAME) {
            return Ok(());
        }
        // The watchdog bounds this.
        let busy =
            || Some(shared.log()).is_some_and(|l| l.failure.is_none() && !l.pending.is_empty());
        while busy() && !shared.reaches(Stage::Gone, Duration::from_millis(5)) {}
        let gone = shared.reaches(Stage::Gone, RELEASE);
        lock(&self.watchdog).take_if(|_| gone).map(JoinHandle::join);
        shared.log().expect_sound()?;
        if gone { Ok(()) } else { Err(Error::ShutdownTimeout { waited: RELEASE }) }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if not_forked().is_err() {
            // The thread exists only in the parent.
            return std::mem::forget(std::mem::take(&mut self.watchdog));
        } else if thread::panicking() {
            self.abort();
        }
        // A failure was logged when it happened.
        if let Err(error @ Error::ShutdownTimeout { .. }) = self.shutdown() {
            tracing::warn!(%error, "leaving a communicator to its watchdog");
        }
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, rank, size) = (self.name(), self.rank(), self.size());
        write!(f, "Communicator({name:?}, rank {rank} of {size} on {:?})", self.device())
    }
}
