//! The real driver, and the calls that the hooks make on it.
//!
//! A hook may be called from a library's constructor, under the loader's lock. A lookup takes that
//! lock too, so none may be made under one of ours.
#![allow(non_snake_case, reason = "they are the driver's names")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{self, Acquire, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use gpu_core::sys::{Address, RawStream, Status};

/// Any of the driver's opaque handles, such as a context, a pool or a graph.
pub(crate) type Handle = usize;

/// The file of the real driver. Its name may lead to a front that has our functions, so the file is
/// found by one that we do not export.
pub(crate) fn file() -> Option<&'static CStr> {
    // SAFETY: the names are terminated, and zeros are a valid `Dl_info`. The library is never closed,
    // so its name lives for good.
    unsafe {
        let library = NonNull::new(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY))?;
        let function = libc::dlsym(library.as_ptr(), c"cuDriverGetVersion".as_ptr());
        let mut found: libc::Dl_info = mem::zeroed();
        (libc::dladdr(function, &mut found) != 0).then(|| CStr::from_ptr(found.dli_fname))
    }
}

/// A function of the real driver, looked up at its first use.
pub(crate) struct Symbol {
    /// With a terminator.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    /// Null if the driver lacks it.
    #[inline]
    pub(crate) fn address(&self) -> *mut c_void {
        let known = self.address.load(Acquire);
        if known.is_null() { self.look_up() } else { known }
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        // SAFETY: both names are terminated, and the library is loaded already.
        let found = file().and_then(|file| unsafe {
            let driver = NonNull::new(libc::dlopen(file.as_ptr(), libc::RTLD_LAZY))?;
            Some(libc::dlsym(driver.as_ptr(), self.name.as_ptr().cast()))
        });
        found.inspect(|&found| self.address.store(found, Release)).unwrap_or(null_mut())
    }
}

/// Calls a [`Symbol`] whose parameters have these types. A missing one is "not supported".
macro_rules! invoke {
    ($symbol:expr, $($argument:ident: $type:ty),*) => {{
        type Function = Option<unsafe extern "C" fn($($type),*) -> Status>;
        std::mem::transmute::<*mut std::ffi::c_void, Function>($symbol.address())
            .map_or(Status::NOT_SUPPORTED, |function| function($($argument),*))
    }};
}
pub(crate) use invoke;

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        struct Symbols { $($name: Symbol),* }
        static SYMBOLS: Symbols = Symbols { $($name: Symbol::new(concat!(stringify!($name), "\0"))),* };

        /// Looks up every function of this module, so that they can be called under a lock.
        pub(crate) fn look_up_all() {
            $(SYMBOLS.$name.address();)*
        }

        $(function!($name($($argument: $type),*));)*
    };
}

macro_rules! function {
    ($name:ident($($argument:ident: $type:ty),*)) => {
        /// # Safety
        ///
        /// As for the driver's function.
        #[inline]
        pub(crate) unsafe fn $name($($argument: $type),*) -> Result<(), Status> {
            // SAFETY: the types are those of `cuda.h`, and the caller vouches for the values.
            let status = unsafe { invoke!(SYMBOLS.$name, $($argument: $type),*) };
            if status == Status::SUCCESS { Ok(()) } else { Err(status) }
        }
    };
}

functions! {
    cuGetProcAddress_v2(name: *const c_char, found: &mut *mut c_void, version: c_int, flags: u64, outcome: &mut c_uint);
    cuDeviceGetCount(count: &mut c_int);
    cuDeviceGetMemPool(pool: &mut Handle, device: c_int);
    cuDeviceGetDefaultMemPool(pool: &mut Handle, device: c_int);
    cuDevicePrimaryCtxGetState(device: c_int, flags: &mut c_uint, active: &mut c_int);
    cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxGetCurrent(context: &mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: &mut Handle);
    cuCtxGetDevice(device: &mut c_int);
    cuStreamGetCtx(stream: RawStream, context: &mut Handle);
    cuStreamSynchronize(stream: RawStream);
    cuStreamIsCapturing(stream: RawStream, status: &mut c_uint);
    cuStreamGetCaptureInfo_v2(stream: RawStream, status: &mut c_uint, id: &mut u64, graph: *mut Handle, nodes: *mut Handle, count: *mut usize);
    cuThreadExchangeStreamCaptureMode(mode: &mut c_uint);
    cuUserObjectCreate(object: &mut Handle, data: usize, destroy: extern "C" fn(usize), count: c_uint, flags: c_uint);
    cuGraphRetainUserObject(graph: Handle, object: Handle, count: c_uint, flags: c_uint);
    cuPointerGetAttributes(count: c_uint, attributes: *const c_uint, values: *const *mut c_void, address: Address);
}

