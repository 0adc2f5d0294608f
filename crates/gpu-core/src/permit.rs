//! Keeping memory in place between the declaration of a use and the queuing of its work.
//!
//! Memory that can sleep gives a [`Permit`] with each declared use, and sleeps only once all have been
//! dropped. They are counted, so one that is forgotten keeps the memory awake and harms nothing.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{Ordering::Acquire, fence};

thread_local! {
    /// The length of `KEPT`, while this thread has a [`Queuing`] open.
    static OPEN: Cell<Option<usize>> = const { Cell::new(None) };
    static KEPT: RefCell<Vec<Permit>> = const { RefCell::new(Vec::new()) };
}

/// The issuer of the permits for some memory.
#[derive(Debug, Default)]
pub struct Permits(Arc<()>);

/// While it lives, its issuer's memory stays mapped.
#[derive(Clone, Debug)]
pub struct Permit(#[allow(dead_code, reason = "held for its count")] Arc<()>);

impl Permits {
    /// A new permit.
    pub fn issue(&self) -> Permit {
        Permit(self.0.clone())
    }

    /// How many are alive. All that was done under the others has happened before this returns.
    pub fn outstanding(&self) -> usize {
        let count = Arc::strong_count(&self.0) - 1;
        fence(Acquire);
        count
    }
}

impl Permit {
    /// Gives a copy to this thread's innermost [`Queuing`], if it has one.
    pub fn keep_while_queuing(&self) {
        let Some(len) = OPEN.get() else { return };
        // A thread that is ending has no list any more. The memory then stays awake for good.
        match KEPT.try_with(|kept| kept.borrow_mut().push(self.clone())) {
            Ok(()) => OPEN.set(Some(len + 1)),
            Err(_) => std::mem::forget(self.clone()),
        }
    }
}

/// Keeps the permits of the uses that this thread declares, until it is dropped. It is for code that
/// takes the address out of an access and queues the work later. Scopes must end in reverse order.
#[derive(Debug)]
#[must_use]
pub struct Queuing {
    outer: Option<usize>,
    _this_thread: PhantomData<*const ()>,
}

impl Queuing {
    /// Opens a scope.
    #[inline]
    pub fn begin() -> Self {
        let outer = OPEN.get();
        OPEN.set(Some(outer.unwrap_or(0)));
        Self { outer, _this_thread: PhantomData }
    }

    /// Ends the scope and gives its permits, for work that a later call queues.
    #[inline]
    pub fn into_permits(self) -> Vec<Permit> {
        if self.has_permits() { self.take() } else { Vec::new() }
    }

    #[inline]
    fn has_permits(&self) -> bool {
        OPEN.get().unwrap_or(0) > self.outer.unwrap_or(0)
    }

    #[cold]
    fn take(&self) -> Vec<Permit> {
        let first = self.outer.unwrap_or(0);
        OPEN.set(Some(first));
        KEPT.try_with(|kept| kept.borrow_mut().split_off(first)).unwrap_or_default()
    }
}

impl Drop for Queuing {
    #[inline]
    fn drop(&mut self) {
        if self.has_permits() {
            self.take();
        }
        OPEN.set(self.outer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scope_keeps_its_own_permits() {
        let permits = Permits::default();
        let declare = || permits.issue().keep_while_queuing();
        declare();
        assert_eq!(permits.outstanding(), 0);

        let outer = Queuing::begin();
        declare();
        let inner = Queuing::begin();
        (0..2).for_each(|_| declare());
        let handed_on = inner.into_permits();
        assert_eq!((handed_on.len(), permits.outstanding()), (2, 3));
        drop(outer);
        declare();
        assert_eq!(permits.outstanding(), 2);
    }
}
