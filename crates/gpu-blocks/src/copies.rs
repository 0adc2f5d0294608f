//! Copying all the blocks of a lease at once.
//!
//! Each copy is one batch, whose parts are the blocks within the buffer of the whole pool. A batch touches only
//! its parts, with one exception: between two ends on the host it takes each end as a slice, which here would
//! cover other leases' blocks. Those copies, and the ones to and from files, go through views of single blocks.
#![forbid(unsafe_code)]

use std::fs::File;

use gpu_alloc::{Kind, MemoryKind, Pod};
use gpu_copy::{Batch, Destination, Part, ReadBatch, Source, Transfer, WriteBatch, copy_batch};
use gpu_core::Stream;

use crate::{Error, Lease, Result};

/// Each of these marks where it ends, so that the blocks' next users wait for no later work on `stream`. That
/// is why even a source is borrowed exclusively.
impl<T: Pod, K: Kind> Lease<T, K> {
    /// Copies each block to the one at the same position of `to`, which may be of any pool.
    pub fn copy_to<L: Kind>(&mut self, to: &mut Lease<T, L>, stream: &Stream) -> Result<Transfer> {
        if self.block_len() != to.block_len() {
            return Err(Error::BlockLengthMismatch { from: self.block_len(), to: to.block_len() });
        }
        same_length(self.total_len(), to.total_len())?;
        let transfer = if (K::KIND, L::KIND) == (MemoryKind::Pinned, MemoryKind::Pinned) {
            let (sources, mut targets, mut batch) =
                (self.views()?, to.views_mut()?, Batch::new(stream));
            for (from, to) in sources.iter().zip(&mut targets) {
                batch.add(from, to)?;
            }
            batch.run()?
        } else {
            let parts = self.parts(self.starts(), to.starts());
            copy_batch(&self.whole, &mut to.whole, &parts, stream)?
        };
        self.was_read_on(stream)?;
        to.was_written_on(stream).map(|()| transfer)
    }

    /// Copies the blocks to `to`, side by side. It must have as many elements as they do.
    pub fn gather(
        &mut self,
        to: &mut (impl Destination<T> + ?Sized),
        stream: &Stream,
    ) -> Result<Transfer> {
        same_length(self.total_len(), to.elements())?;
        let mut transfer = Transfer::done();
        if K::KIND == MemoryKind::Pinned && to.input()?.is_on_host() {
            for (position, part) in
                self.parts(std::iter::repeat(0), self.packed()).iter().enumerate()
            {
                transfer = copy_batch(&self.view(position)?, to, &[*part], stream)?;
            }
        } else {
            transfer =
                copy_batch(&self.whole, to, &self.parts(self.starts(), self.packed()), stream)?;
        }
        self.was_read_on(stream).map(|()| transfer)
    }

    /// The reverse of [`gather`](Self::gather).
    pub fn scatter(
        &mut self,
        from: &(impl Source<T> + ?Sized),
        stream: &Stream,
    ) -> Result<Transfer> {
        same_length(from.elements(), self.total_len())?;
        let mut transfer = Transfer::done();
        if K::KIND == MemoryKind::Pinned && from.input()?.is_on_host() {
            for (position, part) in
                self.parts(self.packed(), std::iter::repeat(0)).iter().enumerate()
            {
                transfer = copy_batch(from, &mut self.view_mut(position)?, &[*part], stream)?;
            }
        } else {
            let parts = self.parts(self.packed(), self.starts());
            transfer = copy_batch(from, &mut self.whole, &parts, stream)?;
        }
        self.was_written_on(stream).map(|()| transfer)
    }

    /// Writes the blocks to `file`, side by side from byte `offset`, as [`gpu_copy::write_file`] does. For any
    /// other layout, add their [views](Self::views) to a [`WriteBatch`].
    pub fn write_file(&mut self, file: &File, offset: u64, stream: &Stream) -> Result<()> {
        let (views, mut batch) = (self.views()?, WriteBatch::new(file));
        for (view, offset) in views.iter().zip(self.in_file(offset)) {
            batch.add(view, offset)?;
        }
        batch.run(stream, |_| ())?;
        self.was_read_on(stream)
    }

    /// The reverse of [`write_file`](Self::write_file).
    pub fn read_file(&mut self, file: &File, offset: u64, stream: &Stream) -> Result<Transfer> {
        let offsets = self.in_file(offset);
        let (mut views, mut batch) = (self.views_mut()?, ReadBatch::new(file));
        for (view, offset) in views.iter_mut().zip(offsets) {
            batch.add(offset, view)?;
        }
        let transfer = batch.run(stream, |_| ())?;
        self.was_written_on(stream).map(|()| transfer)
    }

    /// No hand-off, which would make the stream that wrote the blocks wait for this copy.
    fn was_read_on(&mut self, stream: &Stream) -> Result<()> {
        if stream.as_capture().is_some() { Ok(()) } else { self.mark_ends() }
    }

    fn was_written_on(&mut self, stream: &Stream) -> Result<()> {
        if stream.as_capture().is_some() { Ok(()) } else { self.hand_off() }
    }

    fn total_len(&self) -> usize {
        self.blocks().len() * self.block_len()
    }

    /// One part for each block.
    fn parts(
        &self,
        from: impl Iterator<Item = usize>,
        to: impl Iterator<Item = usize>,
    ) -> Vec<Part> {
        from.zip(to).map(|(from, to)| Part { from, to, len: self.block_len() }).collect()
    }

    /// Where each block starts in its pool.
    fn starts(&self) -> impl Iterator<Item = usize> {
        self.blocks().iter().map(|&block| block as usize * self.block_len())
    }

    /// Where each block starts when they lie side by side.
    fn packed(&self) -> impl Iterator<Item = usize> + use<T, K> {
        (0..self.total_len()).step_by(self.block_len())
    }

    /// Likewise in bytes, from `offset`. One that is too large for a file is refused by the batch.
    fn in_file(&self, offset: u64) -> impl Iterator<Item = u64> + use<T, K> {
        self.packed().map(move |start| offset.saturating_add((start * size_of::<T>()) as u64))
    }
}

fn same_length(from: usize, to: usize) -> Result<()> {
    if from == to { Ok(()) } else { Err(gpu_copy::Error::LengthMismatch { from, to }.into()) }
}
