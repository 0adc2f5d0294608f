//! The header of one file: eight bytes that give its length, and then that much JSON.
//!
//! `safetensors` reads a header only out of the whole file in memory, and does not say which offsets
//! are wrong. So its type for an entry is parsed here, and the same rules are checked with the numbers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use safetensors::tensor::TensorInfo;

use crate::json::{self, Members};
use crate::{Dtype, Error, Fault, Result};

/// The format's own limit.
pub(crate) const MOST_HEADER_BYTES: u64 = 100_000_000;

/// The bytes that give the header's length.
pub(crate) const PREFIX: usize = 8;

/// A tensor of a [`Checkpoint`](crate::Checkpoint), as its header describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: usize,
    /// From the start of its file.
    pub(crate) offset: u64,
    /// Which of the checkpoint's files that is.
    pub(crate) shard: usize,
}

impl Entry {
    /// Its name, which may hold any characters.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its length in each dimension. The last is contiguous.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// The size of a tensor, unless it overflows or ends within a byte.
pub(crate) fn size_of_tensor(dtype: Dtype, shape: &[usize]) -> Option<usize> {
    let elements = shape.iter().copied().try_fold(1, usize::checked_mul)?;
    let bits = elements.checked_mul(dtype.bitsize())?;
    bits.is_multiple_of(8).then_some(bits / 8)
}

pub(crate) struct Header {
    /// In the order of the file.
    pub(crate) entries: Vec<Entry>,
    pub(crate) metadata: BTreeMap<String, String>,
}

impl Header {
    /// Opens `path`, and reads and checks its header.
    pub(crate) fn open(path: &Path) -> Result<(File, Self)> {
        let (file, file_bytes) = open_regular(path).map_err(Error::io(path))?;
        let read = |bytes: u64, start: u64| {
            let found = read_next(&file, bytes).map_err(Error::io(path))?;
            let (needed, file_bytes) = (start + bytes, start + found.len() as u64);
            let cut = || Error::invalid(path)(Fault::CutHeader { needed, file_bytes });
            if file_bytes == needed { Ok(found) } else { Err(cut()) }
        };
        let length = header_length(&read(PREFIX as u64, 0)?, file_bytes);
        let text = read(length.map_err(Error::invalid(path))?, PREFIX as u64)?;
        let header = Self::parse(&text, file_bytes).map_err(Error::invalid(path))?;
        Ok((file, header))
    }

    fn parse(text: &[u8], file_bytes: u64) -> Result<Self, Fault> {
        let Members::<TensorInfo> { members, metadata } = json::parse(text)?;
        let mut members = Vec::from_iter(members);
        members.sort_by_key(|(_, info)| info.data_offsets);

        let data = (PREFIX + text.len()) as u64;
        let (mut entries, mut next) = (Vec::<Entry>::with_capacity(members.len()), data);
        for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in members {
            let needed = size_of_tensor(dtype, &shape);
            let bytes = end.checked_sub(start).filter(|&bytes| Some(bytes) == needed);
            let [start, end] = [start, end].map(|at| data.saturating_add(at as u64));
            let Some(bytes) = bytes else {
                return Err(Fault::WrongSize { tensor: name, start, end, needed });
            };
            if end > file_bytes {
                return Err(Fault::PastEnd { tensor: name, end, file_bytes });
            } else if let Some(last) = entries.last().filter(|_| start < next) {
                let first = last.name.clone();
                return Err(Fault::Overlap { first, second: name, offset: start });
            } else if start > next {
                return Err(Fault::Unused { offset: next, bytes: start - next });
            }
            entries.push(Entry { name, dtype, shape, bytes, offset: start, shard: 0 });
            next = end;
        }
        if next < file_bytes {
            return Err(Fault::Unused { offset: next, bytes: file_bytes - next });
        }
        Ok(Self { entries, metadata })
    }
}

/// The length that `prefix` gives, if the file can hold it.
fn header_length(prefix: &[u8], file_bytes: u64) -> Result<u64, Fault> {
    let bytes = prefix.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
    match bytes.saturating_add(PREFIX as u64) {
        _ if prefix == b"version " => Err(Fault::LfsPointer),
        _ if bytes > MOST_HEADER_BYTES => {
            Err(other_format(prefix).unwrap_or(Fault::TooLarge { bytes }))
        }
        needed if needed > file_bytes => Err(Fault::CutHeader { needed, file_bytes }),
        _ => Ok(bytes),
    }
}

/// Recognises the other files that models come in by their first bytes.
fn other_format(prefix: &[u8]) -> Option<Fault> {
    let format = match prefix {
        [b'G', b'G', b'U', b'F', ..] => "GGUF",
        [b'P', b'K', 3, 4, ..] => "a zip archive, as `torch.save` writes",
        [0x80, 2..=5, ..] => "a Python pickle",
        _ => return None,
    };
    Some(Fault::OtherFormat { format })
}

/// Opens a file and gives its length. Anything else is refused unopened, since a pipe would block.
pub(crate) fn open_regular(path: &Path) -> io::Result<(File, u64)> {
    if !path.metadata()?.is_file() {
        return Err(not_regular());
    }
    let file = File::open(path)?;
    let bytes = file.metadata()?.len();
    Ok((file, bytes))
}

pub(crate) fn not_regular() -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")
}

/// The next `bytes` of `file`, or as many as it has.
pub(crate) fn read_next(file: &File, bytes: u64) -> io::Result<Vec<u8>> {
    let mut found = Vec::new();
    found.try_reserve_exact(bytes as usize)?;
    file.take(bytes).read_to_end(&mut found)?;
    Ok(found)
}
