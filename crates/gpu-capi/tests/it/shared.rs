//! Attaching to published tensors.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::time::Duration;

use gpu_capi::*;
use gpu_share::{Endpoint, Layout, Notice};

use crate::{failure, stream};

#[test]
fn published_tensors_are_described_on_the_device_that_holds_them() {
    let ((stream, _), folder) = (stream(8), tempfile::tempdir().unwrap());
    let path = folder.path().join("name");
    let name = CString::new(path.to_str().unwrap()).unwrap();
    let (mut shared, mut count, mut device) = (null_mut(), 0, -1);
    let mut attach = |name, owner| unsafe {
        gpurt_shared_attach(name, owner, 20_000, &mut shared, &mut count, &mut device)
    };
    assert_eq!(attach(name.as_ptr(), -1), GPURT_NO_SUCH_FILE);
    assert_eq!([attach(null(), -1), attach(name.as_ptr(), -2)], [GPURT_INVALID_ARGUMENT; 2]);

    let mut layout = Layout::new();
    let mut draft = layout.add::<i16>("x", &[2, 3]).unwrap().allocate(stream.device()).unwrap();
    draft.view_mut::<i16>("x").unwrap().fill_bytes(1, &stream).unwrap();
    let published = draft.publish(Endpoint::new(path).unwrap().listen().unwrap()).unwrap();
    assert_eq!(attach(name.as_ptr(), u32::MAX.into()), GPURT_FAILED);
    assert!(failure().1.contains("not among"));
    assert_eq!(attach(name.as_ptr(), -1), GPURT_OK);
    assert_eq!((count, device), (1, 8));

    let (mut x, size) = (GpurtWeight::default(), size_of::<GpurtWeight>());
    unsafe {
        assert_eq!(gpurt_shared_describe(shared, 1, &mut x, size), GPURT_INVALID_ARGUMENT);
        assert_eq!(gpurt_shared_describe(shared, 0, &mut x, size), GPURT_OK);
        assert_eq!(std::slice::from_raw_parts(x.shape, x.dimensions), [2, 3]);
        assert_eq!((CStr::from_ptr(x.dtype), x.bytes, x.on_device), (c"I16", 12, 1));
        let data = gpu_alloc::Buffer::<i16>::from_raw(x.data as u64, 6, &stream, ()).unwrap();
        assert_eq!(gpu_copy::to_vec(&data, &stream).unwrap(), [0x101; 6]);
        assert_eq!([shared, null_mut()].map(|one| gpurt_shared_detach(one)), [GPURT_OK; 2]);
    }
    let mut notices = std::iter::from_fn(|| published.next_notice(Duration::from_secs(20)));
    assert!(notices.any(|notice| matches!(notice, Notice::Left(_))));
}
