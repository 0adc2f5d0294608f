//! Kernels: closures that declare the memory they touch.

use std::cell::OnceCell;
use std::fmt;
use std::sync::Arc;

use gpu_sys::{Address, DriverResult, RawStream, Status};

use crate::call::Call;
use crate::engine::Engine;
use crate::execute::Body;
use crate::memory::{Extent, Reach};
use crate::range_map::Span;
use crate::state::State;
use crate::{Report, ReportKind, Sim};

/// Enough for any element type.
const ALIGNMENT: usize = 256;

/// A range that a kernel touches, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    pub(crate) address: Address,
    pub(crate) bytes: u64,
    pub(crate) reads: bool,
    pub(crate) writes: bool,
    /// The kernel may touch any part of the range, or none.
    claim: bool,
}

impl Access {
    /// The kernel reads the range, which must be initialised.
    pub const fn read(address: Address, bytes: usize) -> Self {
        Self { address, bytes: bytes as u64, reads: true, writes: false, claim: false }
    }

    /// The kernel writes the range, all of which then counts as initialised.
    pub const fn write(address: Address, bytes: usize) -> Self {
        Self { address, bytes: bytes as u64, reads: false, writes: true, claim: false }
    }

    /// The kernel reads and writes the range.
    pub const fn read_write(address: Address, bytes: usize) -> Self {
        Self { address, bytes: bytes as u64, reads: true, writes: true, claim: false }
    }

    /// It does not count as a read, so the range need not be initialised.
    pub(crate) fn claim(span: Span, writes: bool) -> Self {
        Self {
            address: span.start,
            bytes: span.end - span.start,
            reads: false,
            writes,
            claim: true,
        }
    }

    pub(crate) fn end(&self) -> Address {
        self.address.saturating_add(self.bytes)
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match (self.reads, self.writes) {
            (_, true) if self.claim => "may write",
            (_, false) if self.claim => "may read",
            (true, true) => "reads and writes",
            (true, false) => "reads",
            (false, _) => "writes",
        };
        write!(f, "{verb} {} bytes at {:#x}", self.bytes, self.address)
    }
}

/// A private copy of one access's bytes.
struct View {
    storage: Vec<u8>,
    start: usize,
    changed: bool,
}

/// The memory of a running kernel, by the index of each [`Access`] in its launch.
///
/// The kernel works on copies, each taken when first asked for and aligned to 256 bytes. Those that
/// it changed are stored when it returns, in order.
pub struct Kernel {
    engine: Arc<Engine>,
    device: u32,
    extents: Vec<Extent>,
    views: Vec<OnceCell<View>>,
    /// What was wrong with the first call of `reach` that was refused.
    pub(crate) trespass: Option<Report>,
}

impl Kernel {
    pub(crate) fn new(engine: Arc<Engine>, device: u32, extents: Vec<Extent>) -> Self {
        let views = extents.iter().map(|_| OnceCell::new()).collect();
        Self { engine, device, views, extents, trespass: None }
    }

    /// Adds an access that the kernel has found in a table, and gives its index. The plan must be
    /// [`reaching`](crate::Plan::reaching) the pool or the growable buffer that it lies in.
    ///
    /// It must lie in what the launch was given: the blocks that the pool or the lease held, or the elements
    /// that were committed, when this launch or replay was queued. Otherwise it gives a
    /// [`NotHeld`](ReportKind::NotHeld) report, reads zeros and writes nothing.
    pub fn reach(&mut self, access: Access) -> usize {
        let mut state = self.engine.lock();
        // The claims of one base are in address order, so one pass follows an access across several.
        let claims = self.extents.iter().map(|extent| extent.access);
        let claims = claims.filter(|it| it.claim && (it.writes || !access.writes));
        let claimed_to = claims
            .fold(access.address, |at, it| if it.address <= at { at.max(it.end()) } else { at });
        let extent = if state.checker.is_some() && claimed_to < access.end() {
            let summary = format!(
                "the kernel {access}, and no argument gave it that right at {claimed_to:#x}: the \
                 block had another holder, was not committed, or was given only to read"
            );
            self.trespass.get_or_insert(Report::new(ReportKind::NotHeld, summary));
            None
        } else {
            let reach = Reach::Kernel { device: self.device, pageable: false };
            let found = state.memory.translate(access, reach);
            found.inspect_err(|_| state.poison(self.device, Status::ILLEGAL_ADDRESS)).ok()
        };
        self.extents.push(extent.unwrap_or_else(|| Extent::nowhere(access)));
        self.views.push(OnceCell::new());
        self.extents.len() - 1
    }

