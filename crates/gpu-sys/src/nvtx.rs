//! NVTX ranges, which profilers show on their timelines. Without the library they do nothing.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use crate::LibrarySpec;

type Push = unsafe extern "C" fn(*const c_char) -> c_int;
type Pop = unsafe extern "C" fn() -> c_int;

fn functions() -> Option<(Push, Pop)> {
    static FUNCTIONS: OnceLock<Option<(Push, Pop)>> = OnceLock::new();
    *FUNCTIONS.get_or_init(|| {
        let library = LibrarySpec::NVTX.open().ok()?;
        // SAFETY: these are the signatures in `nvToolsExt.h`.
        unsafe { library.function("nvtxRangePushA").zip(library.function("nvtxRangePop")) }
    })
}

/// Opens a range on this thread. Returns whether the library was there to take it.
pub fn push(name: &CStr) -> bool {
    // SAFETY: the name is terminated, and NVTX copies it.
    functions().map(|(push, _)| unsafe { push(name.as_ptr()) }).is_some()
}

/// Closes this thread's innermost range.
pub fn pop() {
    if let Some((_, pop)) = functions() {
        // SAFETY: it takes no argument, and reports rather than fails when no range is open.
        unsafe { pop() };
    }
}
