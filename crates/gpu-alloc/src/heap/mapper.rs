//! The driver's virtual-memory calls, each all or nothing.

use std::time::Duration;

use gpu_core::internal::or_leak;
use gpu_core::sys::{Address, RawPage};
use gpu_core::{Device, Result};

use super::pages::Page;
use crate::peers::Peers;

pub(super) struct Mapper {
    device: Device,
    pub(super) pages_mapped: u64,
    pub(super) time: Duration,
}

impl Mapper {
    pub(super) fn new(device: &Device) -> Self {
        Self { device: device.clone(), pages_mapped: 0, time: Duration::ZERO }
    }

    pub(super) fn reserve(&self, len: u64) -> Result<Address> {
        Ok(self.device.driver()?.reserve(self.device.ordinal(), len as usize)?)
    }

    /// # Safety
    ///
    /// The range must be one whole reservation with nothing mapped.
    pub(super) unsafe fn unreserve(&self, start: Address, len: u64) -> Result<()> {
        // SAFETY: as the caller promises.
        Ok(unsafe { self.device.driver()?.unreserve(self.device.ordinal(), start, len as usize) }?)
    }

    pub(super) fn create(&self, len: u64) -> Result<RawPage> {
        Ok(self.device.driver()?.page_create(self.device.ordinal(), len as usize)?)
    }

    /// Gives up a page from `create`, which the caller then forgets.
    pub(super) fn release(&self, page: RawPage) {
        or_leak("a page", || {
            // SAFETY: the page is live, and the driver keeps its memory for any mapping that remains.
            Ok(unsafe { self.device.driver()?.page_release(self.device.ordinal(), page) }?)
        });
    }

    /// Maps `pages` side by side at reserved, unmapped addresses from `start`, ready for use.
    pub(super) fn map(&mut self, start: Address, pages: &[Page]) -> Result<()> {
        let (device, ordinal) = (&self.device, self.device.ordinal());
        let mut mapped = 0;
        let mut map_all = || -> Result<()> {
            for page in pages {
                // SAFETY: the page is live, and the driver refuses an address that is in use.
                unsafe {
                    device.driver()?.map(ordinal, start + mapped, page.len as usize, page.raw)
                }?;
                mapped += page.len;
            }
            // SAFETY: these are the mappings just made.
            unsafe { device.driver()?.grant_access(ordinal, start, mapped as usize) }?;
            let lengths = pages.iter().map(|page| page.len);
            // SAFETY: they are live, and `unmap` below is what ends them.
            unsafe { Peers::of(device)?.add_pages(device, start, lengths) }
        };
        let result = map_all();
        if result.is_ok() {
            self.pages_mapped += pages.len() as u64;
        } else if mapped > 0 {
            // SAFETY: nobody has been told of these addresses, so no work uses them.
            or_leak("a mapping", || unsafe { self.unmap(start, mapped) });
        }
        result
    }

    /// # Safety
    ///
    /// The range must be whole mappings that no queued or future work uses.
    pub(super) unsafe fn unmap(&self, start: Address, len: u64) -> Result<()> {
        Peers::of(&self.device)?.unmap(start, len, || {
            // SAFETY: as the caller promises.
            Ok(unsafe { self.device.driver()?.unmap(self.device.ordinal(), start, len as usize) }?)
        })
    }
}
