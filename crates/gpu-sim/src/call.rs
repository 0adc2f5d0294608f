//! The table of driver calls.

use gpu_sys::MemoryKind;

macro_rules! calls {
    ($($variant:ident $method:literal $cuda:literal;)*) => {
        /// One CUDA function.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Call { $($variant,)* }

        impl Call {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The `Driver` method that makes the call.
            pub(crate) fn method(self) -> &'static str {
                match self { $(Self::$variant => $method,)* }
            }

            /// The name that errors carry, the same as on the real driver.
            pub(crate) fn cuda(self) -> &'static str {
                match self { $(Self::$variant => $cuda,)* }
            }
        }
    };
}

calls! {
    Properties "properties" "cuDeviceGetAttribute";
    Context "context" "cuDevicePrimaryCtxRetain";
    ContextIsActive "context_is_active" "cuDevicePrimaryCtxGetState";
    ContextPush "context_push" "cuCtxPushCurrent_v2";
    ContextPop "context_pop" "cuCtxPopCurrent_v2";
    RelaxThread "relax_thread" "cuThreadExchangeStreamCaptureMode";
    ExchangeCaptureMode "exchange_capture_mode" "cuThreadExchangeStreamCaptureMode";
    MemoryInfo "memory_info" "cuMemGetInfo_v2";
    Synchronize "synchronize" "cuCtxSynchronize";
    StreamPriorities "stream_priorities" "cuCtxGetStreamPriorityRange";
    StreamCreate "stream_create" "cuStreamCreateWithPriority";
    StreamDestroy "stream_destroy" "cuStreamDestroy_v2";
    StreamPriority "stream_priority" "cuStreamGetPriority";
    StreamId "stream_id" "cuStreamGetId";
    StreamDevice "stream_device" "cuStreamGetCtx";
    StreamQuery "stream_query" "cuStreamQuery";
    StreamSynchronize "stream_synchronize" "cuStreamSynchronize";
    StreamWait "stream_wait" "cuStreamWaitEvent";
    StreamIsCapturing "stream_is_capturing" "cuStreamIsCapturing";
    HostFunction "host_function" "cuLaunchHostFunc";
    CaptureBegin "capture_begin" "cuStreamBeginCapture_v2";
    CaptureBeginIn "capture_begin_in" "cuStreamBeginCapture_v2";
    CaptureIsEmpty "capture_is_empty" "cuStreamGetCaptureInfo_v2";
    CaptureEnd "capture_end" "cuStreamEndCapture";
    GraphLaunch "graph_launch" "cuGraphLaunch";
    GraphDestroy "graph_destroy" "cuGraphExecDestroy";
    EventCreate "event_create" "cuEventCreate";
    EventDestroy "event_destroy" "cuEventDestroy_v2";
    EventRecord "event_record" "cuEventRecord";
    EventRecordDevice "event_record_device" "cuCtxRecordEvent";
    EventQuery "event_query" "cuEventQuery";
    EventSynchronize "event_synchronize" "cuEventSynchronize";
    EventElapsed "event_elapsed" "cuEventElapsedTime";
    AllocateDevice "allocate" "cuMemAlloc_v2";
    AllocatePinned "allocate" "cuMemHostAlloc";
    AllocateManaged "allocate" "cuMemAllocManaged";
    Free "free" "cuMemFree_v2";
    FreePinned "free" "cuMemFreeHost";
    Copy "copy" "cuMemcpyAsync";
    Fill "fill" "cuMemsetD8Async";
    Advise "advise" "cuMemAdvise";
    Prefetch "prefetch" "cuMemPrefetchAsync";
    ModuleLoad "module_load" "cuModuleLoadDataEx";
    ModuleUnload "module_unload" "cuModuleUnload";
    ModuleFunction "module_function" "cuModuleGetFunction";
    FunctionAllowShared "function_allow_shared" "cuFuncSetAttribute";
    LaunchKernel "launch_kernel" "cuLaunchKernel";
    PoolCreate "pool_create" "cuMemPoolCreate";
    PoolDestroy "pool_destroy" "cuMemPoolDestroy";
    PoolKeep "pool_keep" "cuMemPoolSetAttribute";
    PoolInstall "pool_install" "cuDeviceSetMemPool";
    DevicePools "device_pools" "cuDeviceGetMemPool";
    PoolAllocate "pool_allocate" "cuMemAllocFromPoolAsync";
    PoolFree "pool_free" "cuMemFreeAsync";
    PoolTrim "pool_trim" "cuMemPoolTrimTo";
    PoolUsage "pool_usage" "cuMemPoolGetAttribute";
    Copy2d "copy_2d" "cuMemcpy2DAsync_v2";
    CopyBatch "copy_batch" "cuMemcpyBatchAsync";
    FillPattern "fill_pattern" "cuMemsetD32Async";
    HostRegister "host_register" "cuMemHostRegister_v2";
    HostUnregister "host_unregister" "cuMemHostUnregister";
    PeerPossible "peer_possible" "cuDeviceCanAccessPeer";
    PeerEnable "peer_enable" "cuCtxEnablePeerAccess";
    PoolGrantAccess "pool_grant_access" "cuMemPoolSetAccess";
    PageGranularity "page_granularity" "cuMemGetAllocationGranularity";
    Reserve "reserve" "cuMemAddressReserve";
    Unreserve "unreserve" "cuMemAddressFree";
    PageCreate "page_create" "cuMemCreate";
    PageRelease "page_release" "cuMemRelease";
    Map "map" "cuMemMap";
    GrantAccess "grant_access" "cuMemSetAccess";
    GrantHostAccess "grant_host_access" "cuMemSetAccess";
    Unmap "unmap" "cuMemUnmap";
    AllocationAt "allocation_at" "cuMemGetAddressRange_v2";
    DeviceUuid "device_uuid" "cuDeviceGetUuid_v2";
    PageExport "page_export" "cuMemExportToShareableHandle";
    PageImport "page_import" "cuMemImportFromShareableHandle";
    GrantReadAccess "grant_read_access" "cuMemSetAccess";
    StreamWaitValue "stream_wait_value64" "cuStreamWaitValue64_v2";
    StreamWriteValue "stream_write_value32" "cuStreamWriteValue32_v2";
    UniqueId "unique_id" "ncclGetUniqueId";
    CommInit "comm_init" "ncclCommInitRankConfig";
    CommDuplicate "comm_duplicate" "ncclCommSplit";
    CommPoll "comm_poll" "ncclCommGetAsyncError";
    CommMembership "comm_membership" "ncclCommUserRank";
    CommEnqueue "comm_enqueue" "ncclGroupEnd";
    CommRegister "comm_register" "ncclCommRegister";
    CommDeregister "comm_deregister" "ncclCommDeregister";
    NcclAllocate "nccl_allocate" "ncclMemAlloc";
    NcclFree "nccl_free" "ncclMemFree";
    CommWindowRegister "comm_window_register" "ncclCommWindowRegister";
    CommWindowDeregister "comm_window_deregister" "ncclCommWindowDeregister";
    CommDestroy "comm_destroy" "ncclCommDestroy";
    CommAbort "comm_abort" "ncclCommAbort";
    Launch "launch" "cuLaunchKernel";
}

