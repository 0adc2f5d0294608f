//! The part of the protocol of PyTorch's `TCPStore` that a meeting needs. Our own listener speaks it
//! too, behind another greeting.
//!
//! A request is one byte and its fields. Numbers are native-endian, and a string follows its length.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::deadline::Deadline;

/// A `u32`. Ours is followed by the token, and answered with [`READY`].
pub(super) const GREET: u8 = 0;
/// A key and a value; no answer.
pub(super) const SET: u8 = 1;
/// A key, the value expected (empty for none) and the new one; answered with the one that stands.
pub(super) const COMPARE_SET: u8 = 2;
/// A key that exists; answered with its value.
pub(super) const GET: u8 = 3;
/// A `u64` count and that many keys; answered with one byte.
pub(super) const CHECK: u8 = 5;
pub(super) const READY: u8 = 0;
pub(super) const NOT_READY: u8 = 1;

pub(super) const TORCH_MAGIC: u32 = 0x3C85_F7CE;
/// The last byte is the version of our protocol.
pub(super) const OWN_MAGIC: u32 = u32::from_be_bytes(*b"gpu1");

pub(super) const LONGEST_KEY: usize = 256;
pub(super) const LONGEST_VALUE: usize = 4 << 20;

/// A connection on which everything together must end by a deadline, however slowly bytes drip.
pub(super) struct Wire<'a>(pub(super) &'a TcpStream, pub(super) Deadline);

/// A message being put together.
pub(super) struct Message(Vec<u8>);

impl Message {
    pub(super) fn new(head: &[u8]) -> Self {
        Self(head.to_vec())
    }

    pub(super) fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub(super) fn string(self, bytes: &[u8]) -> Self {
        self.raw(&(bytes.len() as u64).to_ne_bytes()).raw(bytes)
    }
}

impl Wire<'_> {
    pub(super) fn send(&mut self, message: Message) -> io::Result<()> {
        self.0.set_write_timeout(Some(self.left()?))?;
        self.0.write_all(&message.0)
    }

    pub(super) fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    pub(super) fn string(&mut self, longest: usize) -> io::Result<Vec<u8>> {
        let length = u64::from_ne_bytes(self.array()?);
        if length > longest as u64 {
            let text = format!("a field of {length} bytes, where at most {longest} are allowed");
            return Err(io::Error::new(ErrorKind::InvalidData, text));
        }
        let mut bytes = vec![0; length as usize];
        self.read_exact(&mut bytes).map(|()| bytes)
    }

    fn left(&self) -> io::Result<Duration> {
        Some(self.1.left()).filter(|left| !left.is_zero()).ok_or(ErrorKind::TimedOut.into())
    }
}

impl Read for Wire<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(Some(self.left()?))?;
        self.0.read(bytes)
    }
}
