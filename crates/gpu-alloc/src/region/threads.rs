//! The helpers of a sleep or a wake.

use std::thread::{self, Scope};

use gpu_core::Device;
use gpu_core::internal::{NoReclaim, RelaxedMode};

/// Starts a helper if the system allows. Its share of the work is otherwise left to the caller.
pub(super) fn spawn<'s>(
    scope: &'s Scope<'s, '_>,
    device: &'s Device,
    work: impl FnOnce() + Send + 's,
) {
    let _ =
        thread::Builder::new().name("gpu-alloc-sleep".to_owned()).spawn_scoped(scope, move || {
            // Its calls must not spoil another library's capture, or trim while the region's space is frozen.
            let _guards = (RelaxedMode::new(device), NoReclaim::default());
            work();
        });
}
