//! [`Driver`] on the simulator. Each method names its call and hands over to the state.

use std::ffi::{CStr, c_void};
use std::ops::RangeInclusive;
#[cfg(unix)]
use std::os::fd::{BorrowedFd, OwnedFd};

use gpu_sys::{
    Address, Advice, Annotation, CaptureMode, Driver, DriverResult, EventFlags, HostFunction,
    LaunchShape, Location, MemoryKind, PageOptions, Pitched, PoolUsage, Properties, RawContext,
    RawEvent, RawFunction, RawGraph, RawModule, RawPage, RawPool, RawStream, Version,
};

use crate::Sim;
use crate::call::Call;
use crate::engine::{excuse, named};
use crate::execute::HostCall;
use crate::graph::Nodes;
use crate::ledger::Resource;
use crate::memory::GRANULARITY;
use crate::state::State;
use crate::stream::PRIORITIES;

// SAFETY: each queue runs in order, waits and synchronizes follow the queues, device addresses are
// never reused, and pinned and managed addresses come from the host's allocator or its mappings.
unsafe impl Driver for Sim {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn version(&self) -> Version {
        self.options.version()
    }

    fn collectives(&self) -> gpu_sys::nccl::NcclResult<&dyn gpu_sys::nccl::Collectives> {
        Ok(self)
    }

    fn device_count(&self) -> u32 {
        self.device_count
    }

    fn properties(&self, device: u32) -> DriverResult<Properties> {
        self.engine.call(Call::Properties, device, |state| Ok(state.properties(device).clone()))
    }

    fn context(&self, device: u32) -> DriverResult<RawContext> {
        self.engine.call(Call::Context, device, |_| Ok(RawContext(0x100 + 16 * device as usize)))
    }

    fn context_is_active(&self, device: u32) -> DriverResult<bool> {
        self.engine.call(Call::ContextIsActive, device, |s| Ok(s.devices[device as usize].active))
    }

    fn context_push(&self, device: u32) -> DriverResult<()> {
        self.engine.call(Call::ContextPush, device, |_| Ok(()))
    }

    unsafe fn context_pop(&self, device: u32) -> DriverResult<()> {
        self.engine.call(Call::ContextPop, device, |_| Ok(()))
    }

    fn relax_thread(&self, device: u32) -> DriverResult<()> {
        let relax = |state: &mut State| Ok(state.graphs.modes.exchange(CaptureMode::Relaxed));
        self.engine.call(Call::RelaxThread, device, relax).map(drop)
    }

    fn exchange_capture_mode(&self, device: u32, mode: CaptureMode) -> DriverResult<CaptureMode> {
        self.engine.call(Call::ExchangeCaptureMode, device, |s| Ok(s.graphs.modes.exchange(mode)))
    }

    fn memory_info(&self, device: u32) -> DriverResult<(usize, usize)> {
        self.engine.call(Call::MemoryInfo, device, |state| Ok(state.memory.info(device)))
    }

    fn synchronize(&self, device: u32) -> DriverResult<()> {
        self.engine.synchronize(Call::Synchronize, device, |state| {
            state.graphs.forbid_on_device(device).map(|()| state.device_marker(device))
        })
    }

    fn stream_priorities(&self, device: u32) -> DriverResult<RangeInclusive<i32>> {
        self.engine.call(Call::StreamPriorities, device, |_| Ok(PRIORITIES))
    }

    fn stream_create(&self, device: u32, priority: i32) -> DriverResult<RawStream> {
        self.engine.call(Call::StreamCreate, device, |s| Ok(s.stream_create(device, priority)))
    }

    unsafe fn stream_destroy(&self, device: u32, stream: RawStream) -> DriverResult<()> {
        self.engine
            .release(Call::StreamDestroy, device, excuse(Resource::Stream(stream)), |s| {
                s.stream_destroy(device, stream)
            })
            .map(drop)
    }

    unsafe fn stream_priority(&self, device: u32, stream: RawStream) -> DriverResult<i32> {
        self.engine.call(Call::StreamPriority, device, |s| s.stream_priority(device, stream))
    }

    unsafe fn stream_id(&self, device: u32, stream: RawStream) -> DriverResult<u64> {
        self.on_stream(Call::StreamId, device, stream, |s, id| {
            s.graphs.forbid(id).map(|()| id.number)
        })
    }

    unsafe fn stream_device(&self, device: u32, stream: RawStream) -> DriverResult<u32> {
        self.engine.call(Call::StreamDevice, device, |state| state.stream_device(device, stream))
    }

