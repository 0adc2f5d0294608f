//! The blocks that this side of a channel owns.
//!
//! Each block has a buffer of its own, which orders its uses in this process. That buffer ends at a send,
//! and a receive makes a new one. A block that is dropped keeps its buffer for whoever takes it next.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use gpu_alloc::{AsView, AsViewMut, Buffer};
use gpu_core::internal::lock;

use crate::segment::Segment;
use crate::{CoreError, Element, Entry, Error, Layout, Result, Stream, View, ViewMut};

/// The blocks of one side. Their numbers count through all entries of the layout.
pub(super) struct Stock {
    pub(super) layout: Layout,
    lists: Mutex<Lists>,
    pub(super) segment: Arc<Segment>,
}

/// The number of a block, with its buffer unless it has never been used.
type Unused = (usize, Option<Box<Buffer<u8>>>);

struct Lists {
    /// Whether each block is this side's.
    held: Vec<bool>,
    /// For each entry, the held blocks that the program does not have, the longest unused first.
    free: Vec<VecDeque<Unused>>,
}

impl Stock {
    /// # Safety
    ///
    /// The layout must fit in the segment, which must be idle and have no other stock in this process.
    pub(super) unsafe fn new(segment: Arc<Segment>, layout: Layout, holds_all: bool) -> Arc<Self> {
        let free = layout.entries().iter().map(|entry| {
            let count = if holds_all { entry.blocks() } else { 0 };
            (entry.first_block..).take(count).map(|number| (number, None)).collect()
        });
        let lists = Lists { held: vec![holds_all; layout.blocks()], free: free.collect() };
        Arc::new(Self { layout, lists: Mutex::new(lists), segment })
    }

    pub(super) fn free(&self, name: &str) -> Result<usize> {
        let position = self.layout.position(name)?;
        Ok(lock(&self.lists).free[position].len())
    }

    pub(super) fn take(self: &Arc<Self>, name: &str, wanted: usize) -> Result<Vec<Block>> {
        let (position, mut lists) = (self.layout.position(name)?, lock(&self.lists));
        let free = lists.free[position].len();
        if wanted > free {
            return Err(Error::TooFewBlocks { name: name.to_owned(), wanted, free });
        }
        let taken = Vec::from_iter(lists.free[position].drain(..wanted));
        drop(lists);
        let home = self.segment.used_on(self.segment.home());
        // SAFETY: the block is held and off the list. Without a buffer, nothing has used it.
        taken
            .into_iter()
            .map(|(number, buffer)| unsafe { self.block(number, buffer, &home) })
            .collect()
    }

    /// Marks blocks that the other side has sent as held, unless any is unknown or held already.
    pub(super) fn admit(&self, numbers: &[usize]) -> Result<()> {
        let held = &mut lock(&self.lists).held;
        for (at, &number) in numbers.iter().enumerate() {
            if held.get(number) != Some(&false) {
                numbers[..at].iter().for_each(|&number| held[number] = false);
                return Err(Error::malformed(format!(
                    "block {number} was not the sender's to give"
                )));
            }
            held[number] = true;
        }
        Ok(())
    }

    pub(super) fn give_up(&self, numbers: &[usize]) {
        let held = &mut lock(&self.lists).held;
        numbers.iter().for_each(|&number| held[number] = false);
    }

    /// # Safety
    ///
    /// The block must be held, and have no other `Block` or buffer. Without `buffer`, its earlier uses must
    /// be ordered before the end of `user`, which must be from [`Segment::used_on`].
    pub(super) unsafe fn block(
        self: &Arc<Self>,
        number: usize,
        buffer: Option<Box<Buffer<u8>>>,
        user: &Arc<Stream>,
    ) -> Result<Block> {
        let position = self.layout.position_of_block(number);
        let entry = &self.layout.entries()[position];
        let bytes = entry.bytes() / entry.blocks();
        let offset = entry.offset + (number - entry.first_block) * bytes;
        // SAFETY: as the caller promises, and the layout fits in the segment.
        let new = || unsafe { self.segment.buffer(offset, bytes, user) }.map(Box::new);
        let (buffer, layout) = (Some(buffer.map_or_else(new, Ok)?), self.layout.clone());
        Ok(Block { buffer, number, position, layout, stock: Arc::downgrade(self) })
    }
}

/// A tensor of a channel, or one block of it, which this process owns until it sends it.
///
/// Its views are ordered among streams as any buffer's are. If it is dropped, it joins this side's free
/// blocks, with its bytes as they are. It stays valid when its channel has failed or been dropped.
///
/// ```compile_fail,E0499
/// # use gpu_share::*;
/// # fn f(channel: &Channel, mut blocks: Vec<Block>, stream: &Stream) -> Result<()> {
/// let mut view = blocks[0].view_mut::<f32>()?;
/// channel.send(&mut blocks, 0, stream)?;
/// view.fill_bytes(0, stream)?; // the other process owns it by now
/// # Ok(()) }
/// ```
pub struct Block {
    /// Gone only during a send or the drop. It is never lent as a `Buffer`, which could be swapped out.
    pub(super) buffer: Option<Box<Buffer<u8>>>,
    pub(super) number: usize,
    position: usize,
    layout: Layout,
    pub(super) stock: Weak<Stock>,
}

const SENT: CoreError = CoreError::CannotBorrow { what: "a block that has been sent" };

impl Block {
    /// The tensor that it is a block of.
    pub fn entry(&self) -> &Entry {
        &self.layout.entries()[self.position]
    }

    /// Which of that tensor's blocks it is. Both processes count alike.
    pub fn index(&self) -> usize {
        self.number - self.entry().first_block
    }

    /// Its elements, whose type must be `T`.
    pub fn view<T: Element>(&self) -> Result<View<'_, T>> {
        self.entry().expect::<T>()?;
        Ok(self.bytes()?.cast()?)
    }

    /// As [`view`](Self::view), for writing.
    pub fn view_mut<T: Element>(&mut self) -> Result<ViewMut<'_, T>> {
        self.entry().expect::<T>()?;
        Ok(self.bytes_mut()?.cast()?)
    }

    /// Its bytes, whatever its type.
    pub fn bytes(&self) -> Result<View<'_, u8>> {
        Ok(self.buffer.as_deref().ok_or(SENT)?.as_view())
    }

    /// As [`bytes`](Self::bytes), for writing.
    pub fn bytes_mut(&mut self) -> Result<ViewMut<'_, u8>> {
        Ok(self.buffer.as_deref_mut().ok_or(SENT)?.as_view_mut())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.buffer.is_some()
            && !gpu_core::sys::fork::is_child()
            && let Some(stock) = self.stock.upgrade()
        {
            lock(&stock.lists).free[self.position].push_back((self.number, self.buffer.take()));
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} of {:?})", self.index(), self.entry().name())
    }
}
