//! Shares GPU memory between the processes of one Linux machine, so that either side can die.
//!
//! One process fills tensors and publishes them under a name. Others attach, and read the same memory:
//!
//! ```
//! use gpu_share::{Device, Endpoint, Layout};
//!
//! # let folder = tempfile::tempdir()?;
//! # let name = folder.path().join("model");
//! # let device = Device::with_driver(gpu_sim::Sim::new(), 0)?;
//! # #[cfg(any())]
//! let (device, name) = (Device::open(0)?, "model");
//! let (endpoint, stream) = (Endpoint::new(name)?, device.stream()?);
//!
//! let mut draft = Layout::new().add::<f32>("weight", &[2, 2])?.allocate(&device)?;
//! gpu_copy::copy(&[1f32, 2.0, 3.0, 4.0], &mut draft.view_mut::<f32>("weight")?, &stream)?;
//! let published = draft.publish(endpoint.listen()?)?;
//!
//! // SAFETY: the owner is this crate, which never writes what it has published.
//! let attached = unsafe { endpoint.attach(&[device]) }?;
//! drop(published); // or the owner is killed
//! assert_eq!(gpu_copy::to_vec(&attached.view::<f32>("weight")?, &stream)?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Name a meeting place, and say who may come and how long to wait | [`Endpoint`] |
//! | List the tensors and blocks to share | [`Layout`] |
//! | Fill them, and publish them for reading | [`Draft`], [`Published`] |
//! | Read another process's tensors | [`Endpoint::attach`], [`Attached`] |
//! | Pass writable blocks back and forth in stream order | [`Listener::accept`], [`Endpoint::connect`], [`Channel`] |
//!
//! The memory of a layout is one exportable page. Its file descriptor goes over a Unix socket, and the
//! driver frees the page when the last process that holds it has let go or ended. The connection then
//! carries nothing more: its end is how each side learns of the other's.
#![cfg(target_os = "linux")]
#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod channel;
mod claim;
mod element;
mod endpoint;
mod error;
mod layout;
mod listener;
mod published;
mod segment;
mod wire;
mod worker;

pub use channel::{Arrival, Block, Channel, Delivery};
pub use element::Element;
pub use endpoint::Endpoint;
pub use error::{Error, Result};
pub use gpu_alloc::{Address, Device, Error as CoreError, Pod, Stream, View, ViewMut};
pub use layout::{Entry, Layout};
pub use listener::Listener;
pub use published::{Attached, Draft, Notice, Published, Status, Tensors};
pub use wire::{Process, Uuid};
