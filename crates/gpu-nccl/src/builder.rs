//! The ways to make a communicator.

use std::any::Any;
use std::path::PathBuf;
use std::time::Duration;

use gpu_core::Device;
use gpu_sys::nccl::{Membership, RawComm};

use crate::deadline::Deadline;
use crate::handles::Origin;
use crate::shared::{Identity, nccl};
use crate::watchdog::Forming;
use crate::{Communicator, Error, Rendezvous, Result, UniqueId};

/// More ranks than any job has, and few enough that a mistyped size cannot exhaust memory.
const MOST_RANKS: u32 = 1 << 20;

/// Options for a [`Communicator`], and the ways to make one. Each blocks until all ranks have come.
///
/// ```
/// use std::time::Duration;
/// use gpu_nccl::{Communicator, Device};
///
/// # let devices = Device::list(gpu_sim::Sim::builder().devices(2).build(), (0, 0))?;
/// # #[cfg(any())]
/// let devices = Device::all()?;
/// let ranks = Communicator::builder().timeout(Duration::from_secs(30)).local(&devices)?;
/// assert_eq!(ranks[1].rank(), 1);
/// # Ok::<(), gpu_nccl::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(crate) name: String,
    pub(crate) timeout: Duration,
    join_timeout: Option<Duration>,
    pub(crate) dump_folder: Option<PathBuf>,
    pub(crate) uniform: Option<bool>,
}

impl Default for Builder {
    fn default() -> Self {
        let folder = std::env::var_os("GPURT_DUMP_FOLDER").filter(|folder| !folder.is_empty());
        Self {
            name: "world".to_owned(),
            timeout: Duration::from_secs(600),
            join_timeout: None,
            dump_folder: folder.map(PathBuf::from),
            uniform: None,
        }
    }
}

impl Builder {
    /// Names it in errors and dumps. Ranks meet at a rendezvous under this name, so communicators
    /// that form at the same time need different ones. The default is `world`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// How long the oldest unfinished operation may take before the communicator fails. That counts
    /// work queued before it on its stream, and waiting for slower ranks. The default is 10 minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long meeting and forming may take together. The default is the operations' timeout.
    pub fn join_timeout(mut self, timeout: Duration) -> Self {
        self.join_timeout = Some(timeout);
        self
    }

