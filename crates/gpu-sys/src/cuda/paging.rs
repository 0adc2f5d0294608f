//! Describing pages, and who may use them, to the virtual memory calls.
//!
//! cudarc's enums lack the host's location types under its older version features, and a Rust enum
//! may not hold a value that it does not list. So the structures are declared here with integers.

use cudarc::driver::sys;

use super::{Cuda, call};
use crate::{Address, DriverError, DriverResult, PageOptions, Version};

/// The first driver with `CU_MEM_LOCATION_TYPE_HOST_NUMA`.
const HOST_PAGES_SINCE: Version = Version::new(12, 2);
/// `CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID`.
pub(super) const HOST_NUMA_ID: u32 = 134;
/// `CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED`.
const HOST_PAGES_SUPPORTED: u32 = 141;
/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub(super) const DESCRIPTOR: u32 = 1;

/// A `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Place {
    kind: u32,
    id: u32,
}

impl Place {
    fn device(ordinal: u32) -> Self {
        Self { kind: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32, id: ordinal }
    }

    /// `CU_MEM_LOCATION_TYPE_HOST_NUMA`.
    fn host(node: u32) -> Self {
        Self { kind: 3, id: node }
    }
}

/// A `CUmemAccessDesc`.
#[repr(C)]
struct Grant {
    to: Place,
    access: sys::CUmemAccess_flags,
}

/// A `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct PageProperties {
    kind: sys::CUmemAllocationType,
    handle_types: u32,
    place: Place,
    win32_metadata: usize,
    flags: [u8; 8],
}

const _: () = assert!(size_of::<Grant>() == size_of::<sys::CUmemAccessDesc>());
const _: () = assert!(size_of::<PageProperties>() == size_of::<sys::CUmemAllocationProp>());

impl PageProperties {
    /// For the driver only: Rust code may not read through it.
    pub(super) fn as_ptr(&self) -> *const sys::CUmemAllocationProp {
        std::ptr::from_ref(self).cast()
    }
}

impl Cuda {
    /// Fails as `call` if the device cannot have such pages.
    pub(super) fn page_properties(
        &self,
        device: u32,
        options: PageOptions,
        call: &'static str,
    ) -> DriverResult<PageProperties> {
        let place = if options.is_on_host() {
            self.nearest_host(device, call)?
        } else {
            Place::device(device)
        };
        let kind = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let handle_types = if options.is_exportable() { DESCRIPTOR } else { 0 };
        Ok(PageProperties { kind, handle_types, place, win32_metadata: 0, flags: [0; 8] })
    }

    /// # Safety
    ///
    /// As [`Driver::grant_host_access`](crate::Driver::grant_host_access).
    pub(super) unsafe fn grant_to_all(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        let host = self.nearest_host(device, "cuMemSetAccess")?;
        let places = (0..self.contexts.len() as u32).map(Place::device).chain([host]);
        let access = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let grants: Vec<_> = places.map(|to| Grant { to, access }).collect();
        // SAFETY: the array holds that many descriptors, and the caller vouches for the range.
        self.within(device, || unsafe {
            call!(self.api, cuMemSetAccess(address, bytes, grants.as_ptr().cast(), grants.len()))
        })
    }

    /// The NUMA node for the host pages of `device`.
    fn nearest_host(&self, device: u32, call: &'static str) -> DriverResult<Place> {
        let device = self.device(device)?;
        // Drivers before 12.9 have host pages but refuse the question, so only a "no" counts.
        if self.version < HOST_PAGES_SINCE || self.attribute(device, HOST_PAGES_SUPPORTED) == Ok(0)
        {
            return Err(DriverError::unsupported(call));
        }
        // A machine without NUMA answers -1, and all of its memory is node 0.
        Ok(Place::host(u32::try_from(self.attribute(device, HOST_NUMA_ID)?).unwrap_or(0)))
    }
}
