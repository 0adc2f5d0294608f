//! One exportable page, and its mapping in this process.
//!
//! A descriptor shows a whole page, so shared memory never lies on a heap's pages. It has one of its own,
//! cleared before anything is written. One page of any size needs one descriptor and one import, and NCCL
//! sees no buffer that spans two mappings.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use gpu_alloc::Buffer;
use gpu_core::internal::{Reclaim, ignore_poison, lock, or_leak};
use gpu_core::sys::{DriverError, MemoryKind, PageOptions, RawPage, Status};
use gpu_core::{Limit, OutOfMemory};
use rustix::io::{FdFlags, fcntl_setfd};

use crate::{Address, CoreError, Device, Error, Result, Stream};

/// Up to this many streams, none is looked at to see whether it can be forgotten.
const FEW_USERS: usize = 8;

/// Its drop blocks until the streams that have used it are idle.
pub(crate) struct Segment {
    /// Where the buffers are at home until their first use.
    home: Stream,
    page: RawPage,
    bytes: usize,
    /// 0 until addresses have been reserved.
    address: Address,
    mapped: bool,
    /// The streams that all work on the memory is ordered before, once its buffers have been dropped.
    /// Each of those buffers holds a clone.
    users: Mutex<Vec<Arc<Stream>>>,
}

impl Segment {
    /// At least `bytes` of zeros, which this process may write. `GPURT_MEMORY_LIMIT` applies to each by itself.
    pub(crate) fn create(device: &Device, bytes: usize) -> Result<Self> {
        let (ordinal, options) = (device.ordinal(), PageOptions::exportable());
        let granule = device.driver()?.page_granularity_with(ordinal, options);
        let bytes = bytes.max(1).next_multiple_of(granule.map_err(explain(device, 0))?.max(1));
        if let Some(limit) = Limit::from_environment()?.filter(|limit| bytes > limit.bytes) {
            return Err(no_room(device, bytes, Some(limit)).into());
        }
        let (home, driver) = (device.stream()?, device.driver()?);
        let is_full = |error: &DriverError| error.status == Status::OUT_OF_MEMORY;
        let create = || driver.page_create_with(ordinal, bytes, options);
        let page = Reclaim::new(device).of(bytes).run(is_full, create);
        let segment = Self::map(home, page.map_err(explain(device, bytes))?, bytes)?;
        // SAFETY: this is the whole mapping, and nothing else knows of it yet.
        unsafe {
            driver.grant_access(ordinal, segment.address, bytes)?;
            driver.fill(ordinal, segment.address, 0, bytes, segment.home.raw_internal())?;
        }
        segment.home.synchronize()?;
        Ok(segment)
    }

    /// Another process's page, with no access yet. The driver refuses a size that is not the page's.
    pub(crate) fn import(device: &Device, page: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let home = device.stream()?;
        Self::map(home, device.driver()?.page_import(device.ordinal(), page)?, bytes)
    }

    fn map(home: Stream, page: RawPage, bytes: usize) -> Result<Self> {
        let (device, users) = (home.device().clone(), Mutex::default());
        let mut segment = Self { home, page, bytes, address: 0, mapped: false, users };
        segment.address = device.driver()?.reserve(device.ordinal(), bytes)?;
        // SAFETY: the page is live, and the addresses are new.
        unsafe { device.driver()?.map(device.ordinal(), segment.address, bytes, page) }?;
        segment.mapped = true;
        Ok(segment)
    }

    pub(crate) fn allow_writes(&self) -> Result<()> {
        let device = self.device();
        // SAFETY: this is the whole mapping.
        Ok(unsafe { device.driver()?.grant_access(device.ordinal(), self.address, self.bytes) }?)
    }

    /// # Safety
    ///
    /// No queued or future work may write the memory.
    pub(crate) unsafe fn allow_only_reads(&self) -> Result<()> {
        let (device, Self { address, bytes, .. }) = (self.device(), self);
        // SAFETY: this is the whole mapping, and the caller vouches for the rest.
        Ok(unsafe { device.driver()?.grant_read_access(device.ordinal(), *address, *bytes) }?)
    }

