//! The handle through which programs allocate.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use gpu_core::internal::{AfterCaptures, Cache, RelaxedMode};
use gpu_core::sys::MemoryKind;
use gpu_core::{Device, Error, Result, Stream};

use crate::allocator::check_device;
use crate::buffer::Storage;
use crate::graph::PoolCount;
use crate::heap::{Account, HeapHandle, Terms};
use crate::region::Gate;
use crate::source::Outside;
use crate::{Allocator, Block, Buffer, Kind, OnDevice, Rejected, Request, Usage};

/// Any allocator of memory of kind `K`. Clones are the same allocator.
///
/// Every allocator and adaptor of this crate is one, or dereferences to one, so a function that
/// needs memory takes `&Memory`. It lives until its last handle and its last buffer have gone.
#[derive(Clone)]
pub struct Memory<K: Kind = OnDevice> {
    allocator: Arc<dyn Allocator>,
    /// The same allocator, if it is a heap or an account of one, for which buffers take a shorter way.
    account: Option<Account>,
    /// What `allocator` is made of, from the source outwards, as far back as adaptors lead.
    chain: Vec<Arc<dyn Any + Send + Sync>>,
    /// The source is a program's own allocator, or a cache over one.
    outside_source: bool,
    /// The bytes that graph pools have taken. Adaptors share the count of their upstream.
    pub(crate) in_graph_pools: Arc<PoolCount>,
    /// Set if the source is a region.
    pub(crate) gate: Option<Arc<Gate>>,
    /// Keeps the allocator past its last handle while another library is capturing.
    _last_handle: Arc<AfterCaptures<Arc<dyn Allocator>>>,
    kind: PhantomData<K>,
}

impl<K: Kind> Memory<K> {
    /// Wraps an allocator of your own. Fails if its memory is not of kind `K`.
    pub fn new(allocator: impl Allocator) -> Result<Self> {
        match allocator.kind() {
            found if found == K::KIND => {
                let inner = Arc::new(allocator);
                let checked = Self::of(Arc::new(Outside(inner.clone())));
                Ok(Self { outside_source: true, chain: vec![inner], ..checked })
            }
            found => Err(Error::WrongKind { expected: K::KIND, found }),
        }
    }

    /// The allocator must be of kind `K`.
    pub(crate) fn of(allocator: Arc<impl Allocator>) -> Self {
        Self {
            chain: vec![allocator.clone()],
            _last_handle: Arc::new(AfterCaptures::new(allocator.device(), allocator.clone())),
            allocator,
            account: None,
            outside_source: false,
            in_graph_pools: Arc::default(),
            gate: None,
            kind: PhantomData,
        }
    }

    /// As [`of`](Self::of), for an adaptor over `self`.
    pub(crate) fn adapted(&self, adaptor: Arc<impl Allocator>) -> Self {
        let mut adapted = Self { allocator: adaptor.clone(), account: None, ..self.clone() };
        adapted._last_handle = Arc::new(AfterCaptures::new(self.device(), adaptor.clone()));
        adapted.chain.push(adaptor);
        adapted
    }

    /// Notes that this cache takes its memory from `upstream`.
    pub(crate) fn fed_by(self, upstream: &Self) -> Self {
        Self { outside_source: upstream.outside_source, ..self }
    }

    /// Lets calls that find the device full trim `cache`, which keeps this allocator's memory. A
    /// program's own allocator is left out, since it may be the caller and hold a lock.
    pub(crate) fn list_cache(&self, cache: Weak<dyn Cache>) {
        if K::KIND == MemoryKind::Device && !self.outside_source {
            self.device().add_cache(cache);
        }
    }

    pub(crate) fn has_outside_source(&self) -> bool {
        self.outside_source
    }

    /// The outermost part of the chain that is a `T`.
    pub(crate) fn find<T: Any>(&self) -> Option<&T> {
        self.chain.iter().rev().find_map(|part| part.downcast_ref())
    }

    pub(crate) fn of_heap(heap: Arc<HeapHandle>) -> Self {
        Self { account: Some(Account::none(heap.clone())), ..Self::of(heap) }
    }

    /// This allocator under `terms`, if it is a heap or an account of one, and the heap has room for
    /// another account.
    pub(crate) fn with_account(&self, terms: Terms) -> Option<Self> {
        let account = self.account.as_ref()?.open(terms)?;
        Some(Self { account: Some(account.clone()), ..self.adapted(Arc::new(account)) })
    }

    pub(crate) fn account(&self) -> Option<&Account> {
        self.account.as_ref()
    }

    pub(crate) fn with_own_graph_count(self) -> Self {
        Self { in_graph_pools: PoolCount::share_of(self.in_graph_pools.clone()), ..self }
    }

    pub(crate) fn allocator(&self) -> Arc<dyn Allocator> {
        self.allocator.clone()
    }