    unsafe fn stream_query(&self, device: u32, stream: RawStream) -> DriverResult<bool> {
        self.on_stream(Call::StreamQuery, device, stream, |s, id| {
            s.graphs.forbid(id).map(|()| s.query(&s.marker(id)))
        })
    }

    unsafe fn stream_synchronize(&self, device: u32, stream: RawStream) -> DriverResult<()> {
        self.engine.synchronize(Call::StreamSynchronize, device, |state| {
            let stream = state.stream(device, stream)?;
            state.graphs.forbid(stream).map(|()| state.marker(stream))
        })
    }

    unsafe fn stream_wait(
        &self,
        device: u32,
        stream: RawStream,
        event: RawEvent,
    ) -> DriverResult<()> {
        self.on_stream(Call::StreamWait, device, stream, |state, stream| {
            state.event_wait(stream, event)
        })
    }

    unsafe fn stream_is_capturing(&self, device: u32, stream: RawStream) -> DriverResult<bool> {
        self.on_stream(Call::StreamIsCapturing, device, stream, |s, id| {
            Ok(s.graphs.is_capturing(id))
        })
    }

    unsafe fn host_function(
        &self,
        device: u32,
        stream: RawStream,
        function: HostFunction,
        data: *mut c_void,
    ) -> DriverResult<()> {
        self.on_stream(Call::HostFunction, device, stream, |state, stream| {
            let data = data.expose_provenance();
            state.run_or_capture(stream, move |state, stream| {
                let data = std::ptr::with_exposed_provenance_mut(data);
                state.host_function(stream, HostCall { function, data });
                Ok(())
            })
        })
    }

    unsafe fn capture_begin(&self, device: u32, stream: RawStream) -> DriverResult<()> {
        self.on_stream(Call::CaptureBegin, device, stream, |state, stream| {
            state.capture_begin(stream, CaptureMode::Relaxed)
        })
    }

    unsafe fn capture_begin_in(
        &self,
        device: u32,
        stream: RawStream,
        mode: CaptureMode,
    ) -> DriverResult<()> {
        self.on_stream(Call::CaptureBeginIn, device, stream, |s, id| s.capture_begin(id, mode))
    }

    unsafe fn capture_is_empty(&self, device: u32, stream: RawStream) -> DriverResult<bool> {
        self.on_stream(Call::CaptureIsEmpty, device, stream, |s, id| Ok(s.graphs.is_empty(id)))
    }

    unsafe fn capture_end(&self, device: u32, stream: RawStream) -> DriverResult<RawGraph> {
        let mut refused = Nodes::default();
        self.on_stream(Call::CaptureEnd, device, stream, |s, id| s.capture_end(id, &mut refused))
    }

    unsafe fn capture_end_with(
        &self,
        device: u32,
        stream: RawStream,
        make_room: &mut dyn FnMut() -> bool,
    ) -> DriverResult<RawGraph> {
        loop {
            // SAFETY: as the caller promises. Only a planned fault gives this status, and ends nothing.
            match unsafe { self.capture_end(device, stream) } {
                Err(error) if error.status == gpu_sys::Status::OUT_OF_MEMORY && make_room() => {}
                ended => return ended,
            }
        }
    }

    unsafe fn graph_launch(
        &self,
        device: u32,
        graph: RawGraph,
        stream: RawStream,
    ) -> DriverResult<()> {
        self.on_stream(Call::GraphLaunch, device, stream, |s, id| s.graph_launch(graph, id))
    }

    unsafe fn graph_destroy(&self, device: u32, graph: RawGraph) -> DriverResult<()> {
        let excuse = excuse(Resource::Graph(graph));
        self.engine
            .release(Call::GraphDestroy, device, excuse, |s| s.graph_destroy(device, graph))
            .map(drop)
    }

    fn event_create(&self, device: u32, flags: EventFlags) -> DriverResult<RawEvent> {
        self.engine.call(Call::EventCreate, device, |state| state.event_create(device, flags))
    }

    unsafe fn event_destroy(&self, device: u32, event: RawEvent) -> DriverResult<()> {
        let excuse = excuse(Resource::Event(event));
        self.engine.release(Call::EventDestroy, device, excuse, |state| state.event_destroy(event))
    }

    unsafe fn event_record(
        &self,
        device: u32,
        event: RawEvent,
        stream: RawStream,
    ) -> DriverResult<()> {
        self.engine.call(Call::EventRecord, device, |s| s.event_record(device, event, stream))
    }

