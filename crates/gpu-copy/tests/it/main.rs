//! gpu-copy through its public interface, on the simulator and on CUDA.

mod batch;
mod capture;
mod failures;
mod file;
mod file_batch;
#[cfg(target_os = "linux")]
mod file_direct;
mod foreign;
mod foreign_capture;
mod foreign_drops;
mod host_access;
#[cfg(feature = "cudarc")]
mod interop;
#[cfg(feature = "cudarc")]
mod interop_capture;
mod linear;
mod model;
mod peer;
mod pin;
mod pitched;
mod regions;
mod staging;
mod within;
mod workers;
mod world;