    /// Allocates `len` elements, at home on `stream`. They hold whatever was there before.
    #[inline(always)]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Buffer<T, K>> {
        // Neither this request nor its error goes further. If one did, the buffer would be stored in
        // pieces, which stalls the processor at its drop.
        if let Some(request) = Request::fitting::<T>(len)
            && let Some(account) = &self.account
            && request.bytes() > 0
            && stream.as_capture().is_none()
            && let Some(allocated) = account.heap.allocate_warm(&request, stream, account.id)
        {
            // SAFETY: the heap has just allocated it on this stream.
            return Ok(Buffer::new(unsafe { Storage::from_heap(allocated, stream) }, len));
        }
        Ok(Buffer::new(self.storage::<T>(len, 1, stream)?, len))
    }

    /// As [`alloc`](Self::alloc), at a multiple of `align` bytes. Every buffer is aligned to 256.
    #[track_caller]
    pub fn alloc_aligned<T: Pod>(
        &self,
        len: usize,
        align: usize,
        stream: &Stream,
    ) -> Result<Buffer<T, K>> {
        Ok(Buffer::new(self.storage::<T>(len, align, stream)?, len))
    }

    /// Allocates `len` elements and queues their zeroing on `stream`.
    #[track_caller]
    pub fn zeroed<T: Pod>(&self, len: usize, stream: &Stream) -> Result<Buffer<T, K>> {
        let mut buffer = self.alloc(len, stream)?;
        buffer.fill_bytes(0, stream)?;
        Ok(buffer)
    }

    /// The device that the memory is on, or was obtained through.
    pub fn device(&self) -> &Device {
        self.allocator.device()
    }

    /// What it holds now.
    pub fn usage(&self) -> Result<Usage> {
        self.device().run_own_deferred();
        self.allocator.usage()
    }

    /// How many of its live bytes are in the pools of graphs, where no trim can reach them.
    pub fn in_graph_pools(&self) -> usize {
        self.in_graph_pools.get()
    }

    /// Returns all unused memory to the driver, and says how many bytes that was. It blocks until
    /// the work that last used that memory has run.
    pub fn trim(&self) -> Result<usize> {
        self.trim_by(usize::MAX)
    }

    /// As [`trim`](Self::trim), but stops once at least `bytes` have gone.
    pub fn trim_by(&self, bytes: usize) -> Result<usize> {
        let before = self.allocator.usage()?.held;
        self.device().run_all_deferred();
        let _relaxed = RelaxedMode::if_shared(self.device());
        self.allocator.release(bytes)?;
        Ok(before.saturating_sub(self.usage()?.held))
    }

    #[inline(never)]
    #[track_caller]
    fn storage<T>(&self, len: usize, align: usize, stream: &Stream) -> Result<Storage> {
        let request = self.vouch(Request::array::<T>(len)?.aligned(align)?);
        check_device(self.device(), K::KIND, stream)?;
        if request.bytes() == 0 {
            return Ok(Storage::internal(0, 0, stream, ()));
        }
        if let Some(capture) = stream.as_capture() {
            return crate::graph::allocate(capture, self, &request);
        }
        stream.watch();
        stream.run_deferred();
        match &self.account {
            Some(account) => {
                let allocated = account.heap.allocate_block(&request, stream, account.id)?;
                // SAFETY: the heap has just allocated it on this stream.
                Ok(unsafe { Storage::from_heap(allocated, stream) })
            }
            None => {
                let _permit = self.admit()?;
                let storage = Storage::from_allocator(self.allocator(), &request, stream)?;
                self.enrol(&storage).map(|()| storage)
            }
        }
    }
}

// SAFETY: every call goes to an allocator.
unsafe impl<K: Kind> Allocator for Memory<K> {
    fn device(&self) -> &Device {
        self.allocator.device()
    }

    fn kind(&self) -> MemoryKind {
        K::KIND
    }

    fn allocate(&self, request: &Request, stream: &Stream) -> Result<Block> {
        self.allocator.allocate(request, stream)
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) -> Result<(), Rejected> {
        // SAFETY: as the caller promises.
        unsafe { self.allocator.deallocate(block, stream) }
    }

    fn release(&self, bytes: usize) -> Result<()> {
        self.allocator.release(bytes)
    }

    fn usage(&self) -> Result<Usage> {
        self.allocator.usage()
    }
}

impl<K: Kind> From<&Self> for Memory<K> {
    fn from(memory: &Self) -> Self {
        memory.clone()
    }
}

impl<K: Kind> fmt::Debug for Memory<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({}, {:?})", K::KIND, self.device())
    }
}

/// Makes a type with a `memory` field stand in for that `Memory`.
macro_rules! stands_for_memory {
    ($name:ident $(<$kind:ident>)?) => {
        impl$(<$kind: $crate::Kind>)? std::ops::Deref for $name$(<$kind>)? {
            type Target = $crate::Memory$(<$kind>)?;

            #[inline]
            fn deref(&self) -> &Self::Target {
                &self.memory
            }
        }

        impl$(<$kind: $crate::Kind>)? From<$name$(<$kind>)?> for $crate::Memory$(<$kind>)? {
            fn from(allocator: $name$(<$kind>)?) -> Self {
                allocator.memory
            }
        }

        impl$(<$kind: $crate::Kind>)? From<&$name$(<$kind>)?> for $crate::Memory$(<$kind>)? {
            fn from(allocator: &$name$(<$kind>)?) -> Self {
                allocator.memory.clone()
            }
        }

        impl$(<$kind: $crate::Kind>)? std::fmt::Debug for $name$(<$kind>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_tuple(stringify!($name)).field(&self.memory).finish()
            }
        }
    };
}
pub(crate) use stands_for_memory;