    unsafe fn event_record_device(&self, device: u32, event: RawEvent) -> DriverResult<()> {
        self.engine.call(Call::EventRecordDevice, device, |s| s.event_record_device(device, event))
    }

    unsafe fn event_query(&self, device: u32, event: RawEvent) -> DriverResult<bool> {
        self.engine
            .call(Call::EventQuery, device, |s| s.host_event(event).map(|e| s.query(&e.marker)))
    }

    unsafe fn event_synchronize(&self, device: u32, event: RawEvent) -> DriverResult<()> {
        self.engine.synchronize(Call::EventSynchronize, device, |s| Ok(s.host_event(event)?.marker))
    }

    unsafe fn event_elapsed(
        &self,
        device: u32,
        start: RawEvent,
        end: RawEvent,
    ) -> DriverResult<f32> {
        self.engine.call(Call::EventElapsed, device, |state| state.event_elapsed(start, end))
    }

    fn allocate(&self, device: u32, kind: MemoryKind, bytes: usize) -> DriverResult<Address> {
        self.engine.call(Call::allocate(kind), device, |s| s.allocate(device, kind, bytes as u64))
    }

    unsafe fn free(&self, device: u32, kind: MemoryKind, address: Address) -> DriverResult<()> {
        named(Call::free(kind), || {
            let excuse = excuse(Resource::Memory(address));
            let mut state = self.engine.enter(Call::free(kind), device, excuse)?;
            state.begin_free(kind, address, None)?;
            if kind == MemoryKind::Pinned {
                state = self.engine.drain_for_host_free(state, device)?;
            }
            // It is a bug if there are any, but one that the real driver hides by waiting.
            let users = state.queues.users(address);
            self.engine.block(state, Some(device), &users)?.finish_free(address);
            Ok(())
        })
    }

    unsafe fn copy(
        &self,
        device: u32,
        to: Address,
        from: Address,
        bytes: usize,
        stream: RawStream,
    ) -> DriverResult<()> {
        self.on_stream(Call::Copy, device, stream, |state, id| {
            state.run_or_capture(id, move |state, id| state.copy(id, to, from, bytes))
        })
    }

    unsafe fn fill(
        &self,
        device: u32,
        to: Address,
        value: u8,
        bytes: usize,
        stream: RawStream,
    ) -> DriverResult<()> {
        self.on_stream(Call::Fill, device, stream, |state, id| {
            state.run_or_capture(id, move |state, id| state.fill(id, to, value, bytes))
        })
    }

    unsafe fn advise(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
        advice: Advice,
    ) -> DriverResult<()> {
        let location = match advice {
            Advice::PreferredLocation(at) => at,
            Advice::AccessedBy(by) | Advice::NotAccessedBy(by) => Some(by),
            _ => None,
        };
        self.engine.call(Call::Advise, device, |state| state.hint(address, bytes, location))
    }

    unsafe fn prefetch(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
        to: Location,
        stream: RawStream,
    ) -> DriverResult<()> {
        self.on_stream(Call::Prefetch, device, stream, |state, stream| {
            state.graphs.forbid(stream)?;
            state.hint(address, bytes, Some(to)).and_then(|()| state.prefetch(stream))
        })
    }

    unsafe fn module_load(
        &self,
        device: u32,
        image: &[u8],
        log: &mut String,
    ) -> DriverResult<RawModule> {
        self.engine.call(Call::ModuleLoad, device, |state| state.module_load(device, image, log))
    }

    unsafe fn module_unload(&self, device: u32, module: RawModule) -> DriverResult<()> {
        let excuse = excuse(Resource::Module(module));
        self.engine.release(Call::ModuleUnload, device, excuse, |s| s.module_unload(device, module))
    }

    unsafe fn module_function(
        &self,
        device: u32,
        module: RawModule,
        name: &CStr,
    ) -> DriverResult<RawFunction> {
        let name = name.to_string_lossy();
        self.engine.call(Call::ModuleFunction, device, |s| s.module_function(device, module, &name))
    }

    unsafe fn function_allow_shared(
        &self,
        device: u32,
        function: RawFunction,
        bytes: u32,
    ) -> DriverResult<()> {
        self.engine.call(Call::FunctionAllowShared, device, |s| {
            s.function_allow_shared(device, function, bytes as usize)
        })
    }

