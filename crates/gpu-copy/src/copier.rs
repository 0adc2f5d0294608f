//! The settings of copies.

use std::sync::{Arc, LazyLock, Mutex};
use std::thread;

use gpu_alloc::ENOUGH_THREADS;
use gpu_core::internal::lock;
use gpu_core::{Device, Stream};

use crate::queue::Queue;
use crate::staging::{CopyThreads, Ring};
use crate::transfer::Progress;
use crate::{Result, Transfer};

const RING_BYTES: usize = 64 << 20;

/// Makes copies, with a label and settings. Clones share threads and staging memory.
///
/// The functions of this crate use [`Copier::new`]; each is a method here too.
///
/// ```
/// use gpu_copy::Copier;
///
/// let copier = Copier::builder().threads(4).ring_bytes(16 << 20).build();
/// let error = copier.labelled("logits").copy_host(&[1u8, 2, 3], &mut [0; 2]).unwrap_err();
/// assert_eq!(error.to_string(), "logits: the source has 3 elements and the destination has 2");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Copier {
    /// With none, the process's threads and each device's own ring serve.
    own: Option<Arc<Own>>,
    label: Option<Arc<str>>,
    pub(crate) ordered: bool,
}

#[derive(Debug)]
struct Own {
    threads: CopyThreads,
    ring_bytes: usize,
    rings: Mutex<Vec<Arc<Ring>>>,
}

impl Copier {
    /// The default copier. All of these share one set of threads, and one ring for each device,
    /// which is freed with the last handle to that device.
    pub const fn new() -> Self {
        Self { own: None, label: None, ordered: false }
    }

    /// Starts a copier with threads and staging memory of its own, which end with its last clone.
    pub fn builder() -> Builder {
        Builder { threads: default_threads(), ring_bytes: RING_BYTES }
    }

    /// The same copier, with `label` in its errors and trace spans.
    #[must_use]
    pub fn labelled(&self, label: impl Into<Arc<str>>) -> Self {
        Self { label: Some(label.into()), ..self.clone() }
    }

    /// The same copier, with host-to-host copies made after the stream's earlier work rather than
    /// at once. Between pinned buffers they are queued; with pageable memory the call blocks.
    #[must_use]
    pub fn in_stream_order(&self) -> Self {
        Self { ordered: true, ..self.clone() }
    }

    /// The pinned memory that it now holds for staging copies of `device`.
    pub fn staging_bytes(&self, device: &Device) -> Result<usize> {
        Ok(self.ring(device)?.held())
    }

    pub(crate) fn threads(&self) -> &CopyThreads {
        static SHARED: LazyLock<CopyThreads> =
            LazyLock::new(|| CopyThreads::new(default_threads()));
        self.own.as_ref().map_or_else(|| &*SHARED, |own| &own.threads)
    }

    pub(crate) fn ring(&self, device: &Device) -> Result<Arc<Ring>> {
        let Some(own) = &self.own else {
            return Ok(device.attached(|device| Ring::new(device, RING_BYTES, default_threads()))?);
        };
        gpu_core::internal::not_forked()?;
        let mut rings = lock(&own.rings);
        Ok(rings.iter().find(|ring| ring.device() == device).cloned().unwrap_or_else(|| {
            let ring = Arc::new(Ring::new(device.clone(), own.ring_bytes, own.threads.count()));
            rings.push(ring.clone());
            ring
        }))
    }

    pub(crate) fn queue<'a>(&'a self, stream: &'a Stream) -> Result<Queue<'a>> {
        Queue::new(self, stream)
    }

    /// The frame of every public call: its span, and its label on what comes out.
    pub(crate) fn call<T>(
        &self,
        name: &'static str,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let _span = tracing::debug_span!("copy", name, label = self.label.as_deref()).entered();
        let _queuing = gpu_core::internal::Queuing::begin();
        body().map_err(|error| error.with_label(self.label.as_ref()))
    }

    /// As [`call`](Self::call), for one that gives a transfer.
    pub(crate) fn transfer(
        &self,
        name: &'static str,
        body: impl FnOnce() -> Result<Progress>,
    ) -> Result<Transfer> {
        Ok(Transfer::new(self.call(name, body)?, self.label.clone()))
    }
}

/// Makes a [`Copier`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    threads: usize,
    ring_bytes: usize,
}

impl Builder {
    /// How many threads share one large copy, the caller among them; so 0 and 1 start none. The
    /// default is three quarters of the cores, up to 12, and at most 256 are used.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: threads.clamp(1, 256), ..self }
    }

    /// The most pinned memory to stage through, for each device. It is taken as needed. The default
    /// is 64 MiB. Below 4 KiB none is used, and large copies of pageable memory block.
    pub fn ring_bytes(self, ring_bytes: usize) -> Self {
        Self { ring_bytes, ..self }
    }

    /// Makes the copier. It starts no thread and takes no memory until a copy needs them.
    pub fn build(self) -> Copier {
        let (threads, rings) = (CopyThreads::new(self.threads), Mutex::default());
        let own = Own { threads, ring_bytes: self.ring_bytes, rings };
        Copier { own: Some(Arc::new(own)), ..Copier::new() }
    }
}

fn default_threads() -> usize {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    (cores * 3).div_ceil(4).min(ENOUGH_THREADS)
}
