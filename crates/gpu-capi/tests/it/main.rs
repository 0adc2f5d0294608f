//! The C functions on the simulator. The heaps are the process's, so each test has its own device.
//! `client.c` tests the built library on a real GPU.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each call passes live streams and locals")]

#[cfg(target_os = "linux")]
mod shared;

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock};

use gpu_alloc::{Device, Stream, has_peer_access};
use gpu_capi::*;
use gpu_sys::Driver;
use gpu_testkit::Sim;

static SIM: LazyLock<Arc<Sim>> = LazyLock::new(|| {
    let sim = Sim::builder().devices(9).memory(1 << 30).build();
    assert!(use_devices(Device::list(sim.clone(), (0, 0)).unwrap()));
    sim
});

fn stream(device: i32) -> (Stream, *mut c_void) {
    let stream = Device::with_driver(SIM.clone(), device as u32).unwrap().stream().unwrap();
    let raw = stream.raw().0 as *mut c_void;
    (stream, raw)
}

fn statistics(device: i32) -> GpurtStatistics {
    let mut statistics = GpurtStatistics::default();
    assert_eq!(
        unsafe { gpurt_statistics(device, &mut statistics, size_of_val(&statistics)) },
        GPURT_OK
    );
    statistics
}

/// Takes this thread's last failure.
fn failure() -> (i32, String) {
    let message = unsafe { CStr::from_ptr(gpurt_last_error()) }.to_str().unwrap().to_owned();
    (gpurt_take_last_status(), message)
}

#[test]
fn blocks_are_counted_and_trimmed() {
    let (_stream, raw) = stream(0);
    let block = unsafe { gpurt_alloc(3 << 20, 0, raw) };
    assert_eq!((block as usize % 256, statistics(0).live, statistics(0).blocks), (0, 3 << 20, 1));
    assert!(unsafe { gpurt_alloc(0, 0, raw) }.is_null());
    unsafe { gpurt_free(null_mut(), 0, 0, raw) };
    unsafe { gpurt_free(block, 3 << 20, 0, raw) };
    assert_eq!(gpurt_trim(0), GPURT_OK);
    assert_eq!((statistics(0).held, statistics(0).peak_held), (0, 4 << 20));
    assert!(gpurt_last_error().is_null());
    assert!(SIM.reports().is_empty());
}

#[test]
fn a_bad_free_is_reported_and_harms_nothing() {
    let (_stream, raw) = stream(1);
    let [kept, freed] = [(); 2].map(|()| unsafe { gpurt_alloc(4096, 1, raw) });
    unsafe { gpurt_free(freed, 4096, 1, raw) };
    for bad in [freed, kept.wrapping_byte_add(256), 0x1234 as *mut c_void] {
        unsafe { gpurt_free(bad, 4096, 1, raw) };
        let (status, message) = failure();
        assert_eq!(status, GPURT_UNKNOWN_POINTER);
        assert!(message.contains(&format!("{bad:p}")), "{message}");
        assert_eq!(gpurt_record_stream(bad, 1, raw), GPURT_UNKNOWN_POINTER);
    }
    assert_eq!((statistics(1).bad_frees, statistics(1).live), (3, 4096));
    let next = [(); 2].map(|()| unsafe { gpurt_alloc(4096, 1, raw) });
    assert!(next[0] != next[1] && !next.contains(&kept));
}

#[test]
fn each_failure_has_its_status_and_message() {
    let (_stream, raw) = stream(2);
    let cases = [
        (2 << 30, 2, GPURT_OUT_OF_MEMORY, "2.00 GiB requested"),
        (usize::MAX, 2, GPURT_INVALID_ARGUMENT, "address space"),
        (1, -1, GPURT_INVALID_ARGUMENT, "no device -1"),
        (1, 9, GPURT_INVALID_ARGUMENT, "no device 9"),
    ];
    for (size, device, expected, text) in cases {
        assert!(unsafe { gpurt_alloc(size, device, raw) }.is_null());
        let (status, message) = failure();
        assert!(status == expected && message.contains(text), "{status}: {message}");
    }
    assert_eq!(unsafe { gpurt_statistics(2, null_mut(), 8) }, GPURT_INVALID_ARGUMENT);
    assert!(!unsafe { gpurt_alloc(1, 2, raw) }.is_null());
}

