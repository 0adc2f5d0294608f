//! Taking memory back from a device's caches, for a call that found none.
//!
//! Memory that a cache keeps is of no use to the driver, a library or another cache. So each cache is
//! listed with its device, and a call that fails for lack of memory has them trimmed and is made
//! again. They give up only what is lacking, or a doubling amount where that is not known.

mod driver_pools;
mod no_reclaim;

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

pub use driver_pools::{destroy_pool, trim_pool};
use gpu_sys::RawPool;
pub use no_reclaim::NoReclaim;

use crate::internal::{RelaxedMode, lock};
use crate::{Device, Result};

/// What is released first for a call that does not say how much it needs.
const FIRST_STEP: usize = 64 << 20;
/// What is released at least, beyond what is lacking, since the driver rounds and keeps tables.
const MARGIN: usize = 4 << 20;
/// After a trim in vain, the same request causes no other for this many times as long, up to a limit.
const REST: (u32, Duration) = (20, Duration::from_secs(1));

/// Something that keeps unused device memory.
pub trait Cache: Send + Sync {
    /// The most bytes that it could give back.
    fn unused(&self) -> Result<usize>;

    /// Gives at least `bytes` to its source, or all that `effort` allows, and says how many. It must
    /// not invalidate a capture, or wait behind a stream that [may block](crate::Stream::may_block).
    fn give_back(&self, bytes: usize, effort: Effort) -> Result<usize>;

    /// The driver's pool that it is, if it is one.
    fn pool(&self) -> Option<RawPool> {
        None
    }
}

/// What a cache may do to give memory back. Each is tried once those before it have nothing left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Release memory whose work has run, by calls that do not block.
    Finished,
    /// Also free such memory through another allocator, where `cuMemFree` may wait for the device.
    Freeing,
    /// Also block until queued work has run.
    Waiting,
}

/// The caches of one device.
#[derive(Default)]
pub(crate) struct Caches {
    /// Oldest first, so each comes after the one that it takes its memory from.
    listed: Mutex<Vec<Weak<dyn Cache>>>,
    in_vain: Mutex<Option<InVain>>,
}

/// The last request of known size for which a trim did not help.
#[derive(Clone, Copy)]
struct InVain {
    need: usize,
    /// The free and the cached bytes, before that trim.
    available: usize,
    until: Instant,
}

/// The trims for one call.
#[allow(missing_debug_implementations, reason = "it lives within one call of these crates")]
pub struct Reclaim<'a> {
    device: &'a Device,
    need: Option<usize>,
    /// The cache that wants the memory. What it keeps counts towards the need, and stays.
    asker: Option<&'a dyn Cache>,
    effort: Effort,
    /// How much the next trim releases. It is 0 before the first.
    step: usize,
    available: usize,
    spent: Duration,
}

impl<'a> Reclaim<'a> {
    /// For a call that needs an unknown amount of `device`'s memory.
    #[inline]
    pub fn new(device: &'a Device) -> Self {
        let (effort, spent) = (Effort::Finished, Duration::ZERO);
        Self { device, need: None, asker: None, effort, step: 0, available: 0, spent }
    }

    /// Says that the call needs `bytes`. Nothing is trimmed if all caches together have too little.
    #[inline]
    pub fn of(self, bytes: usize) -> Self {
        Self { need: Some(bytes), ..self }
    }

    /// Says that the memory is for `cache`.
    #[inline]
    pub fn by(self, cache: &'a dyn Cache) -> Self {
        Self { asker: Some(cache), ..self }
    }

    /// Makes `call`, and again after each trim, for as long as it gives an error that `is_full` accepts.
    #[inline]
    pub fn run<T, E>(
        mut self,
        is_full: impl Fn(&E) -> bool,
        mut call: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        loop {
            match call() {
                Err(error) if is_full(&error) && self.trim() => {}
                result => return result,
            }
        }
    }

    /// Releases some more memory, and says whether the call is now worth making again.
    #[cold]
    pub fn trim(&mut self) -> bool {
        let began = Instant::now();
        let trimmed = with_caches(self.device, |caches| self.trim_among(caches));
        self.spent += began.elapsed();
        trimmed
    }

