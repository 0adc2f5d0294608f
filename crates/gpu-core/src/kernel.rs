//! Launching device code.

use std::fmt;
use std::sync::Arc;

use gpu_sys::{DriverError, LaunchShape, RawFunction, Status};

use crate::foreign::OneCheck;
use crate::internal::{Queuing, Reclaim};
use crate::{Arguments, Error, Module, Result, Stream};

/// Why device code could not be loaded or launched.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum KernelError {
    /// NVRTC or the driver's compiler refused the source.
    #[error("the device code did not compile: {log}")]
    Compile { log: Box<str> },
    /// The module has no such kernel, or the simulator has not been told what it does.
    #[error(
        "the kernel {name:?} was not found: one in C++ needs `extern \"C\"` to keep its name, and \
         the simulator, which runs no device code, needs `Sim::define_kernel({name:?}, plan)` first"
    )]
    NotFound { name: Box<str> },
    /// The device cannot run the kernel in this shape.
    #[error("kernel {name:?} cannot be launched with {shape:?}: {reason}")]
    Shape { name: Arc<str>, shape: LaunchShape, reason: Box<str> },
}

/// One kernel of a [`Module`], which it keeps loaded. Clones are cheap.
#[derive(Clone)]
pub struct Kernel {
    module: Module,
    raw: RawFunction,
    name: Arc<str>,
}

impl Kernel {
    pub(crate) fn new(module: Module, raw: RawFunction, name: &str) -> Self {
        Self { module, raw, name: name.into() }
    }

    /// Queues the kernel with a tuple of [`Argument`](crate::Argument)s. A buffer passed by `&` is
    /// tracked as read, and by `&mut` as written. A grid with no blocks does nothing.
    ///
    /// # Safety
    ///
    /// The arguments must match the kernel's parameters in number, order and size. In this shape the
    /// kernel must stay inside the memory that it is given, write only what it is given to write,
    /// and not race with itself. Memory behind a bare address is the caller's to order and keep.
    ///
    /// While another library is capturing `stream`, a launch with a buffer is refused, and one without
    /// goes into that library's graph. The caller must then keep this kernel, and all memory that it
    /// uses, until the last replay has run. Binding an argument must not begin a capture.
    #[inline]
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        shape: LaunchShape,
        arguments: impl Arguments,
    ) -> Result<()> {
        stream.expect_not_target()?;
        self.module.used_on(stream)?;
        if shape.grid.contains(&0) {
            return Ok(());
        }
        let (_one_check, _queuing) = (OneCheck::of(stream), Queuing::begin());
        arguments.bind(stream, |parameters| {
            let (driver, device) = (stream.device().driver()?, stream.device().ordinal());
            // SAFETY: kernel and stream are live and of one device, the arguments are ordered for
            // this stream, and the caller vouches for what the kernel does with them.
            let launch = || unsafe {
                driver.launch_kernel(device, self.raw, shape, parameters, stream.raw_internal())
            };
            // A launch takes device memory when its threads need more local memory than any before.
            let is_full = |error: &DriverError| error.status == Status::OUT_OF_MEMORY;
            Reclaim::new(stream.device())
                .run(is_full, launch)
                .map_err(|error| self.explain(error, shape))
        })
    }

    /// Lets launches ask for up to `bytes` of dynamic shared memory, beyond the device's default.
    pub fn allow_shared_bytes(&self, bytes: u32) -> Result<()> {
        let device = self.module.device();
        // SAFETY: the function lives as long as its module.
        Ok(unsafe { device.driver()?.function_allow_shared(device.ordinal(), self.raw, bytes) }?)
    }

    /// Its name in its module.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The module that it is in.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The driver's handle, which lives as long as the module.
    pub fn raw(&self) -> RawFunction {
        self.raw
    }

    /// The driver says only "invalid value", so find the limit that was passed.
    #[cold]
    fn explain(&self, error: DriverError, shape: LaunchShape) -> Error {
        let limits = self.module.device().properties();
        let beyond = |size: [u32; 3], most: [u32; 3]| (0..3).any(|axis| size[axis] > most[axis]);
        let threads: u128 = shape.block.iter().map(|&side| u128::from(side)).product();
        let (most, shared) = (limits.max_threads_per_block, limits.shared_memory_per_block);
        let reason = match error.status {
            Status::LAUNCH_OUT_OF_RESOURCES => "a block needs too many registers".to_owned(),
            status if status != Status::INVALID_VALUE => return error.into(),
            _ if threads == 0 || threads > most.into() => {
                format!("a block has 1 to {most} threads")
            }
            _ if beyond(shape.block, limits.max_block) => {
                format!("the largest block is {:?}", limits.max_block)
            }
            _ if beyond(shape.grid, limits.max_grid) => {
                format!("the largest grid is {:?}", limits.max_grid)
            }
            _ if shape.shared_bytes as usize > shared => {
                format!("more than {shared} shared bytes need `allow_shared_bytes`")
            }
            _ => return error.into(),
        };
        KernelError::Shape { name: self.name.clone(), shape, reason: reason.into() }.into()
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?} on device {})", self.name, self.module.device().ordinal())
    }
}
