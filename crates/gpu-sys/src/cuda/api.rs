//! The driver's entry points.
//!
//! The types are cudarc's, and the compiler checks each signature against cudarc's. The addresses
//! come from the library that the probe accepted: cudarc's own wrappers would search again, panic
//! on a missing symbol, and read a newer driver's status code into a closed enum.
#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

use cudarc::driver::sys::{self, *};

use super::transfer::CopyAttributes;
use crate::{DriverResult, Library, Status};

/// Calls an entry point and turns its status into a `Result`. A missing one is "not supported".
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        match $api.$name {
            Some(function) => function($($argument),*).check(stringify!($name)),
            None => Err($crate::DriverError::unsupported(stringify!($name))),
        }
    };
}
pub(super) use call;

/// Makes the call in the device's context. With `=> name = initial`, returns that out-parameter.
macro_rules! within {
    ($cuda:expr, $device:expr, $name:ident $arguments:tt) => {
        $cuda.within($device, || unsafe { call!($cuda.api, $name $arguments) })
    };
    ($cuda:expr, $device:expr, $name:ident $arguments:tt => $out:ident = $initial:expr) => {{
        let mut $out = $initial;
        within!($cuda, $device, $name $arguments).map(|()| $out.into())
    }};
}
pub(super) use within;

/// Reads "not ready" as an answer rather than a failure.
pub(super) fn ready(result: DriverResult<()>) -> DriverResult<bool> {
    match result {
        Err(error) if error.status == Status::NOT_READY => Ok(false),
        result => result.map(|()| true),
    }
}

macro_rules! entry_points {
    (
        required { $($required:ident($($r:ty),*);)* }
        optional { $($optional:ident($($o:ty),*);)* }
        by_version { $($versioned:ident($($v:ty),*);)* }
    ) => {
        pub(super) struct Api {
            $(pub(super) $required: Option<unsafe extern "C" fn($($r),*) -> Status>,)*
            $(pub(super) $optional: Option<unsafe extern "C" fn($($o),*) -> Status>,)*
            $(pub(super) $versioned: Option<unsafe extern "C" fn($($v),*) -> Status>,)*
        }

        $(const _: unsafe fn($($r),*) -> CUresult = sys::$required;)*
        $(const _: unsafe fn($($o),*) -> CUresult = sys::$optional;)*

        impl Api {
            pub(super) fn resolve(library: &Library) -> Self {
                // SAFETY: each field has the signature of its symbol, and `Status` is a `CUresult`.
                unsafe {
                    Self {
                        $($required: library.function(stringify!($required)),)*
                        $($optional: library.function(stringify!($optional)),)*
                        $($versioned: library.function(stringify!($versioned)),)*
                    }
                }
            }

            pub(super) fn first_missing(&self) -> Option<&'static str> {
                $(if self.$required.is_none() { return Some(stringify!($required)); })*
                None
            }
        }
    };
}

