//! The description of a shared page, and the list of those who hold it.

use std::fmt;
use std::os::fd::OwnedFd;

use super::reader::{Reader, put_size, put_text};
use super::{Process, memfd};
use crate::segment::Segment;
use crate::{Device, Error, Layout, Result};

/// What a GPU is called in every process, whichever ordinal it has there. It prints as in `nvidia-smi -L`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Uuid(pub(super) [u8; 16]);

impl Uuid {
    /// Asks the driver. It makes no context.
    pub fn of(device: &Device) -> Result<Self> {
        Ok(Self(device.driver()?.device_uuid(device.ordinal())?))
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("GPU")?;
        self.0.iter().enumerate().try_for_each(|(at, byte)| {
            write!(f, "{}{byte:02x}", if [0, 4, 6, 8, 10].contains(&at) { "-" } else { "" })
        })
    }
}

/// All of `layout` lies within `page_bytes`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Manifest {
    pub(crate) gpu: Uuid,
    pub(crate) page_bytes: usize,
    pub(crate) layout: Layout,
}

impl Manifest {
    /// The manifest of `segment`, as a file to send.
    pub(crate) fn write(segment: &Segment, layout: &Layout) -> Result<OwnedFd> {
        let (gpu, page_bytes) = (Uuid::of(segment.device())?, segment.bytes());
        memfd::holding(&Self { gpu, page_bytes, layout: layout.clone() }.encode())
    }

    pub(crate) fn read(file: OwnedFd) -> Result<Self> {
        Self::decode(&memfd::read(file)?)
    }

    /// The one of `devices` that holds the page.
    pub(crate) fn device<'a>(&self, devices: &'a [Device]) -> Result<&'a Device> {
        for device in devices {
            if Uuid::of(device)? == self.gpu {
                return Ok(device);
            }
        }
        Err(Error::NoSuchGpu { uuid: self.gpu, offered: devices.len() })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = self.gpu.0.to_vec();
        put_size(&mut bytes, self.page_bytes);
        put_size(&mut bytes, self.layout.entries().len());
        for entry in self.layout.entries() {
            put_text(&mut bytes, entry.name());
            put_text(&mut bytes, entry.dtype());
            let sizes = [&[entry.shape().len()], entry.shape(), &[entry.bytes(), entry.blocks()]];
            sizes.concat().into_iter().for_each(|size| put_size(&mut bytes, size));
        }
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let (mut reader, mut layout) = (Reader(bytes), Layout::new());
        let (gpu, page_bytes) = (Uuid(reader.array()?), reader.size()?);
        reader.list(|reader| {
            let (name, dtype, shape) = (reader.text()?, reader.text()?, reader.list(Reader::size)?);
            let added = layout.push(name, dtype, &shape, reader.size()?, reader.size()?);
            added.map(drop).map_err(|error| Error::malformed(error.to_string()))
        })?;
        reader.end()?;
        let needed = layout.bytes().max(1);
        if needed > page_bytes {
            let what = format!("its tensors take {needed} bytes, and its page has {page_bytes}");
            return Err(Error::malformed(what));
        }
        Ok(Self { gpu, page_bytes, layout })
    }
}

pub(crate) fn encode_holders(holders: &[Process]) -> Vec<u8> {
    let mut bytes = Vec::new();
    put_size(&mut bytes, holders.len());
    for Process { id, user, program } in holders {
        bytes.extend([id.to_le_bytes(), user.to_le_bytes()].as_flattened());
        put_text(&mut bytes, program);
    }
    bytes
}

pub(crate) fn decode_holders(bytes: &[u8]) -> Result<Vec<Process>> {
    let mut reader = Reader(bytes);
    let holders = reader.list(|reader| {
        Ok(Process { id: reader.u32()?, user: reader.u32()?, program: reader.text()?.to_owned() })
    })?;
    reader.end().map(|()| holders)
}
