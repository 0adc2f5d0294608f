//! The seam between the safe crates and whatever runs the work.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::ops::{BitOr, RangeInclusive};
#[cfg(unix)]
use std::os::fd::{BorrowedFd, OwnedFd};

use crate::{
    Address, Annotation, CaptureMode, DriverError, DriverResult, LaunchShape, PageOptions, Pitched,
    Properties, RawContext, RawEvent, RawFunction, RawGraph, RawModule, RawPage, RawPool,
    RawStream, Version,
};

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// On one device.
    Device,
    /// On the host, page-locked, and usable by every device.
    Pinned,
    /// Moved between host and devices on demand.
    Managed,
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Device => "device",
            Self::Pinned => "pinned",
            Self::Managed => "managed",
        })
    }
}

/// A place where managed memory can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// Host memory.
    Host,
    /// The device with this ordinal.
    Device(u32),
}

/// A hint on how managed memory will be used. It changes speed, never results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Advice {
    /// Whether each reader should get a copy of its own.
    ReadMostly(bool),
    /// Where the pages should stay; `None` takes the hint back.
    PreferredLocation(Option<Location>),
    /// Keep the pages mapped for this location, wherever they are.
    AccessedBy(Location),
    /// Takes back [`AccessedBy`](Self::AccessedBy).
    NotAccessedBy(Location),
}

/// Options of an event, combined with `|`. The default has none and is the fastest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EventFlags(u8);

impl EventFlags {
    /// No option.
    pub const NONE: Self = Self(0);
    /// Take a timestamp, so that elapsed time can be measured.
    pub const TIMING: Self = Self(1);
    /// Sleep rather than spin in a synchronize.
    pub const BLOCKING_SYNC: Self = Self(2);
    /// Allow sharing with another process. CUDA refuses this together with timing.
    pub const INTERPROCESS: Self = Self(4);

    /// Whether every option of `other` is set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for EventFlags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The bytes of a stream-ordered pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// Taken from the device.
    pub reserved: usize,
    /// Given out.
    pub used: usize,
}

/// A function that a stream calls on a driver thread. It may call no driver function.
pub type HostFunction = unsafe extern "C" fn(data: *mut c_void);

