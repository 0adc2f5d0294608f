//! Where a buffer's memory came from.

use std::any::Any;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use gpu_core::Stream;

use crate::heap::HeapRef;
use crate::{Allocator, Guard};

/// Who takes the memory back.
///
/// Its fields are whole words. With a smaller one, a warm allocation would copy it in slow pieces.
pub(super) enum Owner {
    Heap(HeapRef),
    Allocator(Arc<dyn Allocator>),
    /// Whatever keeps part of one of this crate's blocks alive, such as a graph's pool.
    Internal(#[allow(dead_code, reason = "held for its drop")] Box<dyn Any + Send + Sync>),
    /// Whatever keeps another library's memory alive.
    Borrowed(#[allow(dead_code, reason = "held for its drop")] Box<dyn Any + Send + Sync>),
    /// Whatever keeps the memory alive, sees each use, and orders the next owner behind them.
    Guarded(Arc<dyn Guard>),
    /// Nothing: the memory is borrowed for the length of a call.
    Caller,
    /// The memory has been freed or leaked.
    Gone,
}

/// The owner of a block, and the stream that it was allocated on.
///
/// A heap keeps itself and that stream alive while its block is out, so neither handle is counted
/// here: four atomic operations would double the cost of allocating and freeing. With any other owner
/// both are counted.
///
/// Dropping it leaks them, which keeps the memory valid. Only [`release`](Self::release) lets go.
pub(super) struct Origin {
    owner: ManuallyDrop<Owner>,
    stream: ManuallyDrop<Stream>,
}

impl Origin {
    /// # Safety
    ///
    /// `heap` must have just given out a block on `stream`, and [`stream`](Self::stream) may be
    /// called only until that block goes back.
    #[inline(always)]
    pub(super) unsafe fn of_heap(heap: HeapRef, stream: &Stream) -> Self {
        // SAFETY: the copy is never dropped, and is used only while the block is out, for which
        // time the heap holds a counted handle to the same stream.
        let stream = ManuallyDrop::new(unsafe { std::ptr::read(stream) });
        Self { owner: ManuallyDrop::new(Owner::Heap(heap)), stream }
    }

    /// For any owner but a heap.
    pub(super) fn counted(owner: Owner, stream: &Stream) -> Self {
        Self { owner: ManuallyDrop::new(owner), stream: ManuallyDrop::new(stream.clone()) }
    }

    #[inline(always)]
    pub(super) fn owner(&self) -> &Owner {
        &self.owner
    }

    #[inline(always)]
    pub(super) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Whether the owner takes the memory back in the order of `stream` as well as of its own.
    pub(super) fn takes_back_on(&self, stream: &Stream) -> bool {
        matches!(*self.owner, Owner::Heap(_) | Owner::Allocator(_))
            && stream.device() == self.stream.device()
    }

    /// Moves everything out, and leaves the owner [`Gone`](Owner::Gone).
    ///
    /// # Safety
    ///
    /// [`stream`](Self::stream) must not be called on `self` afterwards.
    #[inline(always)]
    pub(super) unsafe fn take(&mut self) -> Self {
        let owner = mem::replace(&mut self.owner, ManuallyDrop::new(Owner::Gone));
        // SAFETY: the original is neither used nor dropped again, so this is a move.
        Self { owner, stream: unsafe { std::ptr::read(&self.stream) } }
    }

    /// Drops the handles that are counted.
    pub(super) fn release(self) {
        let owner = ManuallyDrop::into_inner(self.owner);
        // A cache's drop frees what it keeps on every stream that it has served, and another library's
        // owner may do anything. Either could invalidate that library's capture.
        let may_call_the_driver = match &owner {
            Owner::Heap(_) | Owner::Gone => return,
            Owner::Allocator(allocator) => Arc::strong_count(allocator) == 1,
            Owner::Borrowed(_) => true,
            Owner::Internal(_) | Owner::Guarded(_) | Owner::Caller => false,
        };
        if may_call_the_driver {
            self.stream.device().after_foreign_captures(move || drop(owner));
        } else {
            drop(owner);
        }
        drop(ManuallyDrop::into_inner(self.stream));
    }
}
