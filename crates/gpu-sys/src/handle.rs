//! Raw handles. They own nothing, and hold the same bits as CUDA's handles.

use cudarc::driver::sys;

/// An address in CUDA's unified address space: a `CUdeviceptr`, or a host pointer's value.
pub type Address = u64;

macro_rules! pointer_handle {
    ($(#[$doc:meta])* $name:ident, $cuda:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[repr(transparent)]
        pub struct $name(pub usize);

        impl From<sys::$cuda> for $name {
            #[inline]
            fn from(handle: sys::$cuda) -> Self {
                Self(handle as usize)
            }
        }

        impl From<$name> for sys::$cuda {
            #[inline]
            fn from(handle: $name) -> Self {
                handle.0 as Self
            }
        }
    };
}

pointer_handle!(
    /// A `CUstream`.
    RawStream, CUstream
);
pointer_handle!(
    /// A `CUevent`.
    RawEvent, CUevent
);
pointer_handle!(
    /// A `CUmemoryPool`.
    RawPool, CUmemoryPool
);
pointer_handle!(
    /// A `CUmodule`.
    RawModule, CUmodule
);
pointer_handle!(
    /// A `CUfunction`. It lives as long as its module.
    RawFunction, CUfunction
);
pointer_handle!(
    /// A `CUcontext`.
    RawContext, CUcontext
);
pointer_handle!(
    /// A `CUgraphExec`: a graph that is ready to launch.
    RawGraph, CUgraphExec
);

/// A `CUmemGenericAllocationHandle`: physical memory that is mapped whole or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct RawPage(pub u64);

impl RawStream {
    /// The null stream, which to the driver is the same as [`LEGACY`](Self::LEGACY).
    pub const NULL: Self = Self(0);
    /// The legacy default stream. It waits for every per-thread stream, and they wait for it.
    pub const LEGACY: Self = Self(1);
    /// The per-thread default stream: a different stream on each thread.
    pub const PER_THREAD: Self = Self(2);

    /// Whether this is one of the three default handles, which name no device by themselves.
    #[inline]
    pub const fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }
}
