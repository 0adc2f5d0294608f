//! What processes say to each other.
//!
//! A connection carries one packet of fixed size each way: the caller's request and the owner's answer.
//! Whatever is longer, such as the list of tensors, comes as a sealed file in memory, so no send can block.

mod greeting;
mod manifest;
pub(crate) mod memfd;
mod reader;
pub(crate) mod socket;
#[cfg(test)]
mod tests;

pub use greeting::Process;
pub(crate) use greeting::{Answer, Greeting, Request};
pub use manifest::Uuid;
pub(crate) use manifest::{Manifest, decode_holders, encode_holders};
