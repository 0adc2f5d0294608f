//! The list of what shared memory holds.
//!
//! Offsets follow from the order and the sizes of the entries, and are never sent. So no list that another
//! process gives us can make two entries overlap.

use std::collections::HashMap;
use std::sync::Arc;

use crate::{Element, Error, Result};

/// The alignment of each entry, which is that of PyTorch's allocations.
const ALIGN: usize = 512;
const LONGEST_NAME: usize = 4096;
const LONGEST_DTYPE: usize = 32;
const MOST_DIMENSIONS: usize = 64;
/// Far more than any GPU has, and far enough from overflow that offsets need no further check.
const MOST_BYTES: usize = isize::MAX as usize >> 8;
/// In all entries together. A channel's queues grow with this.
const MOST_BLOCKS: usize = 1 << 22;

/// One tensor of a [`Layout`]. Its address is a multiple of 512.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    name: String,
    dtype: String,
    shape: Vec<usize>,
    bytes: usize,
    blocks: usize,
    /// Where it starts in the layout's memory.
    pub(crate) offset: usize,
    /// The number of its first block, when those of the whole layout are counted in order.
    pub(crate) first_block: usize,
}

impl Entry {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements, as [`Element::DTYPE`] spells it.
    pub fn dtype(&self) -> &str {
        &self.dtype
    }

    /// Its length in each dimension. The last is contiguous.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The number of equal parts in which a channel hands it over.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// Fails unless its type, shape and size are those of elements of `T`.
    pub(crate) fn expect<T: Element>(&self) -> Result<()> {
        if self.dtype == T::DTYPE && bytes_of::<T>(&self.shape) == Some(self.bytes) {
            return Ok(());
        }
        let Self { name, dtype, shape, bytes, .. } = self.clone();
        Err(Error::WrongType { name, dtype, shape, bytes, asked: T::DTYPE })
    }
}

fn bytes_of<T>(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(size_of::<T>(), |bytes, &length| bytes.checked_mul(length))
}

/// The named tensors that one piece of shared memory holds, in order. Clones are cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout(Arc<List>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct List {
    entries: Vec<Entry>,
    by_name: HashMap<String, usize>,
}

impl Layout {
    /// An empty layout.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor, which a channel hands over whole.
    pub fn add<T: Element>(&mut self, name: &str, shape: &[usize]) -> Result<&mut Self> {
        self.add_bytes(name, T::DTYPE, shape, bytes_of::<T>(shape).unwrap_or(usize::MAX))
    }

    /// Adds a tensor of `blocks` times `block_shape`, which a channel hands over block by block. The
    /// blocks lie side by side with no gap.
    pub fn add_blocks<T: Element>(
        &mut self,
        name: &str,
        blocks: usize,
        block_shape: &[usize],
    ) -> Result<&mut Self> {
        let shape = [&[blocks], block_shape].concat();
        self.push(name, T::DTYPE, &shape, bytes_of::<T>(&shape).unwrap_or(usize::MAX), blocks)
    }

    /// As [`add`](Self::add), for a type that is known only by its name, as in a file's header.
    pub fn add_bytes(
        &mut self,
        name: &str,
        dtype: &str,
        shape: &[usize],
        bytes: usize,
    ) -> Result<&mut Self> {
        self.push(name, dtype, shape, bytes, 1)
    }

    /// Its entries, in the order in which they were added.
    pub fn entries(&self) -> &[Entry] {
        &self.0.entries
    }

    /// The entry called `name`.
    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.position(name).map(|at| &self.0.entries[at])
    }

    /// The size of all entries, with the gaps between them.
    pub fn bytes(&self) -> usize {
        self.entries().last().map_or(0, |last| last.offset + last.bytes)
    }

    pub(crate) fn position(&self, name: &str) -> Result<usize> {
        let found = self.0.by_name.get(name).copied();
        found.ok_or_else(|| Error::NoSuchTensor { name: name.to_owned() })
    }

    pub(crate) fn blocks(&self) -> usize {
        self.entries().last().map_or(0, |last| last.first_block + last.blocks)
    }

    /// The position of the entry that holds a block, which must be below [`blocks`](Self::blocks).
    pub(crate) fn position_of_block(&self, block: usize) -> usize {
        self.entries().partition_point(|entry| entry.first_block + entry.blocks <= block)
    }

    pub(crate) fn push(
        &mut self,
        name: &str,
        dtype: &str,
        shape: &[usize],
        bytes: usize,
        blocks: usize,
    ) -> Result<&mut Self> {
        let (offset, first_block) = (self.bytes().next_multiple_of(ALIGN), self.blocks());
        let why = if name.len() > LONGEST_NAME || dtype.len() > LONGEST_DTYPE {
            format!("a name may have {LONGEST_NAME} bytes, and a type's {LONGEST_DTYPE}")
        } else if self.0.by_name.contains_key(name) {
            "the name stands twice".to_owned()
        } else if shape.len() > MOST_DIMENSIONS {
            format!("it has {} dimensions, and may have {MOST_DIMENSIONS}", shape.len())
        } else if offset.saturating_add(bytes) > MOST_BYTES {
            format!("the shape {shape:?} takes the layout past {MOST_BYTES} bytes")
        } else if blocks == 0 || !bytes.is_multiple_of(blocks) {
            format!("{bytes} bytes do not make {blocks} equal blocks")
        } else if first_block.saturating_add(blocks) > MOST_BLOCKS {
            format!("{blocks} more blocks take the layout past {MOST_BLOCKS}")
        } else {
            let (name, dtype, shape) = (name.to_owned(), dtype.to_owned(), shape.to_vec());
            let list = Arc::make_mut(&mut self.0);
            list.by_name.insert(name.clone(), list.entries.len());
            list.entries.push(Entry { name, dtype, shape, bytes, blocks, offset, first_block });
            return Ok(self);
        };
        Err(Error::BadEntry { name: name.chars().take(LONGEST_NAME).collect(), why })
    }
}