/// The CUDA driver, or something that behaves as it does.
///
/// Each method is one driver call, with the meaning and the status codes of the CUDA function that
/// its description names. It works in the primary context of `device`, from any thread, and leaves
/// the thread's current context as it was. Methods for optional abilities answer "not supported"
/// by default, and so will every method added later.
///
/// # Safety
///
/// An implementation must keep CUDA's promises: work on a stream runs in order, waits and
/// synchronizes do wait, and live allocations never overlap. Pinned and managed addresses must be
/// valid host pointers to initialised bytes, and so must those that
/// [`grant_host_access`](Self::grant_host_access) has opened. Any bytes will do, but safe code may
/// read them before it writes them.
///
/// A caller of the `unsafe` methods must pass live handles of this driver, each stream with its own
/// device. Memory given to queued work must stay valid, and free of conflicting use, until that
/// work has run. Nothing may be freed, unmapped or destroyed twice, and no memory while queued work
/// uses it.
#[allow(unused_variables, reason = "the names document the defaulted methods")]
#[allow(clippy::missing_safety_doc, reason = "one contract, above, covers every method")]
pub unsafe trait Driver: Send + Sync + 'static {
    /// A short name for messages: `cuda` or `sim`.
    fn name(&self) -> &'static str;
    /// `cuDriverGetVersion`.
    fn version(&self) -> Version;
    /// `cuDeviceGetCount`.
    fn device_count(&self) -> u32;
    /// `cuDeviceGetAttribute`, for all of them. Makes no context.
    fn properties(&self, device: u32) -> DriverResult<Properties>;
    /// `cuDevicePrimaryCtxRetain`. The context then lives as long as the driver.
    fn context(&self, device: u32) -> DriverResult<RawContext>;
    /// `cuDevicePrimaryCtxGetState`: whether anything in this process has made the device's primary
    /// context. Makes no context.
    fn context_is_active(&self, device: u32) -> DriverResult<bool> {
        Err(DriverError::unsupported("cuDevicePrimaryCtxGetState"))
    }
    /// `cuCtxPushCurrent`, for libraries that work in the thread's current context. This and the
    /// next are the only methods that change it.
    fn context_push(&self, device: u32) -> DriverResult<()> {
        Err(DriverError::unsupported("cuCtxPushCurrent_v2"))
    }
    /// `cuCtxPopCurrent`. It must undo this thread's last push, which was for `device`.
    unsafe fn context_pop(&self, device: u32) -> DriverResult<()> {
        Err(DriverError::unsupported("cuCtxPopCurrent_v2"))
    }
    /// `cuThreadExchangeStreamCaptureMode`: this thread's calls no longer spoil other threads'
    /// captures in global mode.
    fn relax_thread(&self, device: u32) -> DriverResult<()> {
        Err(DriverError::unsupported("cuThreadExchangeStreamCaptureMode"))
    }
    /// `cuThreadExchangeStreamCaptureMode`: sets this thread's mode, and gives the one that it had.
    fn exchange_capture_mode(&self, device: u32, mode: CaptureMode) -> DriverResult<CaptureMode> {
        Err(DriverError::unsupported("cuThreadExchangeStreamCaptureMode"))
    }
    /// `cuMemGetInfo`: free and total bytes.
    fn memory_info(&self, device: u32) -> DriverResult<(usize, usize)>;
    /// `cuCtxSynchronize`.
    fn synchronize(&self, device: u32) -> DriverResult<()>;

    /// `cuCtxGetStreamPriorityRange`. A lower number is more urgent.
    fn stream_priorities(&self, device: u32) -> DriverResult<RangeInclusive<i32>>;
    /// `cuStreamCreateWithPriority`, non-blocking. The priority is clamped to the device's range.
    fn stream_create(&self, device: u32, priority: i32) -> DriverResult<RawStream>;
    /// `cuStreamDestroy`. Queued work still runs, and the handle may be reused before it has.
    unsafe fn stream_destroy(&self, device: u32, stream: RawStream) -> DriverResult<()>;
    /// `cuStreamGetPriority`.
    unsafe fn stream_priority(&self, device: u32, stream: RawStream) -> DriverResult<i32>;
    /// `cuStreamGetId`: a number that, unlike the handle, is never reused.
    unsafe fn stream_id(&self, device: u32, stream: RawStream) -> DriverResult<u64>;
    /// `cuStreamGetCtx`, then `cuCtxGetDevice`: the ordinal of the device that `stream` belongs to,
    /// which here need not be `device`. A default handle means `device`. It makes no context on
    /// another device, and is allowed while the stream is capturing.
    unsafe fn stream_device(&self, device: u32, stream: RawStream) -> DriverResult<u32> {
        Err(DriverError::unsupported("cuStreamGetCtx"))
    }
    /// `cuStreamQuery`: whether all queued work has run.
    unsafe fn stream_query(&self, device: u32, stream: RawStream) -> DriverResult<bool>;
    /// `cuStreamSynchronize`.
    unsafe fn stream_synchronize(&self, device: u32, stream: RawStream) -> DriverResult<()>;
    /// `cuStreamWaitEvent`. The event may be any device's.
    unsafe fn stream_wait(
        &self,
        device: u32,
        stream: RawStream,
        event: RawEvent,
    ) -> DriverResult<()>;
    /// `cuStreamIsCapturing`; a spoiled capture counts too. The legacy stream gives
    /// `STREAM_CAPTURE_IMPLICIT` while a stream that it would wait for is capturing.
    unsafe fn stream_is_capturing(&self, device: u32, stream: RawStream) -> DriverResult<bool> {
        Ok(false)
    }
    /// `cuLaunchHostFunc`. `function` is called with `data`, unless the context has failed.
    unsafe fn host_function(
        &self,
        device: u32,
        stream: RawStream,
        function: HostFunction,
        data: *mut c_void,
    ) -> DriverResult<()>;

    /// `cuStreamBeginCapture`, in relaxed mode, so that no thread is kept from allocating.
    unsafe fn capture_begin(&self, device: u32, stream: RawStream) -> DriverResult<()> {
        Err(DriverError::unsupported("cuStreamBeginCapture_v2"))
    }
    /// `cuStreamBeginCapture` in any mode, as another library may call it.
    unsafe fn capture_begin_in(
        &self,
        device: u32,
        stream: RawStream,
        mode: CaptureMode,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuStreamBeginCapture_v2"))
    }
    /// `cuStreamGetCaptureInfo`: whether `stream` is in a capture, not spoiled, in which its next work
    /// would come after nothing.
    unsafe fn capture_is_empty(&self, device: u32, stream: RawStream) -> DriverResult<bool> {
        Err(DriverError::unsupported("cuStreamGetCaptureInfo_v2"))
    }
    /// `cuStreamEndCapture`, then `cuGraphInstantiate`. The capture is over even if this fails.
    unsafe fn capture_end(&self, device: u32, stream: RawStream) -> DriverResult<RawGraph> {
        Err(DriverError::unsupported("cuStreamEndCapture"))
    }
    /// As [`capture_end`](Self::capture_end). Each time the device has no memory to instantiate the
    /// graph, it calls `make_room`, and tries again if that returns true.
    unsafe fn capture_end_with(
        &self,
        device: u32,
        stream: RawStream,
        make_room: &mut dyn FnMut() -> bool,
    ) -> DriverResult<RawGraph> {
        // SAFETY: as the caller promises.
        unsafe { self.capture_end(device, stream) }
    }
    /// `cuGraphLaunch`. All that the captured work uses must still be valid, and two threads may
    /// not launch one graph at once.
    unsafe fn graph_launch(
        &self,
        device: u32,
        graph: RawGraph,
        stream: RawStream,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuGraphLaunch"))
    }
    /// `cuGraphExecDestroy`. Launches that are already queued still run.
    unsafe fn graph_destroy(&self, device: u32, graph: RawGraph) -> DriverResult<()> {
        Err(DriverError::unsupported("cuGraphExecDestroy"))
    }

    /// `cuEventCreate`.
    fn event_create(&self, device: u32, flags: EventFlags) -> DriverResult<RawEvent>;
    /// `cuEventDestroy`. Waits that are already queued keep working.
    unsafe fn event_destroy(&self, device: u32, event: RawEvent) -> DriverResult<()>;
    /// `cuEventRecord`. Event and stream are on the same device.
    unsafe fn event_record(
        &self,
        device: u32,
        event: RawEvent,
        stream: RawStream,
    ) -> DriverResult<()>;
    /// `cuCtxRecordEvent` (CUDA 12.5): covers the work of every stream, destroyed ones too.
    unsafe fn event_record_device(&self, device: u32, event: RawEvent) -> DriverResult<()> {
        Err(DriverError::unsupported("cuCtxRecordEvent"))
    }
    /// `cuEventQuery`. An event that was never recorded is complete.
    unsafe fn event_query(&self, device: u32, event: RawEvent) -> DriverResult<bool>;
    /// `cuEventSynchronize`.
    unsafe fn event_synchronize(&self, device: u32, event: RawEvent) -> DriverResult<()>;
    /// `cuEventElapsedTime`, in milliseconds.
    unsafe fn event_elapsed(
        &self,
        device: u32,
        start: RawEvent,
        end: RawEvent,
    ) -> DriverResult<f32>;

    /// `cuMemAlloc`, `cuMemHostAlloc` (portable and mapped) or `cuMemAllocManaged`. The address is
    /// a multiple of 256. `bytes` is not 0.
    fn allocate(&self, device: u32, kind: MemoryKind, bytes: usize) -> DriverResult<Address>;
    /// `cuMemFree` or `cuMemFreeHost`.
    unsafe fn free(&self, device: u32, kind: MemoryKind, address: Address) -> DriverResult<()>;
    /// `cuMemcpyAsync`, between any two kinds of memory, pageable too.
    unsafe fn copy(
        &self,
        device: u32,
        to: Address,
        from: Address,
        bytes: usize,
        stream: RawStream,
    ) -> DriverResult<()>;
    /// `cuMemsetD8Async`.
    unsafe fn fill(
        &self,
        device: u32,
        to: Address,
        value: u8,
        bytes: usize,
        stream: RawStream,
    ) -> DriverResult<()>;
    /// `cuMemAdvise`.
    unsafe fn advise(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
        advice: Advice,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemAdvise"))
    }
    /// `cuMemPrefetchAsync`.
    unsafe fn prefetch(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
        to: Location,
        stream: RawStream,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemPrefetchAsync"))
    }

    /// `cuModuleLoadDataEx`, of PTX (which needs no final zero), a cubin or a fatbin. The compiler's
    /// errors are appended to `log`. A binary must be whole: the driver trusts its headers.
    unsafe fn module_load(
        &self,
        device: u32,
        image: &[u8],
        log: &mut String,
    ) -> DriverResult<RawModule> {
        Err(DriverError::unsupported("cuModuleLoadDataEx"))
    }
    /// `cuModuleUnload`. No launch of its functions may still be queued.
    unsafe fn module_unload(&self, device: u32, module: RawModule) -> DriverResult<()> {
        Err(DriverError::unsupported("cuModuleUnload"))
    }
    /// `cuModuleGetFunction`.
    unsafe fn module_function(
        &self,
        device: u32,
        module: RawModule,
        name: &CStr,
    ) -> DriverResult<RawFunction> {
        Err(DriverError::unsupported("cuModuleGetFunction"))
    }
    /// `cuFuncSetAttribute` for the most dynamic shared memory that a launch may ask for.
    unsafe fn function_allow_shared(
        &self,
        device: u32,
        function: RawFunction,
        bytes: u32,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuFuncSetAttribute"))
    }
    /// `cuLaunchKernel`. `parameters` holds the bytes of each of the kernel's parameters, in order
    /// and in its size. They are copied during the call.
    unsafe fn launch_kernel(
        &self,
        device: u32,
        function: RawFunction,
        shape: LaunchShape,
        parameters: &[&[u8]],
        stream: RawStream,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuLaunchKernel"))
    }

    /// `cuMemPoolCreate`. The pool keeps nothing across a synchronize until told to.
    fn pool_create(&self, device: u32) -> DriverResult<RawPool> {
        Err(DriverError::unsupported("cuMemPoolCreate"))
    }
    /// `cuMemPoolDestroy`. Frees that are already queued still happen.
    unsafe fn pool_destroy(&self, device: u32, pool: RawPool) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemPoolDestroy"))
    }
    /// `cuMemPoolSetAttribute` for the release threshold: the bytes kept across a synchronize.
    unsafe fn pool_keep(&self, device: u32, pool: RawPool, bytes: u64) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemPoolSetAttribute"))
    }
    /// `cuDeviceSetMemPool`: the pool serves `cuMemAllocAsync` until it is destroyed or replaced.
    unsafe fn pool_install(&self, device: u32, pool: RawPool) -> DriverResult<()> {
        Err(DriverError::unsupported("cuDeviceSetMemPool"))
    }
    /// `cuDeviceGetMemPool` and `cuDeviceGetDefaultMemPool`: the pool that serves `cuMemAllocAsync`,
    /// and then the default one if that is another.
    fn device_pools(&self, device: u32) -> DriverResult<Vec<RawPool>> {
        Err(DriverError::unsupported("cuDeviceGetMemPool"))
    }
    /// `cuMemAllocFromPoolAsync`. The address is a multiple of 256.
    unsafe fn pool_allocate(
        &self,
        device: u32,
        pool: RawPool,
        bytes: usize,
        stream: RawStream,
    ) -> DriverResult<Address> {
        Err(DriverError::unsupported("cuMemAllocFromPoolAsync"))
    }
    /// `cuMemFreeAsync`. Work ordered before it on `stream` may still use the memory.
    unsafe fn pool_free(
        &self,
        device: u32,
        address: Address,
        stream: RawStream,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemFreeAsync"))
    }
    /// `cuMemPoolTrimTo`. Only frees that the host has seen complete can be released.
    unsafe fn pool_trim(&self, device: u32, pool: RawPool, keep: usize) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemPoolTrimTo"))
    }
    /// `cuMemPoolGetAttribute`.
    unsafe fn pool_usage(&self, device: u32, pool: RawPool) -> DriverResult<PoolUsage> {
        Err(DriverError::unsupported("cuMemPoolGetAttribute"))
    }

    /// `cuMemcpy2DAsync`: `rows` rows of `width` bytes. Each pitch is from `width` to 2³¹ − 1.
    unsafe fn copy_2d(
        &self,
        device: u32,
        to: Pitched,
        from: Pitched,
        width: usize,
        rows: usize,
        stream: RawStream,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemcpy2DAsync"))
    }
    /// `cuMemcpyBatchAsync` (CUDA 12.8): one copy for each index of the three slices, in no order
    /// among themselves. Nothing may be empty, and the stream may not be the legacy one.
    unsafe fn copy_batch(
        &self,
        device: u32,
        to: &[Address],
        from: &[Address],
        bytes: &[usize],
        stream: RawStream,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemcpyBatchAsync"))
    }
    /// `cuMemsetD16Async` or `cuMemsetD32Async`: `count` times a `pattern` of 2 or 4 bytes, from an
    /// address that is a multiple of its length.
    unsafe fn fill_pattern(
        &self,
        device: u32,
        to: Address,
        pattern: &[u8],
        count: usize,
        stream: RawStream,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemsetD32Async"))
    }
    /// `cuMemHostRegister` (portable and mapped): pins the caller's own memory, which must stay valid
    /// until it is unregistered. "Not supported" where the device would see it at another address.
    unsafe fn host_register(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemHostRegister"))
    }
    /// `cuMemHostUnregister`.
    unsafe fn host_unregister(&self, device: u32, address: Address) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemHostUnregister"))
    }
    /// `cuDeviceCanAccessPeer`: whether `device` could reach the memory of `peer`.
    fn peer_possible(&self, device: u32, peer: u32) -> DriverResult<bool> {
        Ok(false)
    }
    /// `cuCtxEnablePeerAccess`: lets `device` reach the plain allocations of `peer`.
    fn peer_enable(&self, device: u32, peer: u32) -> DriverResult<()> {
        Err(DriverError::unsupported("cuCtxEnablePeerAccess"))
    }
    /// `cuMemPoolSetAccess`: lets `device` read and write the memory of another device's pool.
    unsafe fn pool_grant_access(&self, device: u32, pool: RawPool) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemPoolSetAccess"))
    }

    /// `cuMemGetAllocationGranularity`: what the sizes and addresses below are multiples of.
    fn page_granularity(&self, device: u32) -> DriverResult<usize> {
        Err(DriverError::unsupported("cuMemGetAllocationGranularity"))
    }
    /// As [`page_granularity`](Self::page_granularity), for pages with `options`. "Not supported"
    /// if the driver knows that it cannot make them.
    fn page_granularity_with(&self, device: u32, options: PageOptions) -> DriverResult<usize> {
        only_default(options, "cuMemGetAllocationGranularity")?;
        self.page_granularity(device)
    }
    /// `cuMemAddressReserve`.
    fn reserve(&self, device: u32, bytes: usize) -> DriverResult<Address> {
        Err(DriverError::unsupported("cuMemAddressReserve"))
    }
    /// As [`reserve`](Self::reserve), for addresses that pages with `options` will be mapped at.
    /// Host pages may be mapped only at addresses that were reserved for them.
    fn reserve_with(
        &self,
        device: u32,
        bytes: usize,
        options: PageOptions,
    ) -> DriverResult<Address> {
        only_default(options, "cuMemAddressReserve")?;
        self.reserve(device, bytes)
    }
    /// `cuMemAddressFree`, of one whole reservation with nothing mapped.
    unsafe fn unreserve(&self, device: u32, address: Address, bytes: usize) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemAddressFree"))
    }
    /// `cuMemCreate`.
    fn page_create(&self, device: u32, bytes: usize) -> DriverResult<RawPage> {
        Err(DriverError::unsupported("cuMemCreate"))
    }
    /// As [`page_create`](Self::page_create), with `options`.
    ///
    /// A host page's bytes are initialised but unspecified: NVIDIA's kernel module clears them by
    /// default, and has a setting that turns this off. A container can forbid the NUMA node, so
    /// this may fail even where [`page_granularity_with`](Self::page_granularity_with) works.
    fn page_create_with(
        &self,
        device: u32,
        bytes: usize,
        options: PageOptions,
    ) -> DriverResult<RawPage> {
        only_default(options, "cuMemCreate")?;
        self.page_create(device, bytes)
    }
    /// `cuMemRelease`. The memory returns once its last mapping has gone too.
    unsafe fn page_release(&self, device: u32, page: RawPage) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemRelease"))
    }
    /// `cuMemMap`, of a whole page. A page may be mapped at several addresses.
    unsafe fn map(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
        page: RawPage,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemMap"))
    }
    /// `cuMemSetAccess`: lets `device` read and write whole mappings that lie side by side.
    unsafe fn grant_access(&self, device: u32, address: Address, bytes: usize) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemSetAccess"))
    }
    /// `cuMemSetAccess`: lets the host and every device read and write whole mappings of host pages
    /// that lie side by side. They are then pinned memory. It makes no context on another device.
    unsafe fn grant_host_access(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemSetAccess"))
    }
    /// `cuMemUnmap`, of whole mappings that lie side by side. It does not wait for queued work.
    unsafe fn unmap(&self, device: u32, address: Address, bytes: usize) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemUnmap"))
    }
    /// `cuMemGetAddressRange` and `cuMemRetainAllocationHandle`: what holds the device memory at
    /// `address`, whichever library made it. It is allowed during a capture.
    fn allocation_at(&self, device: u32, address: Address) -> DriverResult<crate::Allocation> {
        Err(DriverError::unsupported("cuMemGetAddressRange_v2"))
    }

    /// `cuDeviceGetUuid_v2`: what a GPU, or a MIG instance, is called in every process. Makes no context.
    fn device_uuid(&self, device: u32) -> DriverResult<[u8; 16]> {
        Err(DriverError::unsupported("cuDeviceGetUuid_v2"))
    }
    /// `cuMemExportToShareableHandle`, of an [exportable](PageOptions::exportable) page. The descriptor
    /// and each copy of it keep the memory alive.
    #[cfg(unix)]
    unsafe fn page_export(&self, device: u32, page: RawPage) -> DriverResult<OwnedFd> {
        Err(DriverError::unsupported("cuMemExportToShareableHandle"))
    }
    /// `cuMemImportFromShareableHandle`: a handle to an exported page, to be released like any other.
    /// It does not need the descriptor afterwards.
    #[cfg(unix)]
    fn page_import(&self, device: u32, descriptor: BorrowedFd<'_>) -> DriverResult<RawPage> {
        Err(DriverError::unsupported("cuMemImportFromShareableHandle"))
    }
    /// `cuMemSetAccess`: as [`grant_access`](Self::grant_access), but `device` may only read, whatever
    /// it was granted before. No queued work may write the range.
    unsafe fn grant_read_access(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuMemSetAccess"))
    }
    /// `cuStreamWaitValue64`: later work waits until the aligned word of pinned memory at `address` is at
    /// least `value`, by the sign of their difference. Nothing ends the wait if the word never gets there.
    unsafe fn stream_wait_value64(
        &self,
        device: u32,
        stream: RawStream,
        address: Address,
        value: u64,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuStreamWaitValue64_v2"))
    }
    /// `cuStreamWriteValue32`, to an aligned word of pinned memory. Whoever sees the value also sees what
    /// the stream's earlier work wrote.
    unsafe fn stream_write_value32(
        &self,
        device: u32,
        stream: RawStream,
        address: Address,
        value: u32,
    ) -> DriverResult<()> {
        Err(DriverError::unsupported("cuStreamWriteValue32_v2"))
    }

    /// The collectives that work on this driver's streams. CUDA loads NCCL at the first call.
    #[cfg(feature = "nccl")]
    fn collectives(&self) -> crate::nccl::NcclResult<&dyn crate::nccl::Collectives> {
        Err(DriverError::unsupported("NCCL").into())
    }

    /// Whether [`annotate`](Self::annotate) is worth calling. Asked once a device.
    fn wants_annotations(&self) -> bool {
        false
    }
    /// Tells a checking driver what a caching allocator or the host did. Not a driver call.
    fn annotate(&self, annotation: Annotation) {}
}

/// Fails `call` for a driver that knows no page options.
fn only_default(options: PageOptions, call: &'static str) -> DriverResult<()> {
    if options == PageOptions::default() { Ok(()) } else { Err(DriverError::unsupported(call)) }
}
