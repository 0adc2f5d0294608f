//! State that other crates keep once for each GPU.

use std::any::Any;
use std::sync::{Arc, Mutex, Weak};

use gpu_sys::Driver;

use crate::internal::lock;

/// The values attached to one GPU, one of each type.
#[derive(Default)]
pub(crate) struct Attached(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Attached {
    /// The set that every open handle to this GPU has, or with no ordinal, to any GPU of the driver.
    pub(crate) fn of(driver: &Arc<dyn Driver>, ordinal: Option<u32>) -> Arc<Self> {
        type Key = (usize, Option<u32>);
        static OPEN: Mutex<Vec<(Key, Weak<Attached>)>> = Mutex::new(Vec::new());

        // A live set belongs to a handle that holds the driver, so its address is not reused.
        let key = (Arc::as_ptr(driver).addr(), ordinal);
        let mut open = lock(&OPEN);
        open.retain(|(_, set)| set.strong_count() > 0);
        let known = open.iter().filter(|entry| entry.0 == key).find_map(|entry| entry.1.upgrade());
        known.unwrap_or_else(|| {
            let set = Arc::default();
            open.push((key, Arc::downgrade(&set)));
            set
        })
    }

    pub(crate) fn get_or_make<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let find = |values: &[Arc<dyn Any + Send + Sync>]| {
            Arc::clone(values.iter().find(|value| value.is::<T>())?).downcast().ok()
        };
        if let Some(value) = find(&lock(&self.0)) {
            return value;
        }
        // Made outside the lock, so that `make` may ask for other values.
        let made = Arc::new(make());
        let mut values = lock(&self.0);
        find(&values).unwrap_or_else(|| {
            values.push(made.clone());
            made.clone()
        })
    }
}
