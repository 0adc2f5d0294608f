//! [`Driver`] on CUDA. Each method is one call and holds no logic, since CI cannot run it.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each block is one driver call whose out-pointers are locals, and whose handles and \
              addresses the caller vouches for under `Driver`'s contract"
)]

use std::ffi::{CStr, c_void};
use std::ops::RangeInclusive;
#[cfg(unix)]
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUmem_advise::*, CUmemPool_attribute::*};

use super::api::{ready, within};
use super::location::{device_location, read_write};
use super::{Cuda, call};
use crate::{
    Address, Advice, CaptureMode, Driver, DriverResult, EventFlags, HostFunction, LaunchShape,
    Location, MemoryKind, PageOptions, Pitched, PoolUsage, Properties, RawContext, RawEvent,
    RawFunction, RawGraph, RawModule, RawPage, RawPool, RawStream, Status, Version,
};

// SAFETY: the promises are CUDA's own.
unsafe impl Driver for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn version(&self) -> Version {
        self.version
    }

    #[cfg(feature = "nccl")]
    fn collectives(&self) -> crate::nccl::NcclResult<&dyn crate::nccl::Collectives> {
        self.nccl().map(|_| self as _)
    }

    fn device_count(&self) -> u32 {
        self.contexts.len() as u32
    }

    fn properties(&self, device: u32) -> DriverResult<Properties> {
        self.read_properties(device)
    }

    fn context(&self, device: u32) -> DriverResult<RawContext> {
        self.primary(device).map(Into::into)
    }

    fn context_is_active(&self, device: u32) -> DriverResult<bool> {
        let (device, mut flags, mut active) = (self.device(device)?, 0, 0);
        unsafe { call!(self.api, cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) }?;
        Ok(active != 0)
    }

    fn context_push(&self, device: u32) -> DriverResult<()> {
        unsafe { call!(self.api, cuCtxPushCurrent_v2(self.primary(device)?)) }
    }

    unsafe fn context_pop(&self, _device: u32) -> DriverResult<()> {
        unsafe { call!(self.api, cuCtxPopCurrent_v2(&mut null_mut())) }
    }

    fn relax_thread(&self, device: u32) -> DriverResult<()> {
        self.exchange_capture_mode(device, CaptureMode::Relaxed).map(drop)
    }

    fn exchange_capture_mode(&self, device: u32, mode: CaptureMode) -> DriverResult<CaptureMode> {
        within!(self, device, cuThreadExchangeStreamCaptureMode(&mut raw) => raw = super::graph::raw_mode(mode))
            .map(super::graph::mode_of)
    }

    fn memory_info(&self, device: u32) -> DriverResult<(usize, usize)> {
        within!(self, device, cuMemGetInfo_v2(&mut bytes.0, &mut bytes.1) => bytes = (0, 0))
    }

    fn synchronize(&self, device: u32) -> DriverResult<()> {
        within!(self, device, cuCtxSynchronize())
    }

    fn stream_priorities(&self, device: u32) -> DriverResult<RangeInclusive<i32>> {
        let (mut least, mut greatest) = (0, 0);
        within!(self, device, cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
        Ok(greatest..=least)
    }

    fn stream_create(&self, device: u32, priority: i32) -> DriverResult<RawStream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        within!(self, device, cuStreamCreateWithPriority(&mut stream, flags, priority) => stream = null_mut())
    }

    unsafe fn stream_destroy(&self, device: u32, stream: RawStream) -> DriverResult<()> {
        within!(self, device, cuStreamDestroy_v2(stream.into()))
    }

    unsafe fn stream_priority(&self, device: u32, stream: RawStream) -> DriverResult<i32> {
        within!(self, device, cuStreamGetPriority(stream.into(), &mut priority) => priority = 0)
    }

    #[inline]
    unsafe fn stream_id(&self, device: u32, stream: RawStream) -> DriverResult<u64> {
        self.on_stream(device, stream, || {
            let mut id = 0;
            unsafe { call!(self.api, cuStreamGetId(stream.into(), &mut id)) }.map(|()| id)
        })
    }

    unsafe fn stream_device(&self, device: u32, stream: RawStream) -> DriverResult<u32> {
        unsafe { self.owner(device, stream) }
    }

    unsafe fn stream_query(&self, device: u32, stream: RawStream) -> DriverResult<bool> {
        ready(
            self.on_stream(device, stream, || unsafe {
                call!(self.api, cuStreamQuery(stream.into()))
            }),
        )
    }

    unsafe fn stream_synchronize(&self, device: u32, stream: RawStream) -> DriverResult<()> {
        within!(self, device, cuStreamSynchronize(stream.into()))
    }

    unsafe fn stream_wait(
        &self,
        device: u32,
        stream: RawStream,
        event: RawEvent,
    ) -> DriverResult<()> {
        self.on_stream(device, stream, || unsafe {
            call!(self.api, cuStreamWaitEvent(stream.into(), event.into(), 0))
        })
    }

    unsafe fn stream_is_capturing(&self, device: u32, stream: RawStream) -> DriverResult<bool> {
        self.on_stream(device, stream, || {
            let mut status = 0u32;
            unsafe { call!(self.api, cuStreamIsCapturing(stream.into(), (&raw mut status).cast())) }
                .map(|()| status != 0)
        })
    }

    unsafe fn host_function(
        &self,
        device: u32,
        stream: RawStream,
        function: HostFunction,
        data: *mut c_void,
    ) -> DriverResult<()> {
        within!(self, device, cuLaunchHostFunc(stream.into(), Some(function), data))
    }

    unsafe fn capture_begin(&self, device: u32, stream: RawStream) -> DriverResult<()> {
        unsafe { self.capture_begin_in(device, stream, CaptureMode::Relaxed) }
    }

    unsafe fn capture_begin_in(
        &self,
        device: u32,
        stream: RawStream,
        mode: CaptureMode,
    ) -> DriverResult<()> {
        within!(self, device, cuStreamBeginCapture_v2(stream.into(), super::graph::raw_mode(mode)))
    }

    unsafe fn capture_is_empty(&self, device: u32, stream: RawStream) -> DriverResult<bool> {
        unsafe { self.captures_nothing(device, stream) }
    }

    unsafe fn capture_end(&self, device: u32, stream: RawStream) -> DriverResult<RawGraph> {
        unsafe { self.instantiate_capture(device, stream, &mut || false) }
    }

    unsafe fn capture_end_with(
        &self,
        device: u32,
        stream: RawStream,
        make_room: &mut dyn FnMut() -> bool,
    ) -> DriverResult<RawGraph> {
        unsafe { self.instantiate_capture(device, stream, make_room) }
    }

    unsafe fn graph_launch(
        &self,
        device: u32,
        graph: RawGraph,
        stream: RawStream,
    ) -> DriverResult<()> {
        within!(self, device, cuGraphLaunch(graph.into(), stream.into()))
    }

    unsafe fn graph_destroy(&self, device: u32, graph: RawGraph) -> DriverResult<()> {
        within!(self, device, cuGraphExecDestroy(graph.into()))
    }

    fn event_create(&self, device: u32, flags: EventFlags) -> DriverResult<RawEvent> {
        use sys::CUevent_flags::*;
        let bit = |on: bool, flag| if on { flag as u32 } else { 0 };
        let bits = bit(!flags.contains(EventFlags::TIMING), CU_EVENT_DISABLE_TIMING)
            | bit(flags.contains(EventFlags::BLOCKING_SYNC), CU_EVENT_BLOCKING_SYNC)
            | bit(flags.contains(EventFlags::INTERPROCESS), CU_EVENT_INTERPROCESS);
        within!(self, device, cuEventCreate(&mut event, bits) => event = null_mut())
    }

    unsafe fn event_destroy(&self, device: u32, event: RawEvent) -> DriverResult<()> {
        within!(self, device, cuEventDestroy_v2(event.into()))
    }

    unsafe fn event_record(
        &self,
        device: u32,
        event: RawEvent,
        stream: RawStream,
    ) -> DriverResult<()> {
        self.on_stream(device, stream, || unsafe {
            call!(self.api, cuEventRecord(event.into(), stream.into()))
        })
    }

    unsafe fn event_record_device(&self, device: u32, event: RawEvent) -> DriverResult<()> {
        let context = self.primary(device)?;
        within!(self, device, cuCtxRecordEvent(context, event.into()))
    }

    unsafe fn event_query(&self, device: u32, event: RawEvent) -> DriverResult<bool> {
        ready(self.by_handle(device, || unsafe { call!(self.api, cuEventQuery(event.into())) }))
    }

    unsafe fn event_synchronize(&self, device: u32, event: RawEvent) -> DriverResult<()> {
        within!(self, device, cuEventSynchronize(event.into()))
    }

    unsafe fn event_elapsed(
        &self,
        device: u32,
        start: RawEvent,
        end: RawEvent,
    ) -> DriverResult<f32> {
        within!(self, device, cuEventElapsedTime(&mut time, start.into(), end.into()) => time = 0.0)
    }

    fn allocate(&self, device: u32, kind: MemoryKind, bytes: usize) -> DriverResult<Address> {
        match kind {
            MemoryKind::Device => {
                within!(self, device, cuMemAlloc_v2(&mut address, bytes) => address = 0)
            }
            MemoryKind::Managed => {
                let flags = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
                within!(self, device, cuMemAllocManaged(&mut address, bytes, flags) => address = 0)
            }
            MemoryKind::Pinned => {
                let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
                let mut pointer = null_mut();
                within!(self, device, cuMemHostAlloc(&mut pointer, bytes, flags))?;
                Ok(pointer as Address)
            }
        }
    }

    unsafe fn free(&self, device: u32, kind: MemoryKind, address: Address) -> DriverResult<()> {
        match kind {
            MemoryKind::Device | MemoryKind::Managed => {
                within!(self, device, cuMemFree_v2(address))
            }
            MemoryKind::Pinned => within!(self, device, cuMemFreeHost(address as *mut c_void)),
        }
    }

    unsafe fn copy(
        &self,
        device: u32,
        to: Address,
        from: Address,
        bytes: usize,
        stream: RawStream,
    ) -> DriverResult<()> {
        within!(self, device, cuMemcpyAsync(to, from, bytes, stream.into()))
    }

    unsafe fn fill(
        &self,
        device: u32,
        to: Address,
        value: u8,
        bytes: usize,
        stream: RawStream,
    ) -> DriverResult<()> {
        within!(self, device, cuMemsetD8Async(to, value, bytes, stream.into()))
    }

    unsafe fn advise(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
        advice: Advice,
    ) -> DriverResult<()> {
        let (advice, location) = match advice {
            Advice::ReadMostly(true) => (CU_MEM_ADVISE_SET_READ_MOSTLY, Location::Host),
            Advice::ReadMostly(false) => (CU_MEM_ADVISE_UNSET_READ_MOSTLY, Location::Host),
            Advice::PreferredLocation(Some(at)) => (CU_MEM_ADVISE_SET_PREFERRED_LOCATION, at),
            Advice::PreferredLocation(None) => {
                (CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, Location::Host)
            }
            Advice::AccessedBy(by) => (CU_MEM_ADVISE_SET_ACCESSED_BY, by),
            Advice::NotAccessedBy(by) => (CU_MEM_ADVISE_UNSET_ACCESSED_BY, by),
        };
        let location = self.location(location)?;
        within!(self, device, cuMemAdvise(address, bytes, advice, location))
    }

    unsafe fn prefetch(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
        to: Location,
        stream: RawStream,
    ) -> DriverResult<()> {
        let to = self.location(to)?;
        within!(self, device, cuMemPrefetchAsync(address, bytes, to, stream.into()))
    }

    unsafe fn module_load(
        &self,
        device: u32,
        image: &[u8],
        log: &mut String,
    ) -> DriverResult<RawModule> {
        unsafe { self.load_module(device, image, log) }
    }

    unsafe fn module_unload(&self, device: u32, module: RawModule) -> DriverResult<()> {
        within!(self, device, cuModuleUnload(module.into()))
    }

    unsafe fn module_function(
        &self,
        device: u32,
        module: RawModule,
        name: &CStr,
    ) -> DriverResult<RawFunction> {
        within!(self, device, cuModuleGetFunction(&mut function, module.into(), name.as_ptr()) => function = null_mut())
    }

    unsafe fn function_allow_shared(
        &self,
        device: u32,
        function: RawFunction,
        bytes: u32,
    ) -> DriverResult<()> {
        let which = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let bytes = i32::try_from(bytes).unwrap_or(i32::MAX);
        within!(self, device, cuFuncSetAttribute(function.into(), which, bytes))
    }

    unsafe fn launch_kernel(
        &self,
        device: u32,
        function: RawFunction,
        shape: LaunchShape,
        parameters: &[&[u8]],
        stream: RawStream,
    ) -> DriverResult<()> {
        unsafe { self.launch(device, function, shape, parameters, stream) }
    }

    fn pool_create(&self, device: u32) -> DriverResult<RawPool> {
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: device_location(device),
            // SAFETY: zero is valid, and the default, for every field.
            ..unsafe { std::mem::zeroed() }
        };
        within!(self, device, cuMemPoolCreate(&mut pool, &properties) => pool = null_mut())
    }

    unsafe fn pool_destroy(&self, device: u32, pool: RawPool) -> DriverResult<()> {
        within!(self, device, cuMemPoolDestroy(pool.into()))
    }

    unsafe fn pool_keep(&self, device: u32, pool: RawPool, mut bytes: u64) -> DriverResult<()> {
        let value = (&raw mut bytes).cast();
        within!(
            self,
            device,
            cuMemPoolSetAttribute(pool.into(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, value)
        )
    }

    unsafe fn pool_install(&self, device: u32, pool: RawPool) -> DriverResult<()> {
        within!(self, device, cuDeviceSetMemPool(self.device(device)?, pool.into()))
    }

    fn device_pools(&self, device: u32) -> DriverResult<Vec<RawPool>> {
        let handle = self.device(device)?;
        let current: DriverResult<RawPool> =
            within!(self, device, cuDeviceGetMemPool(&mut pool, handle) => pool = null_mut());
        let default: DriverResult<RawPool> = within!(self, device, cuDeviceGetDefaultMemPool(&mut pool, handle) => pool = null_mut());
        let mut pools = vec![current?, default?];
        pools.dedup();
        Ok(pools)
    }

    unsafe fn pool_allocate(
        &self,
        device: u32,
        pool: RawPool,
        bytes: usize,
        stream: RawStream,
    ) -> DriverResult<Address> {
        within!(self, device, cuMemAllocFromPoolAsync(&mut address, bytes, pool.into(), stream.into()) => address = 0)
    }

    unsafe fn pool_free(
        &self,
        device: u32,
        address: Address,
        stream: RawStream,
    ) -> DriverResult<()> {
        within!(self, device, cuMemFreeAsync(address, stream.into()))
    }

    unsafe fn pool_trim(&self, device: u32, pool: RawPool, keep: usize) -> DriverResult<()> {
        within!(self, device, cuMemPoolTrimTo(pool.into(), keep))
    }

    unsafe fn pool_usage(&self, device: u32, pool: RawPool) -> DriverResult<PoolUsage> {
        let bytes = |attribute| -> DriverResult<u64> {
            within!(self, device, cuMemPoolGetAttribute(pool.into(), attribute, (&raw mut value).cast()) => value = 0u64)
        };
        Ok(PoolUsage {
            reserved: bytes(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)? as usize,
            used: bytes(CU_MEMPOOL_ATTR_USED_MEM_CURRENT)? as usize,
        })
    }

    unsafe fn copy_2d(
        &self,
        device: u32,
        to: Pitched,
        from: Pitched,
        width: usize,
        rows: usize,
        stream: RawStream,
    ) -> DriverResult<()> {
        let copy = super::transfer::describe_2d(to, from, width, rows);
        within!(self, device, cuMemcpy2DAsync_v2(&copy, stream.into()))
    }

    unsafe fn copy_batch(
        &self,
        device: u32,
        to: &[Address],
        from: &[Address],
        bytes: &[usize],
        stream: RawStream,
    ) -> DriverResult<()> {
        unsafe { self.batch(device, to, from, bytes, stream) }
    }

    unsafe fn fill_pattern(
        &self,
        device: u32,
        to: Address,
        pattern: &[u8],
        count: usize,
        stream: RawStream,
    ) -> DriverResult<()> {
        match *pattern {
            [a, b] => {
                let value = u16::from_ne_bytes([a, b]);
                within!(self, device, cuMemsetD16Async(to, value, count, stream.into()))
            }
            [a, b, c, d] => {
                let value = u32::from_ne_bytes([a, b, c, d]);
                within!(self, device, cuMemsetD32Async(to, value, count, stream.into()))
            }
            _ => Status::INVALID_VALUE.check("cuMemsetD32Async"),
        }
    }

    unsafe fn host_register(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        unsafe { self.register(device, address, bytes) }
    }

    unsafe fn host_unregister(&self, device: u32, address: Address) -> DriverResult<()> {
        within!(self, device, cuMemHostUnregister(address as *mut c_void))
    }

    fn peer_possible(&self, device: u32, peer: u32) -> DriverResult<bool> {
        let (device, peer, mut possible) = (self.device(device)?, self.device(peer)?, 0);
        unsafe { call!(self.api, cuDeviceCanAccessPeer(&mut possible, device, peer)) }?;
        Ok(possible != 0)
    }

    fn peer_enable(&self, device: u32, peer: u32) -> DriverResult<()> {
        let peer = self.primary(peer)?;
        within!(self, device, cuCtxEnablePeerAccess(peer, 0))
    }

    unsafe fn pool_grant_access(&self, device: u32, pool: RawPool) -> DriverResult<()> {
        within!(self, device, cuMemPoolSetAccess(pool.into(), &read_write(device), 1))
    }

    fn page_granularity(&self, device: u32) -> DriverResult<usize> {
        self.page_granularity_with(device, PageOptions::default())
    }

    fn page_granularity_with(&self, device: u32, options: PageOptions) -> DriverResult<usize> {
        let properties = self.page_properties(device, options, "cuMemGetAllocationGranularity")?;
        let which = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        within!(self, device, cuMemGetAllocationGranularity(&mut bytes, properties.as_ptr(), which) => bytes = 0)
    }

    fn reserve(&self, device: u32, bytes: usize) -> DriverResult<Address> {
        within!(self, device, cuMemAddressReserve(&mut address, bytes, 0, 0, 0) => address = 0)
    }

    fn reserve_with(
        &self,
        device: u32,
        bytes: usize,
        options: PageOptions,
    ) -> DriverResult<Address> {
        // Any of CUDA's reservations takes any page.
        self.page_properties(device, options, "cuMemAddressReserve")?;
        self.reserve(device, bytes)
    }

    unsafe fn unreserve(&self, device: u32, address: Address, bytes: usize) -> DriverResult<()> {
        within!(self, device, cuMemAddressFree(address, bytes))
    }

    fn page_create(&self, device: u32, bytes: usize) -> DriverResult<RawPage> {
        self.page_create_with(device, bytes, PageOptions::default())
    }

    fn page_create_with(
        &self,
        device: u32,
        bytes: usize,
        options: PageOptions,
    ) -> DriverResult<RawPage> {
        let properties = self.page_properties(device, options, "cuMemCreate")?;
        within!(self, device, cuMemCreate(&mut page, bytes, properties.as_ptr(), 0) => page = 0)
            .map(RawPage)
    }

    unsafe fn page_release(&self, device: u32, page: RawPage) -> DriverResult<()> {
        within!(self, device, cuMemRelease(page.0))
    }

    unsafe fn map(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
        page: RawPage,
    ) -> DriverResult<()> {
        within!(self, device, cuMemMap(address, bytes, 0, page.0, 0))
    }

    unsafe fn grant_access(&self, device: u32, address: Address, bytes: usize) -> DriverResult<()> {
        within!(self, device, cuMemSetAccess(address, bytes, &read_write(device), 1))
    }

    unsafe fn grant_host_access(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        unsafe { self.grant_to_all(device, address, bytes) }
    }

    unsafe fn unmap(&self, device: u32, address: Address, bytes: usize) -> DriverResult<()> {
        within!(self, device, cuMemUnmap(address, bytes))
    }

    fn device_uuid(&self, device: u32) -> DriverResult<[u8; 16]> {
        let (device, mut uuid) = (self.device(device)?, [0; 16]);
        unsafe { call!(self.api, cuDeviceGetUuid_v2(&mut uuid, device)) }.map(|()| uuid)
    }

    #[cfg(unix)]
    unsafe fn page_export(&self, device: u32, page: RawPage) -> DriverResult<OwnedFd> {
        let (kind, mut raw) = (super::paging::DESCRIPTOR, -1);
        within!(self, device, cuMemExportToShareableHandle(&mut raw, page.0, kind, 0))?;
        Ok(unsafe { OwnedFd::from_raw_fd(raw) })
    }

    #[cfg(unix)]
    fn page_import(&self, device: u32, descriptor: BorrowedFd<'_>) -> DriverResult<RawPage> {
        let (kind, raw) = (super::paging::DESCRIPTOR, descriptor.as_raw_fd() as *mut c_void);
        within!(self, device, cuMemImportFromShareableHandle(&mut page, raw, kind) => page = 0)
            .map(RawPage)
    }

    unsafe fn grant_read_access(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ;
        let read = sys::CUmemAccessDesc { flags, ..read_write(device) };
        within!(self, device, cuMemSetAccess(address, bytes, &read, 1))
    }

    unsafe fn stream_wait_value64(
        &self,
        device: u32,
        stream: RawStream,
        address: Address,
        value: u64,
    ) -> DriverResult<()> {
        // No flag means `CU_STREAM_WAIT_VALUE_GEQ`.
        within!(self, device, cuStreamWaitValue64_v2(stream.into(), address, value, 0))
    }

    unsafe fn stream_write_value32(
        &self,
        device: u32,
        stream: RawStream,
        address: Address,
        value: u32,
    ) -> DriverResult<()> {
        // No flag means a memory barrier before the write.
        within!(self, device, cuStreamWriteValue32_v2(stream.into(), address, value, 0))
    }

    fn allocation_at(&self, device: u32, address: Address) -> DriverResult<crate::Allocation> {
        self.within(device, || unsafe {
            let (mut start, mut bytes, mut page) = (0, 0, 0);
            call!(self.api, cuMemGetAddressRange_v2(&mut start, &mut bytes, address))?;
            // Only a mapping has a page to retain.
            let retained = call!(self.api, cuMemRetainAllocationHandle(&mut page, start as _));
            if retained.is_ok() {
                call!(self.api, cuMemRelease(page))?;
            }
            Ok(crate::Allocation::new(start, bytes, retained.is_ok()))
        })
    }
}
