//! Copying runs of pages to and from the host copy, by the way that suits each piece of it.

use std::ops::Range;

use gpu_core::{Result, Stream};

use super::host_copy::{HostCopy, Part};
use super::staging::{Direction, Move, Staging};
use crate::vm::MappedPage;

/// Bytes of a page, and their place in the host copy.
#[derive(Clone)]
pub(super) struct Run {
    pub(super) in_page: u64,
    pub(super) on_host: Range<u64>,
}

/// A region's way between the device and the host.
pub(super) struct Link {
    /// Only the work of sleeps and wakes runs on it.
    pub(super) stream: Stream,
    /// Made by the first sleep that needs it, so that a wake never has to.
    staging: Option<Staging>,
}

impl Link {
    pub(super) fn new(stream: Stream) -> Self {
        Self { stream, staging: None }
    }

    /// Copies the runs of each page. Those on pinned pieces may still be queued when it returns.
    ///
    /// # Safety
    ///
    /// The pages must be mapped, and nothing else may use them or their runs of `host`. Whatever this
    /// returns, that must hold until the stream has been waited for.
    pub(super) unsafe fn copy<'a>(
        &mut self,
        pages: impl Iterator<Item = (&'a MappedPage, &'a Vec<Run>)>,
        host: &HostCopy,
        direction: Direction,
    ) -> Result<()> {
        let mut staged = Vec::new();
        for (page, runs) in pages {
            for run in runs {
                for Part { offset, address, len, pinned } in host.parts(run.on_host.clone()) {
                    let on_device = page.address() + run.in_page + offset;
                    let one = Move { on_device, on_host: address, len };
                    match pinned {
                        // SAFETY: as the caller promises.
                        true => unsafe { one.queue(direction, &self.stream) }?,
                        false => staged.push(one),
                    }
                }
            }
        }
        if staged.is_empty() {
            return Ok(());
        }
        let bytes = staged.iter().map(|one| one.len as u64).sum();
        let new = || Staging::new(self.stream.device(), bytes);
        let staging = match self.staging.take() {
            None => new()?,
            Some(old) if direction == Direction::ToDevice || old.is_enough_for(bytes) => old,
            // Fewer threads are only slower.
            Some(old) => new().unwrap_or(old),
        };
        let staging = self.staging.insert(staging);
        // SAFETY: as the caller promises.
        unsafe { staging.run(&staged, direction, &self.stream) }
    }
}