entry_points! {
    required {
        cuInit(c_uint);
        cuDriverGetVersion(*mut c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetName(*mut c_char, c_int, CUdevice);
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        cuDeviceTotalMem_v2(*mut usize, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuCtxGetCurrent(*mut CUcontext);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
    }
    optional {
        cuDevicePrimaryCtxGetState(CUdevice, *mut c_uint, *mut c_int);
        cuCtxGetDevice(*mut CUdevice);
        cuCtxSynchronize();
        cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
        cuMemGetInfo_v2(*mut usize, *mut usize);

        cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
        cuStreamDestroy_v2(CUstream);
        cuStreamGetPriority(CUstream, *mut c_int);
        cuStreamGetCtx(CUstream, *mut CUcontext);
        cuStreamQuery(CUstream);
        cuStreamSynchronize(CUstream);
        cuStreamWaitEvent(CUstream, CUevent, c_uint);
        cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
        cuLaunchHostFunc(CUstream, CUhostFn, *mut c_void);

        cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
        cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
        cuStreamEndCapture(CUstream, *mut CUgraph);
        cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, c_ulonglong);
        cuGraphDestroy(CUgraph);
        cuGraphLaunch(CUgraphExec, CUstream);
        cuGraphExecDestroy(CUgraphExec);

        cuEventCreate(*mut CUevent, c_uint);
        cuEventDestroy_v2(CUevent);
        cuEventRecord(CUevent, CUstream);
        cuEventQuery(CUevent);
        cuEventSynchronize(CUevent);

        cuMemAlloc_v2(*mut CUdeviceptr, usize);
        cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint);
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
        cuMemFree_v2(CUdeviceptr);
        cuMemFreeHost(*mut c_void);
        cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
        cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);

        cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream);
        cuMemsetD16Async(CUdeviceptr, u16, usize, CUstream);
        cuMemsetD32Async(CUdeviceptr, c_uint, usize, CUstream);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
        cuCtxEnablePeerAccess(CUcontext, c_uint);
        cuMemPoolSetAccess(CUmemoryPool, *const CUmemAccessDesc, usize);

        cuModuleLoadDataEx(*mut CUmodule, *const c_void, c_uint, *mut CUjit_option, *mut *mut c_void);
        cuModuleUnload(CUmodule);
        cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
        cuFuncSetAttribute(CUfunction, CUfunction_attribute, c_int);
        cuLaunchKernel(CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void);

        cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps);
        cuMemPoolDestroy(CUmemoryPool);
        cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
        cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
        cuDeviceSetMemPool(CUdevice, CUmemoryPool);
        cuDeviceGetMemPool(*mut CUmemoryPool, CUdevice);
        cuDeviceGetDefaultMemPool(*mut CUmemoryPool, CUdevice);
        cuMemPoolTrimTo(CUmemoryPool, usize);
        cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream);
        cuMemFreeAsync(CUdeviceptr, CUstream);

        cuMemGetAllocationGranularity(*mut usize, *const CUmemAllocationProp, CUmemAllocationGranularity_flags);
        cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, c_ulonglong);
        cuMemAddressFree(CUdeviceptr, usize);
        cuMemCreate(*mut CUmemGenericAllocationHandle, usize, *const CUmemAllocationProp, c_ulonglong);
        cuMemRelease(CUmemGenericAllocationHandle);
        cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, c_ulonglong);
        cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
        cuMemUnmap(CUdeviceptr, usize);
        cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
        cuMemRetainAllocationHandle(*mut CUmemGenericAllocationHandle, *mut c_void);
    }
    // cudarc declares these only under some of its version features, so they cannot be checked.
    // Where a function has a second form, this is the first, which every driver still exports.
    by_version {
        cuStreamGetId(CUstream, *mut c_ulonglong);
        cuStreamGetCaptureInfo_v2(CUstream, *mut c_uint, *mut c_ulonglong, *mut CUgraph, *mut *const CUgraphNode, *mut usize);
        cuDeviceGetUuid_v2(*mut [u8; 16], CUdevice);
        cuStreamWaitValue64_v2(CUstream, CUdeviceptr, u64, c_uint);
        cuStreamWriteValue32_v2(CUstream, CUdeviceptr, u32, c_uint);
        cuMemExportToShareableHandle(*mut c_int, CUmemGenericAllocationHandle, c_uint, c_ulonglong);
        cuMemImportFromShareableHandle(*mut CUmemGenericAllocationHandle, *mut c_void, c_uint);
        cuCtxRecordEvent(CUcontext, CUevent);
        cuEventElapsedTime(*mut f32, CUevent, CUevent);
        cuMemcpyBatchAsync(*const CUdeviceptr, *const CUdeviceptr, *const usize, usize, *const CopyAttributes, *const usize, usize, *mut usize, CUstream);
        cuMemcpyBatchAsync_v2(*const CUdeviceptr, *const CUdeviceptr, *const usize, usize, *const CopyAttributes, *const usize, usize, CUstream);
        cuMemAdvise(CUdeviceptr, usize, CUmem_advise, CUdevice);
        cuMemPrefetchAsync(CUdeviceptr, usize, CUdevice, CUstream);
    }
}
