//! One GPU.

use std::any::Any;
use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use gpu_sys::{Annotation, ComputeCapability, Cuda, Driver, Properties, RawContext, fork};

use crate::attached::Attached;
use crate::gate::Gate;
use crate::internal::not_forked;
use crate::{Error, Result};

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

/// How many driver calls these crates have made on this thread. A test can compare two readings to
/// show that a path stays out of the driver.
#[inline]
pub fn driver_calls() -> u64 {
    CALLS.get()
}

/// The bytes of a device, as the driver counts them for all processes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// Not in use by anyone.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

/// One GPU. Handles to the same GPU compare equal, however they were opened.
///
/// Opening one is cheap: its context, which takes device memory, is made by the first call that
/// needs it.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    /// First, so that it goes before the driver.
    attached: Arc<Attached>,
    /// Shared even with the handles that do not see what is attached.
    gate: Arc<Gate>,
    driver: Arc<dyn Driver>,
    ordinal: u32,
    annotated: bool,
    properties: Properties,
}

impl Device {
    /// Opens a CUDA device.
    pub fn open(ordinal: u32) -> Result<Self> {
        Self::with_driver(cuda()?, ordinal)
    }

    /// Opens every CUDA device.
    pub fn all() -> Result<Vec<Self>> {
        Self::at_least((0, 0))
    }

    /// Opens the CUDA devices of compute capability `minimum` or later, such as `(8, 0)`.
    pub fn at_least(minimum: impl Into<ComputeCapability>) -> Result<Vec<Self>> {
        Self::list(cuda()?, minimum)
    }

    /// Opens a device of another driver, such as the simulator.
    pub fn with_driver(driver: Arc<dyn Driver>, ordinal: u32) -> Result<Self> {
        fork::watch();
        not_forked()?;
        let count = driver.device_count();
        if ordinal >= count {
            return Err(Error::NoSuchDevice { ordinal, count });
        }
        let properties = driver.properties(ordinal)?;
        tracing::debug!(driver = driver.name(), ordinal, name = properties.name, "opened a device");
        let annotated = driver.wants_annotations();
        let attached = Attached::of(&driver, Some(ordinal));
        let gate = attached.get_or_make(|| Gate::new(&driver));
        Ok(Self(Arc::new(Inner { attached, gate, driver, ordinal, annotated, properties })))
    }

    /// Opens the devices of `driver` that have compute capability `minimum` or later.
    pub fn list(
        driver: Arc<dyn Driver>,
        minimum: impl Into<ComputeCapability>,
    ) -> Result<Vec<Self>> {
        let minimum = minimum.into();
        let all =
            (0..driver.device_count()).map(|ordinal| Self::with_driver(driver.clone(), ordinal));
        let mut devices = all.collect::<Result<Vec<_>>>()?;
        devices.retain(|device| device.properties().compute_capability >= minimum);
        Ok(devices)
    }

    /// Opens another device of the same driver.
    #[doc(hidden)]
    pub fn sibling(&self, ordinal: u32) -> Result<Self> {
        Self::with_driver(self.0.driver.clone(), ordinal)
    }

    /// Its number among its driver's devices.
    #[inline]
    pub fn ordinal(&self) -> u32 {
        self.0.ordinal
    }

    /// What it is and can do.
    pub fn properties(&self) -> &Properties {
        &self.0.properties
    }

