//! The driver's functions that this library exports, and their second way in: `cuGetProcAddress`.
//!
//! Each entry gives the exported name, the name of the form whose default stream is the per-thread one,
//! and the name and CUDA version by which `cuGetProcAddress` knows this signature. Every hook is unsafe
//! as the driver's function is, and relies only on what that asks of its arguments.
#![allow(non_snake_case, reason = "they are the driver's names")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use gpu_core::sys::{Address, RawStream, Status, fork};

use crate::copies::Form::{self, Asynchronous, Synchronous};
use crate::copies::{self, Request};
use crate::graphs::{self, Server};
use crate::real::{self, Call, Handle, Passed, Symbol, invoke};
use crate::report::Direction::{self, ToDevice, ToHost};
use crate::{devices, memory, pointers, pools, results};

/// A pointer whose target's type does not matter here.
type Opaque = *mut c_void;

struct Hook {
    /// Its name and version for `cuGetProcAddress`.
    known_as: (&'static CStr, c_int),
    default_stream: RawStream,
    /// Gives the address of the driver's export, or null.
    real: fn() -> *mut c_void,
    ours: *mut c_void,
}

/// Defines one export, and gives its [`Hook`].
macro_rules! hook {
    ($name:ident, $default:ident, $known_as:expr, ($($argument:ident: $type:ty),*), $call:ident, $body:expr) => {{
        static REAL: Symbol = Symbol::new(concat!(stringify!($name), "\0"));

        // The loader may bind the exported name to another library's function, so this has none.
        unsafe extern "C" fn ours($($argument: $type),*) -> Status {
            // SAFETY: the types are those of `cuda.h`, and the values are the program's own.
            let driver = || unsafe { invoke!(REAL, $($argument: $type),*) };
            let $call = Call { driver: &driver, default_stream: RawStream::$default };
            if fork::is_child() {
                return $call.forward();
            }
            // The hook may pass the call on under a lock.
            REAL.address();
            // SAFETY: the arguments are the program's own, and valid until this returns.
            #[allow(unused_unsafe, reason = "some hooks only pass their arguments on")]
            let serve = || unsafe { $body };
            catch_unwind(AssertUnwindSafe(serve)).unwrap_or(Status::UNKNOWN)
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Status {
            // SAFETY: it is the same function.
            unsafe { ours($($argument),*) }
        }

        Hook { known_as: $known_as, default_stream: RawStream::$default, real: || REAL.address(), ours: ours as *mut c_void }
    }};
}

macro_rules! hooks {
    ($call:ident; $($name:ident $(/ $per_thread:ident)? [$base:literal $version:literal] $arguments:tt => $body:expr;)*) => {
        const HOOKS: &[Hook] = &[$(
            hook!($name, LEGACY, ($base, $version), $arguments, $call, $body),
            $(hook!($per_thread, PER_THREAD, ($base, $version), $arguments, $call, $body),)?
        )*];
    };
}

hooks! { call;
    cuGetProcAddress [c"cuGetProcAddress" 11030] (name: *const c_char, found: *mut Opaque, version: c_int, flags: u64)
        => substitute(call, name, found);
    cuGetProcAddress_v2 [c"cuGetProcAddress" 12000] (name: *const c_char, found: *mut Opaque, version: c_int, flags: u64, outcome: Opaque)
        => substitute(call, name, found);

    cuMemAllocAsync / cuMemAllocAsync_ptsz [c"cuMemAllocAsync" 11020] (result: *mut Address, bytes: usize, stream: RawStream)
        => memory::allocate(call, result, bytes, None, Passed::new(call, stream));
    cuMemAllocFromPoolAsync / cuMemAllocFromPoolAsync_ptsz [c"cuMemAllocFromPoolAsync" 11020] (result: *mut Address, bytes: usize, pool: Handle, stream: RawStream)
        => memory::allocate(call, result, bytes, Some(pool), Passed::new(call, stream));
    cuMemFreeAsync / cuMemFreeAsync_ptsz [c"cuMemFreeAsync" 11020] (address: Address, stream: RawStream)
        => memory::free(call, address, Some(Passed::new(call, stream)));
    cuMemFree_v2 [c"cuMemFree" 3020] (address: Address) => memory::free(call, address, None);

    cuMemGetInfo_v2 [c"cuMemGetInfo" 3020] (free: *mut usize, total: *mut usize) => pools::memory_info(call, free, total);
    cuMemPoolTrimTo [c"cuMemPoolTrimTo" 11020] (pool: Handle, keep: usize) => pools::trim(call, pool, keep);
    cuMemPoolGetAttribute [c"cuMemPoolGetAttribute" 11020] (pool: Handle, attribute: c_uint, value: Opaque)
        => pools::get(call, pool, attribute, value);
    cuMemPoolSetAttribute [c"cuMemPoolSetAttribute" 11020] (pool: Handle, attribute: c_uint, value: Opaque)
        => pools::set(call, pool, attribute, value);
    cuMemPoolSetAccess [c"cuMemPoolSetAccess" 11020] (pool: Handle, list: Opaque, count: usize) => pools::set_access(call, pool);
    cuDeviceSetMemPool [c"cuDeviceSetMemPool" 11020] (device: c_int, pool: Handle) => pools::choose(call);
    cuMemSetMemPool [c"cuMemSetMemPool" 13000] (location: Opaque, kind: c_uint, pool: Handle) => pools::choose(call);
    cuCtxSynchronize [c"cuCtxSynchronize" 2000] () => pools::synchronize(call);
    cuCtxSynchronize_v2 [c"cuCtxSynchronize" 13000] (context: Handle) => pools::synchronize(call);
    cuEventSynchronize [c"cuEventSynchronize" 2000] (event: Handle) => pools::synchronize(call);
    cuStreamSynchronize / cuStreamSynchronize_ptsz [c"cuStreamSynchronize" 7000] (stream: RawStream) => pools::synchronize(call);

    cuMemGetAddressRange_v2 [c"cuMemGetAddressRange" 3020] (start: *mut Address, bytes: *mut usize, address: Address)
        => pointers::range(call, start, bytes, address);
    cuPointerGetAttribute [c"cuPointerGetAttribute" 4000] (value: Opaque, attribute: c_uint, address: Address)
        => pointers::describe(call, 1, &attribute, &value, address);
    cuPointerGetAttributes [c"cuPointerGetAttributes" 7000] (count: c_uint, attributes: *const c_uint, values: *const Opaque, address: Address)
        => pointers::describe(call, count, attributes, values, address);

    cuMemAlloc_v2 [c"cuMemAlloc" 3020] (result: Opaque, bytes: usize) => pools::with_room(call);
    cuMemAllocPitch_v2 [c"cuMemAllocPitch" 3020] (result: Opaque, pitch: Opaque, width: usize, height: usize, element: c_uint) => pools::with_room(call);
    cuMemCreate [c"cuMemCreate" 10020] (result: Opaque, bytes: usize, properties: Opaque, flags: u64) => pools::with_room(call);
    cuArrayCreate_v2 [c"cuArrayCreate" 3020] (result: Opaque, shape: Opaque) => pools::with_room(call);
    cuArray3DCreate_v2 [c"cuArray3DCreate" 3020] (result: Opaque, shape: Opaque) => pools::with_room(call);
    cuMipmappedArrayCreate [c"cuMipmappedArrayCreate" 5000] (result: Opaque, shape: Opaque, levels: c_uint) => pools::with_room(call);
    cuModuleLoad [c"cuModuleLoad" 2000] (result: Opaque, file: Opaque) => pools::with_room(call);
    cuModuleLoadData [c"cuModuleLoadData" 2000] (result: Opaque, image: Opaque) => pools::with_room(call);
    cuModuleLoadDataEx [c"cuModuleLoadDataEx" 2010] (result: Opaque, image: Opaque, count: c_uint, options: Opaque, values: Opaque) => pools::with_room(call);
    cuModuleLoadFatBinary [c"cuModuleLoadFatBinary" 2000] (result: Opaque, image: Opaque) => pools::with_room(call);
    cuModuleGetFunction [c"cuModuleGetFunction" 2000] (result: Opaque, module: Handle, name: Opaque) => pools::with_room(call);
    cuLaunchKernel / cuLaunchKernel_ptsz [c"cuLaunchKernel" 7000] (kernel: Handle, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint, stream: RawStream, arguments: Opaque, extra: Opaque)
        => pools::with_room(call);
    cuLaunchKernelEx / cuLaunchKernelEx_ptsz [c"cuLaunchKernelEx" 11060] (options: Opaque, kernel: Handle, arguments: Opaque, extra: Opaque)
        => pools::with_room(call);
    cuLaunchCooperativeKernel / cuLaunchCooperativeKernel_ptsz [c"cuLaunchCooperativeKernel" 9000] (kernel: Handle, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint, stream: RawStream, arguments: Opaque)
        => pools::with_room(call);

    cuDevicePrimaryCtxRetain [c"cuDevicePrimaryCtxRetain" 7000] (result: Opaque, device: c_int) => devices::retain(call, device);
    cuDevicePrimaryCtxRelease [c"cuDevicePrimaryCtxRelease" 7000] (device: c_int) => devices::release(call, device);
    cuDevicePrimaryCtxRelease_v2 [c"cuDevicePrimaryCtxRelease" 11000] (device: c_int) => devices::release(call, device);
    cuDevicePrimaryCtxReset [c"cuDevicePrimaryCtxReset" 7000] (device: c_int) => devices::reset(call, device);
    cuDevicePrimaryCtxReset_v2 [c"cuDevicePrimaryCtxReset" 11000] (device: c_int) => devices::reset(call, device);

    cuStreamBeginCapture_v2 / cuStreamBeginCapture_v2_ptsz [c"cuStreamBeginCapture" 10010] (stream: RawStream, mode: c_uint)
        => graphs::begin(call, Passed::new(call, stream), Server::Heap);
    cuStreamBeginCaptureToGraph / cuStreamBeginCaptureToGraph_ptsz [c"cuStreamBeginCaptureToGraph" 12030] (stream: RawStream, graph: Handle, nodes: Opaque, edges: Opaque, count: usize, mode: c_uint)
        => graphs::begin(call, Passed::new(call, stream), Server::Driver);
    cuStreamEndCapture / cuStreamEndCapture_ptsz [c"cuStreamEndCapture" 10000] (stream: RawStream, graph: *mut Handle)
        => graphs::end(call, Passed::new(call, stream), graph);
    cuStreamUpdateCaptureDependencies / cuStreamUpdateCaptureDependencies_ptsz [c"cuStreamUpdateCaptureDependencies" 11030] (stream: RawStream, nodes: Opaque, count: usize, flags: c_uint)
        => graphs::set_dependencies(call, Passed::new(call, stream), flags);
    cuStreamUpdateCaptureDependencies_v2 / cuStreamUpdateCaptureDependencies_v2_ptsz [c"cuStreamUpdateCaptureDependencies" 12030] (stream: RawStream, nodes: Opaque, edges: Opaque, count: usize, flags: c_uint)
        => graphs::set_dependencies(call, Passed::new(call, stream), flags);
    cuStreamDestroy_v2 [c"cuStreamDestroy" 4000] (stream: RawStream) => graphs::destroy_stream(call, Passed::new(call, stream));
    cuGraphInstantiate_v2 [c"cuGraphInstantiate" 11000] (result: *mut Handle, graph: Handle, node: Opaque, log: Opaque, room: usize)
        => results::instantiate(call, || *result, graph);
    cuGraphInstantiateWithFlags [c"cuGraphInstantiateWithFlags" 11040] (result: *mut Handle, graph: Handle, flags: u64)
        => results::instantiate(call, || *result, graph);
    cuGraphInstantiateWithParams / cuGraphInstantiateWithParams_ptsz [c"cuGraphInstantiateWithParams" 12000] (result: *mut Handle, graph: Handle, options: Opaque)
        => results::instantiate(call, || *result, graph);
    cuGraphExecUpdate_v2 [c"cuGraphExecUpdate" 12000] (executable: Handle, graph: Handle, outcome: Opaque)
        => results::instantiate(call, || executable, graph);
    cuGraphDestroy [c"cuGraphDestroy" 10000] (graph: Handle) => results::destroy_graph(call, graph);
    cuGraphExecDestroy [c"cuGraphExecDestroy" 10000] (executable: Handle) => results::destroy(call, executable);
    cuGraphLaunch / cuGraphLaunch_ptsz [c"cuGraphLaunch" 10000] (executable: Handle, stream: RawStream) => results::launch(call, executable);

    cuMemcpy / cuMemcpy_ptds [c"cuMemcpy" 7000] (to: Address, from: Address, bytes: usize)
        => copy(call, (to, from, bytes), None, Synchronous, RawStream::NULL);
    cuMemcpyHtoD_v2 / cuMemcpyHtoD_v2_ptds [c"cuMemcpyHtoD" 7000] (to: Address, from: Address, bytes: usize)
        => copy(call, (to, from, bytes), Some(ToDevice), Synchronous, RawStream::NULL);
    cuMemcpyDtoH_v2 / cuMemcpyDtoH_v2_ptds [c"cuMemcpyDtoH" 7000] (to: Address, from: Address, bytes: usize)
        => copy(call, (to, from, bytes), Some(ToHost), Synchronous, RawStream::NULL);
    cuMemcpyAsync / cuMemcpyAsync_ptsz [c"cuMemcpyAsync" 7000] (to: Address, from: Address, bytes: usize, stream: RawStream)
        => copy(call, (to, from, bytes), None, Asynchronous, stream);
    cuMemcpyHtoDAsync_v2 / cuMemcpyHtoDAsync_v2_ptsz [c"cuMemcpyHtoDAsync" 7000] (to: Address, from: Address, bytes: usize, stream: RawStream)
        => copy(call, (to, from, bytes), Some(ToDevice), Asynchronous, stream);
    cuMemcpyDtoHAsync_v2 / cuMemcpyDtoHAsync_v2_ptsz [c"cuMemcpyDtoHAsync" 7000] (to: Address, from: Address, bytes: usize, stream: RawStream)
        => copy(call, (to, from, bytes), Some(ToHost), Asynchronous, stream);
}

/// # Safety
///
/// The arguments must be the program's own.
unsafe fn copy(
    call: Call<'_>,
    (to, from, bytes): (Address, Address, usize),
    direction: Option<Direction>,
    form: Form,
    stream: RawStream,
) -> Status {
    // SAFETY: as the caller promises.
    unsafe {
        copies::copy(call, Request { to, from, bytes, direction, form }, Passed::new(call, stream))
    }
}

/// `cuGetProcAddress`. The driver chooses the function, and it is replaced only if it is the very one
/// that a hook calls. So a later version with another signature is left alone.
///
/// # Safety
///
/// The arguments must be the program's own.
unsafe fn substitute(call: Call<'_>, name: *const c_char, found: *mut Opaque) -> Status {
    call.forward_then(|| {
        // SAFETY: the driver has just read the one and written the other.
        let (name, found) = unsafe { (CStr::from_ptr(name), &mut *found) };
        let mut named = HOOKS.iter().filter(|hook| hook.known_as.0 == name && !found.is_null());
        if let Some(hook) = named.find(|hook| hook.stands_for(*found)) {
            *found = hook.ours;
        }
    })
}

impl Hook {
    fn stands_for(&self, function: *mut c_void) -> bool {
        let ((name, version), mut found) = (self.known_as, null_mut());
        // The flags for the legacy and the per-thread default stream are those streams' handles.
        let flags = self.default_stream.0 as u64;
        // The driver does not promise that its lookup gives the address of the exported symbol.
        // SAFETY: the name is terminated, and the rest are results.
        let _ =
            unsafe { real::cuGetProcAddress_v2(name.as_ptr(), &mut found, version, flags, &mut 0) };
        let exported = (self.real)();
        !exported.is_null() && [exported, found].contains(&function)
    }
}
