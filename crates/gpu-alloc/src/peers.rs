//! Opening a device's memory to other devices.
//!
//! The driver's peer access covers plain allocations only. Mapped pages and pools each need a grant
//! of their own, so they are listed here, with the devices that every new one must be opened to.

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use gpu_core::internal::{lock, not_forked};
use gpu_core::sys::{RawPool, Status};
use gpu_core::{Device, Error, Result};

use crate::vm::Space;

/// Lets kernels and copies of `user` reach all memory that this crate has allocated on `owner`, and
/// all that it will, for as long as `owner` stays open. It holds one way only, and repeating it
/// does no harm. Gives [`Error::Unsupported`] where no link joins the two.
pub fn allow_peer_access(user: &Device, owner: &Device) -> Result<()> {
    owner.expect_same_driver(user, "device")?;
    if has_peer_access(user, owner) {
        return Ok(());
    }
    let (ordinal, peer) = (user.ordinal(), owner.ordinal());
    if !user.driver()?.peer_possible(ordinal, peer)? {
        return Err(Error::Unsupported { device: ordinal, feature: "peer access to that device" });
    }
    match user.driver()?.peer_enable(ordinal, peer) {
        Err(error) if error.status == Status::PEER_ACCESS_ALREADY_ENABLED => {}
        enabled => enabled?,
    }
    open_mappings(user, owner)
}

/// The part of [`allow_peer_access`] that covers mapped pages and pools, for two linked devices. It
/// leaves the driver's own peer access as the program has set it.
pub fn open_mappings(user: &Device, owner: &Device) -> Result<()> {
    let ordinal = user.ordinal();
    let peers = Peers::of(owner)?;
    let mut open = peers.lock()?;
    open.spaces.iter().filter_map(Weak::upgrade).try_for_each(|space| space.open_to(ordinal))?;
    for &pool in &open.pools {
        // SAFETY: a listed pool is live, and stays so under the lock.
        unsafe { user.driver()?.pool_grant_access(ordinal, pool) }?;
    }
    if !open.users.contains(&ordinal) {
        open.users.push(ordinal);
    }
    Ok(())
}

/// Whether `user` is `owner`, or [`allow_peer_access`] has succeeded for the two.
pub fn has_peer_access(user: &Device, owner: &Device) -> bool {
    let listed = || Ok::<_, Error>(Peers::of(owner)?.lock()?.users.contains(&user.ordinal()));
    user == owner || (owner.expect_same_driver(user, "device").is_ok() && listed().unwrap_or(false))
}

/// What one device has, and who else may use it. Only a space's lock is taken under this one.
#[derive(Default)]
pub(crate) struct Peers(Mutex<Open>);

#[derive(Default)]
struct Open {
    users: Vec<u32>,
    spaces: Vec<Weak<Space>>,
    pools: Vec<RawPool>,
}

impl Peers {
    pub(crate) fn of(device: &Device) -> Result<Arc<Self>> {
        device.attached(|_| Self::default())
    }

    /// Opens a space's mappings to present and future peers.
    pub(crate) fn add_space(&self, space: &Arc<Space>) -> Result<()> {
        let mut open = self.lock()?;
        open.users.iter().try_for_each(|&user| space.open_to(user))?;
        open.spaces.retain(|space| space.strong_count() > 0);
        open.spaces.push(Arc::downgrade(space));
        Ok(())
    }

    /// Opens a pool to present and future peers.
    ///
    /// # Safety
    ///
    /// It must be a pool of `device`, and live until [`remove_pool`](Self::remove_pool).
    pub(crate) unsafe fn add_pool(&self, device: &Device, pool: RawPool) -> Result<()> {
        let mut open = self.lock()?;
        for &user in &open.users {
            // SAFETY: as the caller promises.
            unsafe { device.driver()?.pool_grant_access(user, pool) }?;
        }
        open.pools.push(pool);
        Ok(())
    }

    pub(crate) fn remove_pool(&self, pool: RawPool) -> Result<()> {
        self.lock()?.pools.retain(|&listed| listed != pool);
        Ok(())
    }

    fn lock(&self) -> Result<MutexGuard<'_, Open>> {
        not_forked().map(|()| lock(&self.0))
    }
}