    /// The name of its driver: `cuda`, or `sim` for the simulator.
    pub fn backend(&self) -> &'static str {
        self.0.driver.name()
    }

    /// Its free and total memory.
    pub fn memory_info(&self) -> Result<MemoryInfo> {
        let (free, total) = self.driver()?.memory_info(self.ordinal())?;
        Ok(MemoryInfo { free, total })
    }

    /// Blocks until all of its streams are idle, other libraries' too. It is refused during a capture.
    pub fn synchronize(&self) -> Result<()> {
        let _span = tracing::trace_span!("synchronize", device = self.ordinal()).entered();
        let wait = || Ok(self.driver()?.synchronize(self.ordinal())?);
        self.unless_capturing("a wait for the whole device", wait)
    }

    /// Its primary context.
    pub fn raw_context(&self) -> Result<RawContext> {
        Ok(self.driver()?.context(self.ordinal())?)
    }

    /// Keeps the calling thread's queries and allocations from spoiling a graph capture that another
    /// library has begun in global mode. Call it at the start of a background thread.
    pub fn relax_thread(&self) -> Result<()> {
        Ok(self.driver()?.relax_thread(self.ordinal())?)
    }

    /// The driver, for one raw call, which [`driver_calls`] counts. Fails in a forked child.
    #[inline]
    pub fn driver(&self) -> Result<&dyn Driver> {
        not_forked()?;
        CALLS.set(CALLS.get() + 1);
        Ok(&*self.0.driver)
    }

    /// Tells a checking driver of something that it cannot see. On CUDA this costs one branch.
    #[inline(always)]
    pub fn annotate(&self, annotation: impl FnOnce() -> Annotation) {
        #[cold]
        #[inline(never)]
        fn tell(device: &Device, annotation: Annotation) {
            if !fork::is_child() {
                device.0.driver.annotate(annotation);
            }
        }
        if self.0.annotated {
            tell(self, annotation());
        }
    }

    /// This GPU's one value of type `T`, which all its handles share and the last of them drops.
    /// Libraries keep their state for a device here, under a type of their own.
    ///
    /// The first call runs `make`. That gets a handle which the value may keep without keeping
    /// itself alive; it equals this one, but does not see what is attached.
    ///
    /// ```
    /// # use gpu_core::Device;
    /// # let sim = gpu_sim::Sim::new();
    /// # let open = || Device::with_driver(sim.clone(), 0);
    /// struct Name(&'static str);
    ///
    /// let (one, other) = (open()?, open()?);
    /// one.attached(|_| Name("first"))?;
    /// assert_eq!(other.attached(|_| Name("second"))?.0, "first");
    /// drop((one, other));
    /// assert_eq!(open()?.attached(|_| Name("third"))?.0, "third");
    /// # Ok::<(), gpu_core::Error>(())
    /// ```
    #[doc(hidden)]
    pub fn attached<T: Any + Send + Sync>(&self, make: impl FnOnce(Self) -> T) -> Result<Arc<T>> {
        not_forked()?;
        Ok(self.0.attached.get_or_make(|| {
            let (driver, properties) = (self.0.driver.clone(), self.0.properties.clone());
            let (attached, gate) = (Arc::default(), self.0.gate.clone());
            make(Self(Arc::new(Inner { attached, gate, driver, properties, ..*self.0 })))
        }))
    }

    /// Fails unless `other` has the same driver. `what` names the thing that lives on `self`.
    #[inline]
    pub fn expect_same_driver(&self, other: &Self, what: &'static str) -> Result<()> {
        if self.same_driver(other) { Ok(()) } else { Err(Error::WrongDriver { what }) }
    }

    /// Fails unless `other` is this device. `what` names the thing that lives on `self`.
    #[inline]
    pub fn expect_same(&self, other: &Self, what: &'static str) -> Result<()> {
        self.expect_same_driver(other, what)?;
        if self.ordinal() == other.ordinal() {
            return Ok(());
        }
        Err(Error::WrongDevice { what, expected: self.ordinal(), found: other.ordinal() })
    }

    #[inline]
    pub(crate) fn gate(&self) -> Result<&Arc<Gate>> {
        not_forked().map(|()| &self.0.gate)
    }

    #[inline]
    fn same_driver(&self, other: &Self) -> bool {
        std::ptr::addr_eq(Arc::as_ptr(&self.0.driver), Arc::as_ptr(&other.0.driver))
    }
}

fn cuda() -> Result<Arc<dyn Driver>> {
    not_forked()?;
    Ok(Cuda::load()?)
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.same_driver(other) && self.ordinal() == other.ordinal()
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}:{}, {})", self.backend(), self.ordinal(), self.properties().name)
    }
}
