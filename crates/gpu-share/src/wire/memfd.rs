//! Files that live in memory, and go with their last descriptor or mapping.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};

use crate::{Error, Result};

/// The most that a list may take. That is half a million tensors with names of the usual length.
const MOST_BYTES: usize = 64 << 20;
const MAKE: &str = "make a file in memory";
const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

fn create() -> Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    Ok(memfd_create("gpu-share", flags).map_err(Error::io(MAKE))?.into())
}

/// A file that nobody can change.
pub(crate) fn holding(bytes: &[u8]) -> Result<OwnedFd> {
    if bytes.len() > MOST_BYTES {
        let why = format!("their list takes {} bytes, and may take {MOST_BYTES}", bytes.len());
        return Err(Error::BadEntry { name: "the tensors".to_owned(), why });
    }
    let mut file = create()?;
    file.write_all(bytes).map_err(Error::io(MAKE))?;
    fcntl_add_seals(&file, FIXED_SIZE | SealFlags::WRITE).map_err(Error::io(MAKE))?;
    Ok(file.into())
}

/// A file of zeros, to be mapped, whose size nobody can change.
pub(crate) fn zeros(bytes: usize) -> Result<OwnedFd> {
    let file = create()?;
    file.set_len(bytes as u64).map_err(Error::io(MAKE))?;
    fcntl_add_seals(&file, FIXED_SIZE).map_err(Error::io(MAKE))?;
    Ok(file.into())
}

/// The size of another process's file. Only a sealed file in memory is taken: a read of any other might
/// block, and a mapping of one that shrinks would fault.
pub(crate) fn sealed_size(file: &OwnedFd) -> Result<usize> {
    if !fcntl_get_seals(file).is_ok_and(|seals| seals.contains(FIXED_SIZE)) {
        return Err(Error::malformed("a descriptor is not that of a sealed file"));
    }
    let size = rustix::fs::fstat(file).map_err(Error::io("look at a file in memory"))?.st_size;
    Ok(size.try_into().unwrap_or(usize::MAX))
}

pub(crate) fn read(file: OwnedFd) -> Result<Vec<u8>> {
    let size = sealed_size(&file)?;
    if size > MOST_BYTES {
        return Err(Error::malformed(format!(
            "a list has {size} bytes, and may have {MOST_BYTES}"
        )));
    }
    let mut bytes = vec![0; size];
    // Not from the file's position, which every receiver shares.
    File::from(file).read_exact_at(&mut bytes, 0).map_err(Error::io("read a file in memory"))?;
    Ok(bytes)
}