    /// The bytes of an access.
    ///
    /// # Panics
    ///
    /// If the launch has no such access. Like any panic in a kernel, that fails the launch.
    pub fn bytes(&self, index: usize) -> &[u8] {
        let view = self.views[index].get_or_init(|| self.load(index));
        &view.storage[view.start..]
    }

    /// The bytes of an access that writes.
    ///
    /// # Panics
    ///
    /// If the launch has no such access, or declared it as a read.
    pub fn bytes_mut(&mut self, index: usize) -> &mut [u8] {
        assert!(self.extents[index].access.writes, "access {index} was declared as a read");
        self.bytes(index);
        self.views[index].get_mut().map_or(&mut [], |view| {
            view.changed = true;
            &mut view.storage[view.start..]
        })
    }

    fn load(&self, index: usize) -> View {
        let extent = &self.extents[index];
        let length = extent.access.bytes as usize;
        let mut storage = vec![0; length + ALIGNMENT];
        let start = storage.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        storage.truncate(start + length);
        let mut state = self.engine.lock();
        if state.may_touch(self.device, &self.extents) {
            state.memory.contents.read(extent, &mut storage[start..]);
        }
        View { storage, start, changed: false }
    }

    pub(crate) fn write_back(self, state: &mut State) {
        if !state.may_touch(self.device, &self.extents) {
            return;
        }
        for (extent, view) in self.extents.iter().zip(&self.views) {
            if let Some(view) = view.get().filter(|view| view.changed) {
                state.memory.contents.write(extent, &view.storage[view.start..]);
            }
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.extents.iter().map(|extent| extent.access)).finish()
    }
}

impl Sim {
    /// Enqueues `body` as a kernel that touches exactly `accesses`. `name` is for reports.
    ///
    /// The closure runs once, so a graph cannot capture it: use [`define_kernel`](Self::define_kernel).
    ///
    /// As on a real device, a bad kernel fails later: a panic breaks the context with
    /// `LAUNCH_FAILED`, and an address that the device cannot reach with `ILLEGAL_ADDRESS`.
    ///
    /// ```
    /// use gpu_sim::{Access, Driver, MemoryKind, RawStream, Sim};
    ///
    /// let (sim, stream) = (Sim::new(), RawStream::LEGACY);
    /// let memory = sim.allocate(0, MemoryKind::Device, 4)?;
    /// let mut result = [0u8; 4];
    /// // SAFETY: `result` is left alone until the synchronize.
    /// unsafe {
    ///     sim.launch(0, stream, "count", &[Access::write(memory, 4)], |kernel| {
    ///         kernel.bytes_mut(0).copy_from_slice(&[1, 2, 3, 4]);
    ///     })?;
    ///     sim.copy(0, result.as_mut_ptr() as u64, memory, 4, stream)?;
    ///     sim.stream_synchronize(0, stream)?;
    /// }
    /// assert_eq!(result, [1, 2, 3, 4]);
    /// # Ok::<(), gpu_sim::DriverError>(())
    /// ```
    ///
    /// # Safety
    ///
    /// Until the kernel has run, the host must not touch pinned or managed bytes that it writes,
    /// nor write those that it reads. On a device with pageable memory access the same holds for
    /// ordinary memory, which must also stay valid. Device memory needs no promise.
    pub unsafe fn launch(
        &self,
        device: u32,
        stream: RawStream,
        name: &str,
        accesses: &[Access],
        body: impl FnOnce(&mut Kernel) + Send + 'static,
    ) -> DriverResult<()> {
        // Borrowed by the call, so that a refused closure is dropped outside the lock.
        let mut body: Option<Body> = Some(Box::new(body));
        self.engine.call(Call::Launch, device, |state| {
            let stream = state.stream(device, stream)?;
            state.graphs.forbid(stream)?;
            if let Some(body) = body.take() {
                state.launch(stream, name, accesses, body);
            }
            Ok(())
        })
    }
}