    /// Writes the rank's [`Dump`](crate::Dump) into this folder when the communicator fails or shuts
    /// down. The default is `GPURT_DUMP_FOLDER`, if that is set.
    pub fn dump_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.dump_folder = Some(folder.into());
        self
    }

    /// Says whether every rank is made by this crate, with this same setting.
    ///
    /// If so, the ranks take one more step as they form, which lets operations use NCCL's blocking
    /// mode and still be interrupted. If not, NCCL may start a thread for each operation. The
    /// default is yes, except for [`with_id`](Self::with_id), whose other ranks could be anything.
    pub fn uniform(mut self, uniform: bool) -> Self {
        self.uniform = Some(uniform);
        self
    }

    /// Joins every rank of the job.
    pub fn join(&self, rendezvous: &Rendezvous, device: &Device) -> Result<Communicator> {
        self.join_members(rendezvous, &Vec::from_iter(0..rendezvous.size()), device)
    }

    /// Joins some ranks of the job, this one among them. Each gets its position in `members` as its
    /// rank, and only they call this.
    pub fn join_members(
        &self,
        rendezvous: &Rendezvous,
        members: &[u32],
        device: &Device,
    ) -> Result<Communicator> {
        self.meet(rendezvous, &self.name, members, device)
    }

    /// Joins as `rank` of `size`, by an id that the ranks have shared in their own way.
    pub fn with_id(
        &self,
        id: &UniqueId,
        rank: u32,
        size: u32,
        device: &Device,
    ) -> Result<Communicator> {
        check_rank(rank, size)?;
        let options = self.clone().uniform(self.uniform.unwrap_or(false));
        options.start(*id, rank, (0..size).collect(), device, self.join_deadline())?.finish()
    }

    /// Makes one rank for each device, in this process. Give each a thread, or put their operations
    /// into one [`Group`](crate::Group).
    pub fn local(&self, devices: &[Device]) -> Result<Vec<Communicator>> {
        let first = devices.first().ok_or(Error::Invalid { reason: "there are no devices" })?;
        for (index, device) in devices.iter().enumerate() {
            first.expect_same_driver(device, "communicator")?;
            if devices[..index].contains(device) {
                return Err(Error::Invalid { reason: "a device can be only one local rank" });
            }
        }
        let (id, deadline) = (UniqueId::new(first)?, self.join_deadline());
        let members = || (0..devices.len() as u32).collect();
        let start = |(rank, device)| self.start(id, rank, members(), device, deadline);
        let forming: Vec<_> = (0..).zip(devices).map(start).collect();
        // All are waited for, and the rank that failed says more than those that waited for it.
        let mut formed: Vec<_> = forming.into_iter().map(|rank| rank?.finish()).collect();
        formed.sort_by_key(|rank| matches!(rank, Err(Error::JoinTimeout { .. })));
        formed.into_iter().collect()
    }

    /// Takes over another library's communicator, and aborts or destroys it in the end. If it is a
    /// blocking one, a call that NCCL holds on the host cannot be interrupted.
    ///
    /// # Safety
    ///
    /// `raw` must be a fully formed communicator of the NCCL that serves `device`. Nothing else may
    /// use it from now on, even if this fails, except that after an error about the device it is
    /// still the caller's.
    pub unsafe fn adopt(&self, raw: RawComm, device: &Device) -> Result<Communicator> {
        // SAFETY: the caller vouches for the handle.
        unsafe { self.wrap(raw, device, Origin::Owned(raw)) }
    }

    /// Uses another library's communicator, and never aborts or destroys it. A timeout still gives
    /// an error, but the stream, and any call that NCCL holds on the host, stay stuck until the
    /// owner aborts. `owner` is dropped once the handle is no longer used here.
    ///
    /// # Safety
    ///
    /// `raw` must be a fully formed communicator of the NCCL that serves `device`, and stay valid
    /// while `owner` lives. Others may use it only while no call through this one is under way, and
    /// must expect `ncclCommGetAsyncError` from another thread.
    pub unsafe fn borrow(
        &self,
        raw: RawComm,
        device: &Device,
        owner: impl Any + Send + Sync,
    ) -> Result<Communicator> {
        // SAFETY: the caller vouches for the handle.
        unsafe { self.wrap(raw, device, Origin::Borrowed(raw, Box::new(owner))) }
    }

    unsafe fn wrap(&self, raw: RawComm, device: &Device, origin: Origin) -> Result<Communicator> {
        // SAFETY: the caller vouches for the handle.
        let place = unsafe { nccl(device)?.comm_membership(raw) }?;
        if place.device != device.ordinal() {
            let (what, expected, found) = ("communicator", place.device, device.ordinal());
            return Err(gpu_core::Error::WrongDevice { what, expected, found }.into());
        }
        let (members, options) = ((0..place.size).collect(), self.clone().uniform(false));
        let who = Identity { device: device.clone(), place, id: None, members, options };
        Forming::start(who, origin)?.finish()
    }

    pub(crate) fn join_deadline(&self) -> Deadline {
        Deadline::after(self.join_timeout.unwrap_or(self.timeout))
    }

    pub(crate) fn meet(
        &self,
        rendezvous: &Rendezvous,
        topic: &str,
        members: &[u32],
        device: &Device,
    ) -> Result<Communicator> {
        // A missing library is this rank's own error, and should not wait for the others.
        nccl(device)?;
        let (rank, deadline) = (rendezvous.position(members)?, self.join_deadline());
        let id = rendezvous.share_id(topic, members, deadline, || UniqueId::new(device))?;
        self.start(id, rank, members.to_vec(), device, deadline)?.finish()
    }

    pub(crate) fn start(
        &self,
        id: UniqueId,
        rank: u32,
        members: Vec<u32>,
        device: &Device,
        deadline: Deadline,
    ) -> Result<Forming> {
        let place = Membership { rank, size: members.len() as u32, device: device.ordinal() };
        let options = self.clone().uniform(self.uniform.unwrap_or(true));
        let who = Identity { device: device.clone(), place, id: Some(id), members, options };
        Forming::start(who, Origin::Id(id, deadline))
    }
}

pub(crate) fn check_rank(rank: u32, size: u32) -> Result<()> {
    if size > MOST_RANKS {
        return Err(Error::Invalid { reason: "a job may have at most 1048576 ranks" });
    }
    if rank < size { Ok(()) } else { Err(Error::NoSuchRank { rank, size }) }
}