    pub(crate) fn export(&self) -> Result<OwnedFd> {
        let device = self.device();
        // SAFETY: the page lives as long as `self`.
        let page = unsafe { device.driver()?.page_export(device.ordinal(), self.page) }?;
        // A child that inherited it would keep the memory allocated.
        fcntl_setfd(&page, FdFlags::CLOEXEC).map_err(Error::io("export a page"))?;
        Ok(page)
    }

    pub(crate) fn device(&self) -> &Device {
        self.home.device()
    }

    pub(crate) fn home(&self) -> &Stream {
        &self.home
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes the drop wait for `stream`: for all of its work while the result lives, and else for what it
    /// holds when the result is dropped.
    pub(crate) fn used_on(&self, stream: &Stream) -> Arc<Stream> {
        let mut users = lock(&self.users);
        if let Some(user) = users.iter().find(|user| ***user == *stream) {
            return user.clone();
        }
        // A server may make a stream for each request.
        let mut finished = Vec::new();
        if users.len() >= users.capacity().max(FEW_USERS) {
            let is_finished = |user: &mut Arc<Stream>| {
                Arc::get_mut(user).is_some_and(|user| user.is_idle_relaxed().unwrap_or(false))
            };
            finished.extend(users.extract_if(.., is_finished));
            let kept = users.len();
            users.reserve(kept);
        }
        let user = Arc::new(stream.clone());
        users.push(user.clone());
        // A borrowed stream's owner may do anything as it is dropped.
        drop(users);
        user
    }

    /// Blocks until the streams that have used it are idle, or their context has failed.
    pub(crate) fn quiesce(&self) {
        let users = lock(&self.users).clone();
        for stream in users.iter().map(|user| &**user).chain([&self.home]) {
            if let Err(error) = stream.quiesce() {
                tracing::debug!(%error, "work on shared memory has failed");
            }
        }
    }

    /// A buffer over part of the memory, at home on `user`, which keeps the segment alive.
    ///
    /// # Safety
    ///
    /// The range must lie in the segment, and `user` must be from [`used_on`](Self::used_on). Earlier uses
    /// of the range must be ordered before the end of that stream, and later ones go through the buffer.
    pub(crate) unsafe fn buffer(
        self: &Arc<Self>,
        offset: usize,
        bytes: usize,
        user: &Arc<Stream>,
    ) -> Result<Buffer<u8>> {
        let (address, owner) = (self.address + offset as Address, (user.clone(), self.clone()));
        // SAFETY: as the caller promises, and the segment's drop waits for `user` before it unmaps.
        Ok(unsafe { Buffer::from_raw(address, bytes, user, owner) }?)
    }
}

/// Gives a refused page its figures, and a missing ability its name.
fn explain(device: &Device, bytes: usize) -> impl FnOnce(DriverError) -> CoreError {
    move |error| match error.status {
        Status::OUT_OF_MEMORY => no_room(device, bytes, None),
        Status::NOT_SUPPORTED => {
            CoreError::Unsupported { device: device.ordinal(), feature: "exportable pages" }
        }
        _ => error.into(),
    }
}

fn no_room(device: &Device, bytes: usize, limit: Option<Limit>) -> CoreError {
    let mut error = OutOfMemory::new(device.ordinal(), MemoryKind::Device, bytes);
    (error.free, error.limit) = (device.memory_info().ok().map(|memory| memory.free), limit);
    error.into()
}

impl Drop for Segment {
    fn drop(&mut self) {
        if gpu_core::sys::fork::is_child() {
            return ignore_poison(self.users.get_mut()).drain(..).for_each(std::mem::forget);
        }
        self.quiesce();
        let (device, ordinal) = (self.device(), self.device().ordinal());
        let (page, address, bytes) = (self.page, self.address, self.bytes);
        // SAFETY: each step gives back what this value made, and no work is left that uses it.
        unsafe {
            let unmap = || Ok(device.driver()?.unmap(ordinal, address, bytes)?);
            if (!self.mapped || or_leak("shared memory", unmap)) && address != 0 {
                or_leak("addresses", || Ok(device.driver()?.unreserve(ordinal, address, bytes)?));
            }
            or_leak("a shared page", || Ok(device.driver()?.page_release(ordinal, page)?));
        }
    }
}
