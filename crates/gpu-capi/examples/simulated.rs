//! The C library on simulated devices, for testing a client with no GPU: load `libsimulated.so` in
//! place of `libgpu_capi.so`, and call `gpurt_simulate` first.

use std::ffi::{c_int, c_void};

use gpu_alloc::Device;
use gpu_sys::Driver;
use gpu_testkit::Sim;

/// Makes devices 0 and 1 simulated ones of 1 GiB. Writes to `streams` two of device 1, and one of
/// device 0 that is capturing. Returns 0 on success.
#[unsafe(no_mangle)]
pub extern "C" fn gpurt_simulate(streams: &mut [*mut c_void; 3]) -> c_int {
    let sim = Sim::builder().devices(2).memory(1 << 30).build();
    let mut start = || {
        let made = [1, 1, 0].map(|device| sim.stream_create(device, 0).ok());
        // SAFETY: the stream was just made, and is never destroyed.
        unsafe { sim.capture_begin(0, made[2]?) }.ok()?;
        for (out, stream) in streams.iter_mut().zip(made) {
            *out = stream?.0 as *mut c_void;
        }
        gpu_capi::use_devices(Device::list(sim.clone(), (0, 0)).ok()?).then_some(0)
    };
    start().unwrap_or(gpu_capi::GPURT_FAILED)
}
