//! The choices that are made when a page is created.

/// What kind of page [`Driver::page_create_with`](crate::Driver::page_create_with) makes. The
/// default is a page of the device's own memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PageOptions {
    on_host: bool,
    exportable: bool,
}

impl PageOptions {
    /// A page of pinned host memory, on the NUMA node nearest to the device (CUDA 12.2).
    ///
    /// Unlike `cuMemHostAlloc` and `cuMemFreeHost`, creating and releasing such a page neither
    /// waits for the device nor holds up other threads' launches.
    pub const fn on_host() -> Self {
        Self { on_host: true, exportable: false }
    }

    /// A page of the device's memory that can be exported to another process as a file descriptor.
    pub const fn exportable() -> Self {
        Self { on_host: false, exportable: true }
    }

    /// Whether the page can be exported.
    pub const fn is_exportable(self) -> bool {
        self.exportable
    }

    /// Whether the page is host memory.
    pub const fn is_on_host(self) -> bool {
        self.on_host
    }
}

/// What an address of device memory lies in. See [`Driver::allocation_at`](crate::Driver::allocation_at).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The first address of the allocation, or of the one mapping.
    pub start: crate::Address,
    /// Its size.
    pub bytes: usize,
    /// Whether it is a page that `cuMemMap` has mapped.
    pub mapped: bool,
}

impl Allocation {
    /// For a driver to describe one.
    pub const fn new(start: crate::Address, bytes: usize, mapped: bool) -> Self {
        Self { start, bytes, mapped }
    }
}
