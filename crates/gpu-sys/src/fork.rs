//! Noticing a `fork`. A child cannot use its parent's CUDA, and any lock that another thread held
//! stays held there, so the safe crates ask here before they take one.

use std::sync::atomic::{AtomicBool, Ordering};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Starts watching. Children forked from now on see [`is_child`] return `true`.
pub fn watch() {
    #[cfg(unix)]
    {
        static WATCHING: AtomicBool = AtomicBool::new(false);
        extern "C" fn in_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        // Not a `Once`: a fork in the middle of one would leave the child waiting for ever.
        // Registering twice does no harm.
        if !WATCHING.load(Ordering::Acquire) {
            // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
            let registered = unsafe { libc::pthread_atfork(None, None, Some(in_child)) } == 0;
            WATCHING.store(registered, Ordering::Release);
        }
    }
}

/// Whether this process was forked from one that had called [`watch`].
#[inline]
pub fn is_child() -> bool {
    FORKED.load(Ordering::Relaxed)
}
