//! Allocators that watch or constrain another. Each is added by a method of `Memory`, and each is
//! built on the public [`Adaptor`] trait.

mod chain;
mod limit;
mod logged;
mod retry;
mod statistics;
mod tracked;

pub use chain::Adaptor;
pub use logged::{Logged, RawLog};
pub use statistics::{Counted, Statistics};
pub use tracked::{LiveBlock, Tracked};
