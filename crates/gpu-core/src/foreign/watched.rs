//! The shared streams of one device, for calls that would invalidate a capture on any of them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use gpu_sys::Driver;

use crate::attached::Attached;
use crate::handle::Handle;
use crate::internal::{lock, twice};
use crate::{Device, Stream};

pub(crate) struct Watched {
    /// By index. A stream takes its entry out before its handle ends, so each is valid under the lock.
    streams: Mutex<Vec<(usize, Handle)>>,
    /// Whether any device of the driver has ever had one. A capture in global mode restricts them all.
    any: Arc<AtomicBool>,
    /// Where the other devices find `any`.
    _of_driver: Arc<Attached>,
}

impl Watched {
    pub(crate) fn new(driver: &Arc<dyn Driver>) -> Self {
        let of_driver = Attached::of(driver, None);
        let any = of_driver.get_or_make(AtomicBool::default);
        Self { streams: Mutex::default(), any, _of_driver: of_driver }
    }

    pub(crate) fn remove(&self, index: usize) {
        lock(&self.streams).retain(|entry| entry.0 != index);
    }

    pub(super) fn has_had_any(&self) -> bool {
        self.any.load(Relaxed)
    }
}

impl Stream {
    /// If this stream is shared, has its device look for foreign captures on it from now on.
    ///
    /// Borrowing a stream does not do this, since the C interface borrows streams that may be
    /// destroyed at any time. The first work or allocation on it does.
    #[doc(hidden)]
    #[inline]
    pub fn watch(&self) {
        #[cold]
        fn add(stream: &Stream) {
            let Ok(gate) = stream.device().gate() else { return };
            let mut streams = lock(&gate.watched.streams);
            if stream.as_capture().is_none() && !stream.0.watched.swap(true, Relaxed) {
                streams.push((stream.index(), stream.0.handle));
                gate.watched.any.store(true, Relaxed);
            }
        }
        if self.is_shared() && !self.0.watched.load(Relaxed) {
            add(self);
        }
    }
}

impl Device {
    /// Whether another library is capturing a stream that is [watched](Stream::watch).
    pub(crate) fn has_foreign_capture(&self) -> bool {
        let Ok(gate) = self.gate() else { return false };
        lock(&gate.watched.streams).iter().any(|(_, handle)| {
            // SAFETY: the entry's stream is of this device, and cannot end while the lock is held.
            twice(|| unsafe { handle.is_capturing(self) }).unwrap_or(false)
        })
    }
}