/// A call that the program has made to a hook.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) driver: &'a dyn Fn() -> Status,
    /// The stream that the null handle means in this form of the function.
    pub(crate) default_stream: RawStream,
}

impl Call<'_> {
    /// Makes the same call on the real driver.
    pub(crate) fn forward(self) -> Status {
        (self.driver)()
    }

    /// Forwards the call, and runs `after` if it has succeeded.
    pub(crate) fn forward_then(self, after: impl FnOnce()) -> Status {
        let status = self.forward();
        if status == Status::SUCCESS {
            after();
        }
        status
    }
}

/// A stream that the program has passed to the hook that is running. It lives until that returns.
#[derive(Clone, Copy)]
pub(crate) struct Passed(RawStream);

/// Whether work on a stream goes into a graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Capturing {
    No,
    Yes,
}

impl Passed {
    /// # Safety
    ///
    /// `stream` must be fit to give to the driver for as long as the result is used.
    pub(crate) unsafe fn new(call: Call<'_>, stream: RawStream) -> Self {
        Self(if stream == RawStream::NULL { call.default_stream } else { stream })
    }

    pub(crate) fn raw(self) -> RawStream {
        self.0
    }

    /// The driver refuses this for a stream whose capture has been spoiled.
    pub(crate) fn context(self) -> Result<Handle, Status> {
        let mut context = 0;
        // SAFETY: the stream is the program's own argument.
        unsafe { cuStreamGetCtx(self.0, &mut context) }.map(|()| context)
    }

    /// A capture that has been spoiled is an error, as it is for any work on the stream.
    pub(crate) fn capturing(self) -> Result<Capturing, Status> {
        let mut status = 0;
        // SAFETY: as above.
        unsafe { cuStreamIsCapturing(self.0, &mut status) }?;
        let known = [Capturing::No, Capturing::Yes].get(status as usize).copied();
        known.ok_or(Status::STREAM_CAPTURE_INVALIDATED)
    }

    /// The id of the capture that it is in.
    pub(crate) fn capture_id(self) -> Option<u64> {
        let (mut status, mut id) = (0, 0);
        // SAFETY: as above, and the last three results are optional.
        let asked = unsafe {
            cuStreamGetCaptureInfo_v2(
                self.0,
                &mut status,
                &mut id,
                null_mut(),
                null_mut(),
                null_mut(),
            )
        };
        (asked.is_ok() && status != 0).then_some(id)
    }

    pub(crate) fn synchronize(self) -> Result<(), Status> {
        // SAFETY: as above.
        unsafe { cuStreamSynchronize(self.0) }
    }

    /// A number that tells it from every other live stream of its context.
    pub(crate) fn identity(self) -> usize {
        static THREADS: AtomicUsize = AtomicUsize::new(1);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Ordering::Relaxed));
        // The per-thread handle names another stream on each thread. Other handles are aligned.
        if self.0 == RawStream::PER_THREAD {
            THREAD.with(|it| it << 4 | self.0.0)
        } else {
            self.0.0
        }
    }
}

/// The calling thread's context, or null.
pub(crate) fn current_context() -> Handle {
    let mut context = 0;
    // SAFETY: it only writes the result.
    let _ = unsafe { cuCtxGetCurrent(&mut context) };
    context
}

/// Runs `work` with `context` current.
///
/// # Safety
///
/// The context must be live.
pub(crate) unsafe fn within<T>(
    context: Handle,
    work: impl FnOnce() -> Result<T, Status>,
) -> Result<T, Status> {
    // SAFETY: as the caller promises.
    unsafe { cuCtxPushCurrent_v2(context) }?;
    let result = work();
    // SAFETY: it pops what was pushed above.
    let _ = unsafe { cuCtxPopCurrent_v2(&mut 0) };
    result
}

/// While it lives, this thread's calls cannot spoil a capture on another stream.
pub(crate) struct Relaxed(Option<c_uint>);

impl Relaxed {
    pub(crate) fn begin() -> Self {
        const RELAXED: c_uint = 2;
        let mut mode = RELAXED;
        // SAFETY: it changes only this thread's mode.
        Self(unsafe { cuThreadExchangeStreamCaptureMode(&mut mode) }.ok().map(|()| mode))
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        if let Some(mode) = &mut self.0 {
            // SAFETY: it puts this thread's mode back.
            let _ = unsafe { cuThreadExchangeStreamCaptureMode(mode) };
        }
    }
}