#[test]
fn statistics_fit_older_and_newer_callers() {
    let (_stream, raw) = stream(3);
    unsafe { gpurt_alloc(1, 3, raw) };
    let mut words = [7u64; 8];
    assert_eq!(unsafe { gpurt_statistics(3, words.as_mut_ptr().cast(), 8) }, GPURT_OK);
    assert_eq!(words[..2], [2 << 20, 7]);
    assert_eq!(unsafe { gpurt_statistics(3, words.as_mut_ptr().cast(), 64) }, GPURT_OK);
    assert_eq!(words, [2 << 20, 2 << 20, 1, 0, 1, 0, 0, 0]);
}

#[test]
fn a_snapshot_is_saved_or_the_path_is_named() {
    let (_stream, raw) = stream(4);
    unsafe { gpurt_alloc(1, 4, raw) };
    let folder = tempfile::tempdir().unwrap();
    let save = |name| {
        let path = CString::new(folder.path().join(name).to_str().unwrap()).unwrap();
        unsafe { gpurt_save_snapshot(4, path.as_ptr()) }
    };
    assert_eq!(save("heap.pickle"), GPURT_OK);
    assert!(std::fs::read(folder.path().join("heap.pickle")).unwrap().starts_with(b"\x80\x04"));
    assert_eq!(save("missing/heap.pickle"), GPURT_FAILED);
    assert!(failure().1.contains("missing/heap.pickle"));
}

#[test]
fn a_capturing_stream_may_allocate_only_once_announced() {
    let (stream, raw) = stream(5);
    let block = unsafe { gpurt_alloc(4096, 5, raw) };
    unsafe { SIM.capture_begin(5, stream.raw()) }.unwrap();
    unsafe { gpurt_free(block, 4096, 5, raw) };
    assert_eq!(gpurt_take_last_status(), GPURT_OK);
    for _ in 0..2 {
        assert!(unsafe { gpurt_alloc(4096, 5, raw) }.is_null());
        let (status, message) = failure();
        assert!(status == GPURT_INVALID_ARGUMENT && message.contains("graph capture"), "{message}");
    }
    assert!(unsafe { SIM.capture_end(5, stream.raw()) }.is_err());
    assert_eq!(unsafe { gpurt_alloc(4096, 5, raw) }, block);

    let memory = unsafe { gpurt_capture_begin(5, raw) };
    unsafe { SIM.capture_begin(5, stream.raw()) }.unwrap();
    let temporary = unsafe { gpurt_alloc(4096, 5, raw) };
    unsafe { gpurt_free(temporary, 4096, 5, raw) };
    assert!(!temporary.is_null() && unsafe { SIM.capture_end(5, stream.raw()) }.is_ok());
    assert_eq!(
        unsafe { [gpurt_capture_keep(memory, block), gpurt_capture_end(memory)] },
        [GPURT_OK; 2]
    );
    unsafe { gpurt_free(block, 4096, 5, raw) };
    assert_eq!(unsafe { gpurt_capture_keep(memory, block) }, GPURT_UNKNOWN_POINTER);
    assert_eq!(unsafe { gpurt_capture_add_stream(memory, raw) }, GPURT_INVALID_ARGUMENT);
    assert_eq!(unsafe { gpurt_capture_end(null_mut()) }, GPURT_INVALID_ARGUMENT);
    assert_eq!(statistics(5).blocks, 2);
    [memory, null_mut()].into_iter().for_each(|memory| unsafe { gpurt_capture_release(memory) });
    assert_eq!(statistics(5).blocks, 0);
}

#[test]
fn the_heaps_of_two_devices_are_open_to_each_other() {
    let [(first, _), (second, _)] = [6, 7].map(stream);
    statistics(6);
    assert!(!has_peer_access(second.device(), first.device()));
    statistics(7);
    assert!(has_peer_access(second.device(), first.device()));
    assert!(has_peer_access(first.device(), second.device()));
}
