//! Allocators that go straight to the driver.

mod direct;
mod driver_pool;

pub use direct::Direct;
pub use driver_pool::DriverPool;
