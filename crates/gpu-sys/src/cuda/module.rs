//! Packing the arguments of module loads and launches.

use std::ffi::c_void;
use std::ptr::{null_mut, without_provenance_mut};

use cudarc::driver::sys::CUjit_option::*;

use super::{Cuda, call};
use crate::{DriverResult, LaunchShape, RawFunction, RawModule, RawStream};

const LOG_BYTES: usize = 16 << 10;

/// Up to this many parameters, a launch allocates nothing.
const FEW: usize = 32;

impl Cuda {
    /// # Safety
    ///
    /// As [`Driver::module_load`](crate::Driver::module_load).
    pub(super) unsafe fn load_module(
        &self,
        device: u32,
        image: &[u8],
        log: &mut String,
    ) -> DriverResult<RawModule> {
        // The driver takes no length: text must end in a zero, and a binary must be aligned.
        let mut words = vec![0u64; image.len() / 8 + 1];
        // SAFETY: `words` is longer than `image`, and new.
        unsafe { image.as_ptr().copy_to_nonoverlapping(words.as_mut_ptr().cast(), image.len()) };
        let (mut text, mut module) = (vec![0u8; LOG_BYTES], null_mut());
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [text.as_mut_ptr().cast(), without_provenance_mut(LOG_BYTES)];
        let (image, options, values) =
            (words.as_ptr().cast(), options.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: the pointers are to locals, and the caller vouches for the image's contents.
        let loaded = self.within(device, || unsafe {
            call!(self.api, cuModuleLoadDataEx(&mut module, image, 2, options, values))
        });
        let text = text.split(|&byte| byte == 0).next().unwrap_or_default();
        log.push_str(&String::from_utf8_lossy(text));
        loaded.map(|()| module.into())
    }

    /// # Safety
    ///
    /// As [`Driver::launch_kernel`](crate::Driver::launch_kernel).
    #[inline]
    pub(super) unsafe fn launch(
        &self,
        device: u32,
        function: RawFunction,
        shape: LaunchShape,
        parameters: &[&[u8]],
        stream: RawStream,
    ) -> DriverResult<()> {
        let (mut few, mut many) = ([null_mut::<c_void>(); FEW], Vec::new());
        let pointers = few.get_mut(..parameters.len()).unwrap_or_else(|| {
            many.resize(parameters.len(), null_mut());
            &mut many
        });
        for (pointer, bytes) in pointers.iter_mut().zip(parameters) {
            *pointer = bytes.as_ptr().cast_mut().cast();
        }
        let LaunchShape { grid: [gx, gy, gz], block: [bx, by, bz], shared_bytes } = shape;
        let (function, stream, pointers) = (function.into(), stream.into(), pointers.as_mut_ptr());
        // SAFETY: the driver only reads the parameters, and the caller vouches for the rest.
        self.within(device, || unsafe {
            call!(
                self.api,
                cuLaunchKernel(
                    function,
                    gx,
                    gy,
                    gz,
                    bx,
                    by,
                    bz,
                    shared_bytes,
                    stream,
                    pointers,
                    null_mut()
                )
            )
        })
    }
}
