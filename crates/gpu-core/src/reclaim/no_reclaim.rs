//! Knowing that this thread holds a lock under which neither a trim nor the program's own code may run.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

/// The bit of `HELD` that says that `PUT_OFF` is not empty, so that an unlock reads one variable.
const HAS_PUT_OFF: usize = 1 << (usize::BITS - 1);

thread_local! {
    /// How many [`NoReclaim`]s this thread holds.
    static HELD: Cell<usize> = const { Cell::new(0) };
    static PUT_OFF: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// While it lives, no call of this thread reclaims, and the owner of a borrowed stream is not dropped.
/// It goes with every lock that a trim or the drop of a buffer could need, and must outlive that lock.
#[derive(Debug)]
pub struct NoReclaim(PhantomData<*const ()>);

impl NoReclaim {
    pub(super) fn is_held() -> bool {
        HELD.get() > 0
    }

    /// Drops `value` now, or else with this thread's last `NoReclaim`.
    pub(crate) fn drop_outside(value: Box<dyn Any>) {
        // A thread whose variables have been destroyed can put nothing off.
        if Self::is_held() && PUT_OFF.try_with(|values| values.borrow_mut().push(value)).is_ok() {
            HELD.set(HELD.get() | HAS_PUT_OFF);
        }
    }
}

impl Default for NoReclaim {
    #[inline]
    fn default() -> Self {
        HELD.set(HELD.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for NoReclaim {
    #[inline]
    fn drop(&mut self) {
        #[cold]
        fn drop_put_off() {
            HELD.set(0);
            drop(PUT_OFF.try_with(RefCell::take));
        }
        match HELD.get() - 1 {
            HAS_PUT_OFF => drop_put_off(),
            left => HELD.set(left),
        }
    }
}
