//! Attaching to tensors that another process has published.

use std::ffi::{CString, c_char, c_int, c_void};
use std::time::Duration;

use gpu_share::{Attached, Endpoint, Error};

use crate::failure::{Failure, status, utf8_path};
use crate::heaps;
use crate::sized::write_sized;
use crate::{GPURT_FAILED, GPURT_INVALID_ARGUMENT, GPURT_NO_SUCH_FILE, GpurtWeight};

/// The tensors of another process, such as `gpurt hold`.
#[derive(Debug)]
pub struct GpurtShared {
    attached: Attached,
    /// The name of each entry's type.
    dtypes: Vec<CString>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Core(error) => return error.into(),
            Error::NoSuchName { .. } | Error::Stale { .. } => GPURT_NO_SUCH_FILE,
            Error::BadName { .. } | Error::WrongKind { .. } => GPURT_INVALID_ARGUMENT,
            _ => GPURT_FAILED,
        };
        Self::Sharing(status, error.to_string())
    }
}

/// Maps the tensors that are published under `name`, read-only. Their owner must run as the user `owner`,
/// or for -1 as this process's, and answer within `timeout_ms`. Sets `*shared` to the result, `*count` to its
/// number of tensors, and `*device` to this process's number for the GPU that holds them. They stay valid
/// if the owner ends. A name that nobody has gives `GPURT_NO_SUCH_FILE`.
///
/// # Safety
///
/// `name` must be null or a terminated string, and the other pointers null or writable. No process may
/// write the tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_shared_attach(
    name: *const c_char,
    owner: i64,
    timeout_ms: u64,
    shared: *mut *mut GpurtShared,
    count: *mut usize,
    device: *mut c_int,
) -> c_int {
    status(|| {
        let pointers = [name.is_null(), shared.is_null(), count.is_null(), device.is_null()];
        if let Some(null) = pointers.iter().position(|&is_null| is_null) {
            return Err(Failure::Null(["name", "shared", "count", "device"][null]));
        }
        // SAFETY: the caller vouches for the string.
        let endpoint = Endpoint::new(unsafe { utf8_path(name) }?)?;
        let mut endpoint = endpoint.timeout(Duration::from_millis(timeout_ms));
        if owner != -1 {
            let no_user = |_| Failure::Argument(format!("{owner} is no user's id"));
            endpoint = endpoint.users([owner.try_into().map_err(no_user)?]);
        }
        let mut devices = vec![heaps::device(0)?.clone()];
        devices.extend((1..).map_while(|number| heaps::device(number).ok().cloned()));
        // SAFETY: as the caller promises.
        let attached = unsafe { endpoint.attach(&devices) }?;
        let number = devices.iter().position(|device| device == attached.device()).unwrap_or(0);
        let names = attached.layout().entries().iter().map(|entry| CString::new(entry.dtype()));
        let dtypes = Vec::from_iter(names.map(Result::unwrap_or_default));
        // SAFETY: the caller vouches for all three, and none is null.
        unsafe {
            device.write(number as c_int);
            count.write(dtypes.len());
            shared.write(Box::into_raw(Box::new(GpurtShared { attached, dtypes })));
        }
        Ok(())
    })
}

/// Describes the shared tensor at `index`. `size` is `sizeof(GpurtWeight)` as the caller was compiled. Its
/// `data` can be read on any stream at once, and all pointers are good until `shared` is detached. Only
/// `bytes` is known to lie in the memory: `dtype` and `shape` are the owner's word.
///
/// # Safety
///
/// `shared` must be null or attached, and `tensor` must be null or point to `size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_shared_describe(
    shared: *const GpurtShared,
    index: usize,
    tensor: *mut GpurtWeight,
    size: usize,
) -> c_int {
    status(|| {
        // SAFETY: as the caller promises.
        let GpurtShared { attached, dtypes } =
            unsafe { shared.as_ref() }.ok_or(Failure::Null("shared"))?;
        let Some((entry, dtype)) = attached.layout().entries().get(index).zip(dtypes.get(index))
        else {
            return Err(Failure::Argument(format!(
                "there is no tensor {index} of {}",
                dtypes.len()
            )));
        };
        let (name, shape) = (entry.name(), entry.shape());
        let described = GpurtWeight {
            data: attached.bytes(name)?.address() as *mut c_void,
            bytes: entry.bytes(),
            on_device: 1,
            dtype: dtype.as_ptr(),
            name: name.as_ptr().cast(),
            name_bytes: name.len(),
            shape: shape.as_ptr(),
            dimensions: shape.len(),
        };
        let tensor =
            Some(tensor).filter(|tensor| !tensor.is_null()).ok_or(Failure::Null("tensor"))?;
        // SAFETY: as the caller promises.
        unsafe { write_sized(&described, tensor, size) }
    })
}

/// Blocks until the device is idle, and lets go of the tensors. Null is ignored. After a failure, as during
/// a graph capture, `shared` is still attached.
///
/// # Safety
///
/// `shared` must be null or attached, and no later work or graph may use its tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpurt_shared_detach(shared: *mut GpurtShared) -> c_int {
    // SAFETY: as the caller promises, and the box is the one that the attach made.
    status(|| unsafe {
        if let Some(GpurtShared { attached, .. }) = shared.as_ref() {
            // The caller's reads were declared to no buffer.
            attached.device().synchronize()?;
            drop(Box::from_raw(shared));
        }
        Ok(())
    })
}
