//! Memory for graphs: the buffers that each one keeps, and the pools that they allocate from.

mod footprint;
mod pool;
mod scratch;

pub(crate) use footprint::Footprint;
pub use pool::{GraphMemory, GraphPool};