    unsafe fn launch_kernel(
        &self,
        device: u32,
        function: RawFunction,
        shape: LaunchShape,
        parameters: &[&[u8]],
        stream: RawStream,
    ) -> DriverResult<()> {
        self.launch_defined(device, function, shape, parameters, stream)
    }

    fn pool_create(&self, device: u32) -> DriverResult<RawPool> {
        self.engine.call(Call::PoolCreate, device, |state| state.pool_create(device))
    }

    unsafe fn pool_destroy(&self, device: u32, pool: RawPool) -> DriverResult<()> {
        let excuse = excuse(Resource::Pool(pool));
        self.engine.release(Call::PoolDestroy, device, excuse, |state| state.pool_destroy(pool))
    }

    unsafe fn pool_keep(&self, device: u32, pool: RawPool, bytes: u64) -> DriverResult<()> {
        self.engine.call(Call::PoolKeep, device, |state| state.pool_keep(pool, bytes))
    }

    unsafe fn pool_install(&self, device: u32, pool: RawPool) -> DriverResult<()> {
        self.engine.call(Call::PoolInstall, device, |state| state.pool_install(pool, device))
    }

    fn device_pools(&self, device: u32) -> DriverResult<Vec<RawPool>> {
        self.engine.call(Call::DevicePools, device, |state| state.device_pools(device))
    }

    unsafe fn pool_allocate(
        &self,
        device: u32,
        pool: RawPool,
        bytes: usize,
        stream: RawStream,
    ) -> DriverResult<Address> {
        self.on_stream(Call::PoolAllocate, device, stream, |state, stream| {
            state.graphs.forbid(stream)?;
            state.pool_allocate(pool, bytes as u64, stream)
        })
    }

    unsafe fn pool_free(
        &self,
        device: u32,
        address: Address,
        stream: RawStream,
    ) -> DriverResult<()> {
        self.engine.release(Call::PoolFree, device, excuse(Resource::Memory(address)), |state| {
            let stream = state.stream(device, stream)?;
            state.graphs.forbid(stream)?;
            state.pool_free(address, stream)
        })
    }

    unsafe fn pool_trim(&self, device: u32, pool: RawPool, keep: usize) -> DriverResult<()> {
        self.engine.call(Call::PoolTrim, device, |state| state.pool_trim(pool, keep as u64))
    }

    unsafe fn pool_usage(&self, device: u32, pool: RawPool) -> DriverResult<PoolUsage> {
        self.engine.call(Call::PoolUsage, device, |state| state.pool_usage(pool))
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
        self.on_stream(Call::Copy2d, device, stream, |s, id| {
            s.run_or_capture(id, move |s, id| s.copy_2d(id, to, from, width, rows))
        })
    }

    unsafe fn copy_batch(
        &self,
        device: u32,
        to: &[Address],
        from: &[Address],
        bytes: &[usize],
        stream: RawStream,
    ) -> DriverResult<()> {
        self.on_stream(Call::CopyBatch, device, stream, |s, id| {
            s.graphs.forbid(id)?;
            s.copy_batch(id, to, from, bytes)
        })
    }

    unsafe fn fill_pattern(
        &self,
        device: u32,
        to: Address,
        pattern: &[u8],
        count: usize,
        stream: RawStream,
    ) -> DriverResult<()> {
        self.on_stream(Call::FillPattern, device, stream, |s, id| {
            let pattern = pattern.to_vec();
            s.run_or_capture(id, move |s, id| s.fill_pattern(id, to, &pattern, count))
        })
    }

    unsafe fn host_register(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        self.engine
            .call(Call::HostRegister, device, |s| s.host_register(device, address, bytes as u64))
    }

    unsafe fn host_unregister(&self, device: u32, address: Address) -> DriverResult<()> {
        named(Call::HostUnregister, || {
            let excuse = excuse(Resource::Memory(address));
            let state = self.engine.enter(Call::HostUnregister, device, excuse)?;
            self.engine.drain_for_host_free(state, device)?.host_unregister(address)
        })
    }

    fn peer_possible(&self, device: u32, peer: u32) -> DriverResult<bool> {
        self.engine.call(Call::PeerPossible, device, |state| state.peer_possible(device, peer))
    }

    fn peer_enable(&self, device: u32, peer: u32) -> DriverResult<()> {
        self.engine.call(Call::PeerEnable, device, |state| state.peer_enable(device, peer))
    }

