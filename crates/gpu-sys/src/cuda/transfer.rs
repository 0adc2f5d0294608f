//! Packing the arguments of batched and pitched copies, and of pinning.

use std::ffi::c_void;

use cudarc::driver::sys::{self, CUmemorytype::CU_MEMORYTYPE_UNIFIED};

use super::{Cuda, call};
use crate::{Address, DriverError, DriverResult, Pitched, RawStream, Status};

/// A `CUmemcpyAttributes`, which cudarc lacks before 12.8.
#[repr(C)]
pub(super) struct CopyAttributes {
    source_order: u32,
    hints: [u32; 4],
    flags: u32,
}

const IN_STREAM_ORDER: CopyAttributes = CopyAttributes { source_order: 1, hints: [0; 4], flags: 0 };

pub(super) fn describe_2d(
    to: Pitched,
    from: Pitched,
    width: usize,
    rows: usize,
) -> sys::CUDA_MEMCPY2D {
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CU_MEMORYTYPE_UNIFIED,
        srcHost: std::ptr::null(),
        srcDevice: from.address,
        srcArray: std::ptr::null_mut(),
        srcPitch: from.pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CU_MEMORYTYPE_UNIFIED,
        dstHost: std::ptr::null_mut(),
        dstDevice: to.address,
        dstArray: std::ptr::null_mut(),
        dstPitch: to.pitch,
        WidthInBytes: width,
        Height: rows,
    }
}

impl Cuda {
    /// # Safety
    ///
    /// As [`Driver::copy_batch`](crate::Driver::copy_batch).
    pub(super) unsafe fn batch(
        &self,
        device: u32,
        to: &[Address],
        from: &[Address],
        bytes: &[usize],
        stream: RawStream,
    ) -> DriverResult<()> {
        let count = bytes.len();
        if to.len() != count || from.len() != count {
            return Err(DriverError::new("cuMemcpyBatchAsync", Status::INVALID_VALUE));
        }
        let (to, from, bytes, stream) = (to.as_ptr(), from.as_ptr(), bytes.as_ptr(), stream.into());
        let (how, mut failed) = (&IN_STREAM_ORDER, 0);
        // SAFETY: the three arrays hold `count` entries, and the caller vouches for the ranges.
        let queued = self.within(device, || unsafe {
            if self.api.cuMemcpyBatchAsync_v2.is_some() {
                call!(self.api, cuMemcpyBatchAsync_v2(to, from, bytes, count, how, &0, 1, stream))
            } else {
                let failed = &mut failed;
                call!(
                    self.api,
                    cuMemcpyBatchAsync(to, from, bytes, count, how, &0, 1, failed, stream)
                )
            }
        });
        queued.map_err(|error| DriverError::new("cuMemcpyBatchAsync", error.status))
    }

    /// # Safety
    ///
    /// As [`Driver::host_register`](crate::Driver::host_register).
    pub(super) unsafe fn register(
        &self,
        device: u32,
        address: Address,
        bytes: usize,
    ) -> DriverResult<()> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        let (pointer, mut mapped) = (address as *mut c_void, 0);
        // SAFETY: the caller vouches for the range, and `mapped` is a local.
        self.within(device, || unsafe {
            call!(self.api, cuMemHostRegister_v2(pointer, bytes, flags))?;
            let found = call!(self.api, cuMemHostGetDevicePointer_v2(&mut mapped, pointer, 0));
            if found.is_ok() && mapped == address {
                return Ok(());
            }
            // Everything above this layer counts on one address for host and device.
            call!(self.api, cuMemHostUnregister(pointer))?;
            Err(DriverError::unsupported("cuMemHostRegister_v2"))
        })
    }
}
