//! Choosing the simulated machine.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use gpu_sys::{Properties, Version};

use crate::memory::HOST_PAGES_SUPPORTED;
use crate::{Schedule, Sim};

/// An ability that some real machines lack. See [`Builder::without`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Capability {
    /// Reserving addresses and mapping pages.
    VirtualMemory,
    /// Stream-ordered pools.
    MemoryPools,
    /// Managed memory.
    ManagedMemory,
    /// One device using another's memory.
    PeerAccess,
    /// Every function that came after CUDA 12.0.
    NewerSymbols,
    /// Pages of host memory. They also need `VirtualMemory`, `NewerSymbols` and Linux.
    HostPages,
}

/// The choices that hold for a simulator's whole life.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) schedule: Schedule,
    pub(crate) checker: bool,
    pub(crate) call_sites: bool,
    pub(crate) unannotated_reuse: bool,
    pub(crate) blocking_host_frees: bool,
    pub(crate) patience: Duration,
    pub(crate) processes: u32,
    pub(crate) nccl: crate::nccl::NcclOptions,
    missing: Vec<Capability>,
}

impl Options {
    pub(crate) fn has(&self, capability: Capability) -> bool {
        !self.missing.contains(&capability)
    }

    pub(crate) fn has_host_pages(&self) -> bool {
        HOST_PAGES_SUPPORTED
            && self.has(Capability::HostPages)
            && self.has(Capability::NewerSymbols)
    }

    pub(crate) fn version(&self) -> Version {
        Version::new(if self.has(Capability::NewerSymbols) { 13 } else { 12 }, 0)
    }
}

type Configure<'a> = Box<dyn FnMut(u32, &mut Properties) + 'a>;

/// Makes a [`Sim`].
///
/// ```
/// use gpu_sim::{Capability, Driver, Schedule, Sim};
///
/// let sim = Sim::builder()
///     .devices(2)
///     .memory(16 << 30)
///     .configure(|ordinal, device| device.sm_count = 40 + ordinal)
///     .without(Capability::VirtualMemory)
///     .schedule(Schedule::Seeded(7))
///     .build();
/// assert_eq!(sim.properties(1)?.sm_count, 41);
/// # Ok::<(), gpu_sim::DriverError>(())
/// ```
#[must_use]
pub struct Builder<'a> {
    devices: u32,
    memory: usize,
    configure: Vec<Configure<'a>>,
    pub(crate) options: Options,
}

impl<'a> Builder<'a> {
    pub(crate) fn new() -> Self {
        let options = Options {
            schedule: Schedule::default(),
            checker: true,
            call_sites: true,
            unannotated_reuse: false,
            blocking_host_frees: false,
            patience: Duration::from_secs(10),
            processes: 1,
            nccl: Default::default(),
            missing: Vec::new(),
        };
        Self { devices: 1, memory: 80 << 30, configure: Vec::new(), options }
    }

    /// The number of devices. The default is 1.
    pub fn devices(mut self, count: u32) -> Self {
        self.devices = count;
        self
    }

    /// The number of processes that use the devices. The default is 1.
    ///
    /// Each process has ordinals of its own: with `n` devices, process `p` knows device `d` as
    /// `p * n + d`. Those share the device's memory and its UUID, and have a context each. See
    /// [`Sim::kill`].
    pub fn processes(mut self, count: u32) -> Self {
        self.options.processes = count.max(1);
        self
    }

    /// The bytes of each device. The default is 80 GiB; only what is written takes host memory.
    pub fn memory(mut self, bytes: usize) -> Self {
        self.memory = bytes;
        self
    }

    /// Edits each device's properties, after every other choice. The simulator obeys the memory
    /// size and the flags for managed memory, pools, virtual memory and pageable access.
    pub fn configure(mut self, edit: impl FnMut(u32, &mut Properties) + 'a) -> Self {
        self.configure.push(Box::new(edit));
        self
    }

    /// When queued work runs.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.options.schedule = schedule;
        self
    }

    /// Whether to check ordering and annotations; on by default. Invalid addresses and handles,
    /// and leaks of the driver's own resources, are reported either way.
    pub fn checker(mut self, on: bool) -> Self {
        self.options.checker = on;
        self
    }

    /// Whether the checker captures a backtrace for each operation, so that reports can name call
    /// sites; on by default. It is most of the checker's cost.
    pub fn call_sites(mut self, on: bool) -> Self {
        self.options.call_sites = on;
        self
    }

    /// Allows a block that was annotated as freed to be used with no new annotation, for programs
    /// that take both annotated and raw memory from one allocator. A use after free is then found
    /// only where it also races or overlaps a live block. Off by default.
    pub fn unannotated_reuse(mut self, allowed: bool) -> Self {
        self.options.unannotated_reuse = allowed;
        self
    }

    /// Makes freeing or unregistering pinned memory wait for all the queued work of the device, and
    /// meanwhile keep other threads from queuing more, as on CUDA. Host pages never do either. Off
    /// by default, since a test that frees while it holds a stream would wait for itself.
    pub fn blocking_host_frees(mut self, on: bool) -> Self {
        self.options.blocking_host_frees = on;
        self
    }

    /// How long a synchronize waits for a [`Hold`](crate::Hold) to be dropped before it is
    /// reported as a deadlock and breaks the context. The default is 10 seconds.
    pub fn patience(mut self, time: Duration) -> Self {
        self.options.patience = time;
        self
    }

    /// Leaves out an ability, as an older driver or a smaller device would.
    pub fn without(mut self, capability: Capability) -> Self {
        self.options.missing.push(capability);
        self
    }

    /// Makes the simulator. It starts no thread until there is work for one.
    pub fn build(mut self) -> Arc<Sim> {
        let mut devices = vec![self.properties(); self.devices as usize];
        for (ordinal, device) in (0..).zip(&mut devices) {
            self.configure.iter_mut().for_each(|edit| edit(ordinal, device));
        }
        let devices = (0..self.options.processes).flat_map(|_| devices.clone()).collect();
        Arc::new(Sim::start(self.options, devices))
    }

    fn properties(&self) -> Properties {
        let mut device = Properties::default();
        device.name = "Simulated H100".to_owned();
        device.compute_capability = (9, 0).into();
        device.driver_version = self.options.version();
        device.total_memory = self.memory;
        device.host_memory = crate::memory::HOST_BYTES as usize;
        device.sm_count = 132;
        device.warp_size = 32;
        device.max_threads_per_block = 1024;
        device.max_threads_per_sm = 2048;
        device.max_block = [1024, 1024, 64];
        device.max_grid = [i32::MAX as u32, 65535, 65535];
        device.shared_memory_per_block = 48 << 10;
        device.maps_host_memory = true;
        device.managed_memory = self.options.has(Capability::ManagedMemory);
        device.concurrent_managed_access = device.managed_memory;
        device.virtual_memory = self.options.has(Capability::VirtualMemory);
        device.memory_pools = self.options.has(Capability::MemoryPools);
        device
    }
}

impl fmt::Debug for Builder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("devices", &self.devices)
            .field("memory", &self.memory)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
