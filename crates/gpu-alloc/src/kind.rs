//! Kinds of memory, as types.

use gpu_core::sys::MemoryKind;

mod sealed {
    pub trait Sealed {}
}

/// Where a buffer lives: [`OnDevice`], [`Pinned`] or [`Managed`].
pub trait Kind: sealed::Sealed + Copy + std::fmt::Debug + Send + Sync + 'static {
    /// The same, as a value.
    const KIND: MemoryKind;
}

/// A kind that the host can read and write directly.
pub trait HostVisible: Kind {}

macro_rules! kind {
    ($(#[$doc:meta])* $name:ident = $value:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}

        impl sealed::Sealed for $name {}

        impl Kind for $name {
            const KIND: MemoryKind = MemoryKind::$value;
        }
    };
}

kind!(
    /// Memory on one device.
    OnDevice = Device
);
kind!(
    /// Page-locked host memory, which every device can use and copy at the speed of the link.
    Pinned = Pinned
);
kind!(
    /// Memory that moves between the host and devices on demand.
    Managed = Managed
);

impl HostVisible for Pinned {}
impl HostVisible for Managed {}