    fn trim_among(&mut self, caches: &[Arc<dyn Cache>]) -> Result<bool> {
        let is_asker = |cache: &Arc<dyn Cache>| {
            self.asker.is_some_and(|asker| std::ptr::addr_eq(asker, Arc::as_ptr(cache)))
        };
        let others: Vec<_> = caches.iter().filter(|cache| !is_asker(cache)).cloned().collect();
        let in_vain = &self.device.gate()?.caches.in_vain;
        let is_first = self.step == 0;
        if is_first && !self.plan(&others, *lock(in_vain))? {
            return Ok(false);
        }
        // The bound ends it even if other threads keep filling the caches.
        while self.step / 4 <= self.device.properties().total_memory.max(FIRST_STEP) {
            if release(self.device, &others, self.step, self.effort)? > 0 {
                self.step = self.step.saturating_mul(2);
                return Ok(true);
            }
            self.effort = match self.effort {
                Effort::Finished => Effort::Freeing,
                Effort::Freeing => Effort::Waiting,
                Effort::Waiting => break,
            };
        }
        if let Some(need) = self.need.filter(|_| !is_first) {
            let until = Instant::now() + (self.spent * REST.0).min(REST.1);
            *lock(in_vain) = Some(InVain { need, available: self.available, until });
        }
        Ok(false)
    }

    /// Sets the first step, and says whether a trim could help.
    fn plan(&mut self, others: &[Arc<dyn Cache>], last: Option<InVain>) -> Result<bool> {
        let unused = |cache: &dyn Cache| cache.unused().unwrap_or(0);
        let cached: usize = others.iter().map(|cache| unused(&**cache)).sum();
        self.step = FIRST_STEP;
        // An integrated GPU counts the host's page cache as taken.
        let known = self.need.filter(|_| cached > 0 && !self.device.properties().integrated);
        let Some(need) = known else { return Ok(cached > 0) };
        let at_hand = self.device.memory_info()?.free + self.asker.map_or(0, unused);
        self.step = need.saturating_sub(at_hand).saturating_add(MARGIN);
        self.available = at_hand + cached;
        let repeats = last.is_some_and(|last| {
            last.need == need && self.available <= last.available && Instant::now() < last.until
        });
        Ok(need <= self.available && !repeats)
    }
}

/// Runs `work` on the device's caches, newest first, unless this thread may not reclaim now. A failure
/// counts as no.
fn with_caches(device: &Device, work: impl FnOnce(&[Arc<dyn Cache>]) -> Result<bool>) -> bool {
    let (false, Ok(gate)) = (NoReclaim::is_held(), device.gate()) else { return false };
    let _forbidden = NoReclaim::default();
    let _span = tracing::debug_span!("reclaim", device = device.ordinal()).entered();
    let _relaxed = RelaxedMode::new(device);
    let mut caches: Vec<_> =
        lock(&gate.caches.listed).iter().rev().filter_map(Weak::upgrade).collect();
    caches.push(Arc::new(driver_pools::OthersPools::beside(device, &caches)));
    let result = work(&caches);
    // This may be the last handle to one.
    device.after_foreign_captures(move || drop(caches));
    result.inspect_err(|error| tracing::debug!(%error, "no memory was reclaimed")).unwrap_or(false)
}

/// Trims until the device has `bytes` more free, and says how many the caches gave up. One cache may
/// only hand its memory to the next, so the device's own figure says when it is enough.
fn release(
    device: &Device,
    caches: &[Arc<dyn Cache>],
    bytes: usize,
    effort: Effort,
) -> Result<usize> {
    let (goal, mut given) = (device.memory_info()?.free.saturating_add(bytes), 0);
    let mut lacking = bytes;
    for cache in caches {
        match cache.give_back(lacking, effort) {
            Ok(0) => continue,
            Ok(bytes) => given += bytes,
            Err(error) => tracing::debug!(%error, "a cache could not be trimmed"),
        }
        lacking = goal.saturating_sub(device.memory_info()?.free).min(bytes);
        if lacking == 0 {
            break;
        }
    }
    Ok(given)
}

impl Device {
    /// Lists a cache of this device's memory, for as long as it lives.
    #[doc(hidden)]
    pub fn add_cache(&self, cache: Weak<dyn Cache>) {
        if let Ok(gate) = self.gate() {
            let mut listed = lock(&gate.caches.listed);
            listed.retain(|cache| cache.strong_count() > 0);
            listed.push(cache);
        }
    }

    /// Makes `call`. While that fails for lack of memory and the caches have some, it trims them and
    /// makes the call again, so a failure must leave nothing done.
    #[doc(hidden)]
    #[inline]
    pub fn reclaiming<T>(&self, call: impl FnMut() -> Result<T>) -> Result<T> {
        Reclaim::new(self).run(crate::Error::is_out_of_memory, call)
    }

    /// Releases finished memory until `bytes` are free, ahead of a call that cannot be made twice.
    #[doc(hidden)]
    pub fn make_room(&self, bytes: usize) {
        let lacking = || self.memory_info().map_or(0, |memory| bytes.saturating_sub(memory.free));
        for effort in [Effort::Finished, Effort::Freeing] {
            match lacking() {
                0 => return,
                bytes => with_caches(self, |caches| Ok(release(self, caches, bytes, effort)? > 0)),
            };
        }
    }
}