    unsafe fn pool_grant_access(&self, device: u32, pool: RawPool) -> DriverResult<()> {
        self.engine.call(Call::PoolGrantAccess, device, |state| state.pool_grant(device, pool))
    }

    fn page_granularity(&self, device: u32) -> DriverResult<usize> {
        self.page_granularity_with(device, PageOptions::default())
    }

    fn page_granularity_with(&self, device: u32, options: PageOptions) -> DriverResult<usize> {
        self.engine.call(Call::PageGranularity, device, |state| {
            state.require_paging(device, options).map(|()| GRANULARITY as usize)
        })
    }

    fn reserve(&self, device: u32, bytes: usize) -> DriverResult<Address> {
        self.reserve_with(device, bytes, PageOptions::default())
    }

    fn reserve_with(
        &self,
        device: u32,
        bytes: usize,
        options: PageOptions,
    ) -> DriverResult<Address> {
        self.engine.call(Call::Reserve, device, |s| s.reserve(device, bytes as u64, options))
    }

    unsafe fn unreserve(&self, device: u32, address: Address, bytes: usize) -> DriverResult<()> {
        self.engine.release(Call::Unreserve, device, excuse(Resource::Reservation(address)), |s| {
            s.unreserve(address, bytes as u64)
        })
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
        self.engine.call(Call::PageCreate, device, |s| s.page_create(device, bytes as u64, options))
    }

    unsafe fn page_release(&self, device: u32, page: RawPage) -> DriverResult<()> {
        let excuse = excuse(Resource::Page(page));
        self.engine.release(Call::PageRelease, device, excuse, |state| state.page_release(page))
    }

    unsafe fn map(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
        page: RawPage,
    ) -> DriverResult<()> {
        self.engine.call(Call::Map, device, |state| state.map(device, address, bytes as u64, page))
    }

    unsafe fn grant_access(&self, device: u32, address: Address, bytes: usize) -> DriverResult<()> {
        self.engine.call(Call::GrantAccess, device, |s| s.grant(device, address, bytes as u64))
    }

    unsafe fn grant_host_access(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        self.engine
            .call(Call::GrantHostAccess, device, |s| s.grant_host(device, address, bytes as u64))
    }

    unsafe fn unmap(&self, device: u32, address: Address, bytes: usize) -> DriverResult<()> {
        let excuse = |state: &mut State| state.excuse_mappings(address, bytes as u64);
        self.engine.release(Call::Unmap, device, excuse, |s| s.unmap(address, bytes as u64))
    }

    fn allocation_at(&self, device: u32, address: Address) -> DriverResult<gpu_sys::Allocation> {
        self.engine.call(Call::AllocationAt, device, |state| {
            state.allocation_at(address).ok_or(gpu_sys::Status::NOT_FOUND)
        })
    }

    fn device_uuid(&self, device: u32) -> DriverResult<[u8; 16]> {
        self.engine.call(Call::DeviceUuid, device, |state| Ok(state.uuid(device)))
    }

    #[cfg(unix)]
    unsafe fn page_export(&self, device: u32, page: RawPage) -> DriverResult<OwnedFd> {
        self.engine.call(Call::PageExport, device, |state| state.page_export(page))
    }

    #[cfg(unix)]
    fn page_import(&self, device: u32, descriptor: BorrowedFd<'_>) -> DriverResult<RawPage> {
        self.engine.call(Call::PageImport, device, |state| state.page_import(device, descriptor))
    }

    unsafe fn grant_read_access(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        self.engine
            .call(Call::GrantReadAccess, device, |s| s.grant_read(device, address, bytes as u64))
    }

    unsafe fn stream_wait_value64(
        &self,
        device: u32,
        stream: RawStream,
        address: Address,
        value: u64,
    ) -> DriverResult<()> {
        self.on_stream(Call::StreamWaitValue, device, stream, |state, id| {
            state.run_or_capture(id, move |state, id| state.wait_word(id, address, value))
        })
    }

    unsafe fn stream_write_value32(
        &self,
        device: u32,
        stream: RawStream,
        address: Address,
        value: u32,
    ) -> DriverResult<()> {
        self.on_stream(Call::StreamWriteValue, device, stream, |state, id| {
            state.run_or_capture(id, move |state, id| state.write_word(id, address, value))
        })
    }

    fn wants_annotations(&self) -> bool {
        self.options.checker
    }

    fn annotate(&self, annotation: Annotation) {
        if self.options.checker {
            self.engine.lock().annotate(annotation);
        }
    }
}
