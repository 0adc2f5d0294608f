//! Exported pages.
//!
//! A descriptor must be a real one, so that it can go through a socket, and it must keep its page alive
//! until its last copy is closed. So it is the writing end of a pipe. The pipe's inode names the page, and
//! the reading end, which stays here, hangs up when no copy is left.

use std::fs::File;
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use gpu_sys::{PageOptions, RawPage, Status};

use super::{GRANULARITY, Page};
use crate::ledger::Resource;
use crate::state::{Outcome, State, require};

pub(super) struct Export {
    reader: PipeReader,
    file: (u64, u64),
    device: u32,
    bytes: u64,
    physical: u64,
}

impl Export {
    fn is_closed(&self) -> bool {
        let mut pipe = libc::pollfd { fd: self.reader.as_raw_fd(), events: 0, revents: 0 };
        // SAFETY: the pointer is to one local.
        unsafe { libc::poll(&mut pipe, 1, 0) };
        pipe.revents & libc::POLLHUP != 0
    }
}

/// The device and the inode of an open file.
fn identity(descriptor: BorrowedFd<'_>) -> io::Result<(u64, u64)> {
    let file = File::from(descriptor.try_clone_to_owned()?).metadata()?;
    Ok((file.dev(), file.ino()))
}

impl State {
    pub(crate) fn page_export(&mut self, handle: RawPage) -> Outcome<OwnedFd> {
        let &Page { device, bytes, physical, .. } = self.page(handle)?;
        let holders = self.memory.holders.get_mut(&physical).ok_or(Status::INVALID_VALUE)?;
        let (reader, writer) = io::pipe().map_err(|_| Status::OPERATING_SYSTEM)?;
        let file = identity(writer.as_fd()).map_err(|_| Status::OPERATING_SYSTEM)?;
        *holders += 1;
        self.memory.exports.push(Export { reader, file, device, bytes, physical });
        Ok(writer.into())
    }

    pub(crate) fn page_import(&mut self, device: u32, from: BorrowedFd<'_>) -> Outcome<RawPage> {
        self.require_paging(device, PageOptions::exportable())?;
        let file = identity(from).map_err(|_| Status::OPERATING_SYSTEM)?;
        let export = self.memory.exports.iter().find(|export| export.file == file);
        let &Export { device: exporter, bytes, physical, .. } =
            export.ok_or(Status::INVALID_VALUE)?;
        require(self.gpu(exporter) == self.gpu(device), Status::INVALID_DEVICE)?;
        let handle = RawPage(self.memory.fresh(GRANULARITY, GRANULARITY)?);
        self.memory.pages.insert(handle, Page::imported(device, bytes, physical));
        *self.memory.holders.entry(physical).or_default() += 1;
        self.opened(Resource::Page(handle), device, bytes);
        Ok(handle)
    }

    pub(crate) fn release_closed_exports(&mut self) {
        let closed: Vec<_> = self.memory.exports.extract_if(.., |one| one.is_closed()).collect();
        for Export { device, bytes, physical, .. } in closed {
            self.let_go(device, physical, bytes);
        }
    }
}
