//! Tensors that one process fills, and that any number then read.
//!
//! | File | Job |
//! |---|---|
//! | `tensors` | The buffers over a page, and their read-only views |
//! | `draft` | The time before publication, when they can be written |
//! | `owner` | The thread that answers callers, and keeps the list of who is attached |
//! | `attached` | The callers' side |

mod attached;
mod draft;
mod owner;
mod tensors;

pub use attached::{Attached, Status};
pub use draft::Draft;
pub use owner::{Notice, Published};
pub use tensors::Tensors;
