//! Physical memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use gpu_core::internal::{lock, not_forked, or_leak};
use gpu_core::sys::{PageOptions, RawPage};
use gpu_core::{Device, Result};

/// One physical allocation. It is mapped and released only as a whole.
///
/// While its space sleeps it is *vacant*: it keeps its size and its mappings' addresses, and has no memory.
pub(crate) struct Page {
    source: Arc<PageSource>,
    raw: Mutex<Option<RawPage>>,
    len: u64,
    serial: u64,
}

/// What the pages of one space have in common.
pub(super) struct PageSource {
    pub(super) device: Device,
    pub(super) options: PageOptions,
    /// The bytes of the pages that are not vacant.
    pub(super) resident: AtomicU64,
}

impl Page {
    pub(super) fn create(source: &Arc<PageSource>, len: u64, serial: u64) -> Result<Arc<Self>> {
        let page = Self { source: source.clone(), raw: Mutex::new(None), len, serial };
        page.memory()?;
        Ok(Arc::new(page))
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// How many pages its space had created before it.
    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    /// Its memory, which is new if it was vacant.
    pub(super) fn memory(&self) -> Result<RawPage> {
        not_forked()?;
        let (PageSource { device, options, resident }, mut raw) = (&*self.source, lock(&self.raw));
        if let Some(raw) = *raw {
            return Ok(raw);
        }
        let new =
            device.driver()?.page_create_with(device.ordinal(), self.len as usize, *options)?;
        resident.fetch_add(self.len, Relaxed);
        Ok(*raw.insert(new))
    }

    /// Gives its memory to the driver, if it has any. A failure changes nothing.
    ///
    /// # Safety
    ///
    /// The driver must have no mapping of it.
    pub(super) unsafe fn vacate(&self) -> Result<()> {
        not_forked()?;
        let (PageSource { device, resident, .. }, mut raw) = (&*self.source, lock(&self.raw));
        if let Some(handle) = *raw {
            // SAFETY: the handle is this page's own, and is forgotten next.
            unsafe { device.driver()?.page_release(device.ordinal(), handle) }?;
            resident.fetch_sub(self.len, Relaxed);
            *raw = None;
        }
        Ok(())
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: every mapping would have kept it alive.
        or_leak("a page", || unsafe { self.vacate() });
    }
}
