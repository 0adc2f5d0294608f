//! Devices and streams, on both drivers.

mod devices;
mod streams;
