//! Devices and streams, on both drivers.

mod attachments;
mod devices;
mod gate;
mod streams;
