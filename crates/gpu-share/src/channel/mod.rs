//! Passing the ownership of blocks between two processes, in stream order.
//!
//! Both processes map one page of the GPU, and a little host memory to talk through. A send has the
//! sender's stream write a *signal*, a word of that host memory, and posts a message that names the signal
//! and the blocks. A receive reads the message, and has the receiver's stream wait for the signal. Neither
//! host waits for a GPU. A wait is always queued after its write, so waits cannot form a cycle.
//!
//! CUDA's interprocess events would do the same, but a wait for one never ends if its owner is killed. A
//! wait for a word can be ended by the survivor's host, and `link` says how that is done without ever
//! calling a block arrived that was not.
//!
//! | File | Job |
//! |---|---|
//! | `control` | The shared host memory |
//! | `queue` | The messages in it |
//! | `link` | What has arrived, and the thread that notices a failure |
//! | `block` | Blocks, and the list of those that this side holds |
//! | `opening` | Making a channel, and taking it down |
//! | `ends` | Sending and receiving |

mod block;
mod control;
mod ends;
mod link;
mod opening;
mod queue;

pub use block::Block;
pub use ends::{Channel, Delivery};
pub use link::Arrival;
