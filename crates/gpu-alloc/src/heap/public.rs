//! The type through which programs use and inspect a heap.

use std::sync::Arc;

use gpu_core::{Error, Result};

use super::handle::HeapHandle;
use super::statistics::HeapStatistics;
use crate::memory::stands_for_memory;
use crate::{Kind, Memory, OnDevice, Snapshot};

/// The default allocator: one pool for all streams, that holds little more than is live.
///
/// A warm allocation or free takes constant time and calls no driver function. A stream reuses what
/// it freed at once, and another gets it once its work has run. Rather than make one stream wait for
/// another, the heap grows, while the device and the limit have room. When free memory is too
/// scattered for a request, the heap maps its pages a second time, side by side, rather than grow.
///
/// Dropping the last handle and buffer blocks until the work on its memory has run.
#[derive(Clone)]
pub struct Heap<K: Kind = OnDevice> {
    pub(super) memory: Memory<K>,
    pub(super) handle: Arc<HeapHandle>,
}

stands_for_memory!(Heap<K>);

impl<K: Kind> Heap<K> {
    /// Puts memory before time: the heap grows at most `percent` past its peak of live bytes, or
    /// 24 MiB if that is more. Beyond that it maps pages a second time, and makes one stream wait for
    /// another's memory, however much the device has free. With 2 it is as lean on a busy GPU as on
    /// an idle one, at the cost of overlap between streams.
    ///
    /// Without this call the slack starts at 2 and widens while mapping keeps costing time, and no
    /// stream waits while the device and the limit have room.
    pub fn set_slack(&self, percent: u32) -> Result<()> {
        self.handle.lock()?.slack.fix(percent);
        Ok(())
    }

    pub(crate) fn handle(&self) -> &Arc<HeapHandle> {
        &self.handle
    }

    /// Figures on its inner workings.
    pub fn heap_statistics(&self) -> Result<HeapStatistics> {
        self.handle.statistics()
    }

    /// Every block that it holds now, free or live.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.handle.snapshot()
    }
}

impl<K: Kind> Memory<K> {
    /// As [`Heap::heap_statistics`], for the heap under this chain of adaptors.
    pub fn heap_statistics(&self) -> Result<HeapStatistics> {
        self.find_heap()?.statistics()
    }

    /// As [`Heap::snapshot`], for the heap under this chain of adaptors.
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.find_heap()?.snapshot()
    }

    fn find_heap(&self) -> Result<&HeapHandle> {
        self.find().ok_or(Error::NotInChain { what: "heap" })
    }
}