impl Call {
    pub(crate) fn allocate(kind: MemoryKind) -> Self {
        match kind {
            MemoryKind::Pinned => Self::AllocatePinned,
            MemoryKind::Managed => Self::AllocateManaged,
            _ => Self::AllocateDevice,
        }
    }

    pub(crate) fn free(kind: MemoryKind) -> Self {
        if kind == MemoryKind::Pinned { Self::FreePinned } else { Self::Free }
    }

    /// Whether the call makes the device's context if there is none.
    pub(crate) fn makes_context(self) -> bool {
        !matches!(
            self,
            Self::Properties
                | Self::ExchangeCaptureMode
                | Self::ContextIsActive
                | Self::StreamDevice
                | Self::PeerPossible
                | Self::DeviceUuid
                | Self::UniqueId
        )
    }

    /// Whether the call changes nothing that another thread could be waiting for.
    pub(crate) fn only_asks(self) -> bool {
        matches!(self, Self::StreamQuery | Self::EventQuery | Self::CommPoll)
    }

    /// Whether the call gives the device work to do.
    pub(crate) fn queues_work(self) -> bool {
        use Call::*;
        let transfer = matches!(self, Copy | Copy2d | CopyBatch | Fill | FillPattern | Prefetch);
        let word = matches!(self, StreamWaitValue | StreamWriteValue);
        transfer
            || word
            || matches!(self, Launch | LaunchKernel | GraphLaunch | HostFunction | CommEnqueue)
    }

    /// Whether the call fails once the context has.
    pub(crate) fn needs_context(self) -> bool {
        let nccl = matches!(self, Self::UniqueId | Self::CommPoll | Self::CommAbort);
        !nccl
            && !matches!(
                self,
                Self::Properties
                    | Self::DeviceUuid
                    | Self::Context
                    | Self::ExchangeCaptureMode
                    | Self::ContextIsActive
                    | Self::ContextPush
                    | Self::ContextPop
            )
    }
}
