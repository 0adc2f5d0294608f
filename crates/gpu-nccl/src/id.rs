//! The id that ranks share to find each other.

use std::fmt;
use std::str::FromStr;

use gpu_core::Device;
use gpu_sys::nccl::RawUniqueId;

use crate::{Error, Result};

/// What one rank makes and every rank needs, to form one communicator. It serves once, and its
/// maker's process must live until all have joined.
///
/// Its bytes are an `ncclUniqueId`, so any NCCL binding takes them. As text it is hexadecimal.
/// Whoever has it can join, so `Debug` does not show it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId(RawUniqueId);

impl UniqueId {
    /// A fresh id, from the NCCL that serves `device`.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self(device.driver()?.collectives()?.unique_id()?))
    }

    /// The id with these 128 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = Error::Invalid { reason: "a unique id is 128 bytes" };
        bytes.try_into().map(Self).map_err(|_| invalid)
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8; 128] {
        &self.0
    }

    /// A short name that is the same on every rank.
    pub(crate) fn fingerprint(&self) -> String {
        fingerprint(&self.0)
    }
}

/// FNV-1a. Ranks may be built by different compilers, which rules out the standard hasher.
pub(crate) fn fingerprint(bytes: &[u8]) -> String {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", bytes.iter().fold(0xcbf2_9ce4_8422_2325, step))
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: Option<Vec<_>> = text.trim().chars().map(|digit| digit.to_digit(16)).collect();
        let digits = digits.filter(|digits| digits.len() == 256);
        let digits =
            digits.ok_or(Error::Invalid { reason: "a unique id is 256 hexadecimal digits" })?;
        Ok(Self(std::array::from_fn(|at| (digits[2 * at] << 4 | digits[2 * at + 1]) as u8)))
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId({})", self.fingerprint())
    }
}

impl serde::Serialize for UniqueId {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for UniqueId {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}
