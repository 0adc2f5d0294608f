//! The tensor functions on the simulator. A pause holds for the whole process, so the tests take turns.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each call passes live streams and locals")]

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::iter::repeat;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use gpu_alloc::Device;
use gpu_capi::*;
use gpu_sys::Driver;
use gpu_testkit::Sim;

const MIB: usize = 1 << 20;
const SIZE: usize = size_of::<GpurtTensorStatistics>();

static SIM: LazyLock<Arc<Sim>> = LazyLock::new(|| {
    let sim = Sim::builder().devices(11).memory(1 << 30).build();
    assert!(use_devices(Device::list(sim.clone(), (0, 0)).unwrap()));
    sim
});

/// This test's turn, and a stream of `device` that is never destroyed.
fn begin(device: i32) -> (MutexGuard<'static, ()>, *mut c_void) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    (turn, SIM.stream_create(device as u32, 0).unwrap().0 as *mut c_void)
}

fn allocate(size: usize, device: i32, stream: *mut c_void) -> *mut c_void {
    unsafe { gpurt_tensor_alloc(size, device, stream, true) }
}

fn free(block: *mut c_void) {
    assert_eq!(unsafe { gpurt_tensor_free(block, None) }, GPURT_OK);
}

fn statistics(device: i32) -> GpurtTensorStatistics {
    let mut statistics = GpurtTensorStatistics::default();
    assert_eq!(unsafe { gpurt_tensor_statistics(device, &mut statistics, SIZE) }, GPURT_OK);
    statistics
}

extern "C" fn collect<T: Copy>(list: *mut c_void, item: *const T) {
    unsafe { (*list.cast::<Vec<T>>()).push(*item) }
}

fn spans(device: i32) -> Vec<GpurtSpan> {
    let (visit, mut list) = (collect::<GpurtSpan>, Vec::new());
    assert_eq!(gpurt_tensor_spans(device, Some(visit), (&raw mut list).cast()), GPURT_OK);
    list
}

#[test]
fn a_peak_is_that_of_the_sum_of_both_allocators() {
    let (_turn, stream) = begin(0);
    let report = |bytes| {
        let mut beside = GpurtTensorStatistics::default();
        beside.allocated_bytes[0].current = bytes;
        assert_eq!(unsafe { gpurt_tensor_report_beside(0, &beside, SIZE) }, GPURT_OK);
    };
    free(allocate(10 * MIB, 0, stream));
    report(8 << 20);
    let kept = allocate(3 * MIB + 1, 0, stream);
    let GpurtCounter { current, peak, allocated, freed } = statistics(0).allocated_bytes[0];
    assert_eq!([current, peak, allocated].map(|bytes| bytes - 512), [11 << 20, 11 << 20, 13 << 20]);
    assert_eq!((freed, statistics(0).requested_bytes[2].current), (10 << 20, (3 << 20) + 1));
    report(0);
    free(kept);
    assert_eq!((gpurt_tensor_reset_peaks(0), gpurt_tensor_reset_totals(0)), (GPURT_OK, GPURT_OK));
    assert_eq!(statistics(0).allocated_bytes, [GpurtCounter::default(); 3]);
}

#[test]
fn spans_add_up_and_show_a_stitched_block_at_its_address() {
    let (_turn, stream) = begin(1);
    let blocks = [(); 8].map(|()| allocate(32 * MIB, 1, stream));
    blocks.into_iter().step_by(2).for_each(free);
    let (stitched, small) = (allocate(96 * MIB, 1, stream), allocate(5, 1, stream));
    let (listed, figures) = (spans(1), statistics(1));
    let sum = |size: fn(&GpurtSpan) -> usize| listed.iter().map(size).sum::<usize>() as i64;
    assert_eq!((sum(|span| span.size), figures.reserved_bytes[0].current), (258 << 20, 258 << 20));
    assert_eq!(sum(|span| span.requested), figures.requested_bytes[0].current);
    assert_eq!(sum(|span| span.size * usize::from(span.small)), figures.reserved_bytes[1].current);
    for (block, size) in [(stitched, 96 * MIB), (small, 512)] {
        let span = listed.iter().find(|span| span.address == block as usize).unwrap();
        assert!(span.allocated && span.starts_segment && span.stream == stream);
        assert_eq!((span.size, gpurt_tensor_find(block).size), (size, size));
    }
}

#[test]
fn a_pause_leaves_a_capture_whole_and_its_frees_for_later() {
    let (_turn, stream) = begin(2);
    let (raw, block) = (gpu_sys::RawStream(stream as usize), allocate(8 * MIB, 2, null_mut()));
    gpurt_tensor_pause();
    unsafe { SIM.capture_begin(2, raw) }.unwrap();
    assert_eq!(unsafe { gpurt_tensor_record_stream(block, 2, stream) }, GPURT_OK);
    free(block);
    assert!(allocate(1, 2, stream).is_null() && gpurt_take_last_status() == GPURT_PAUSED);
    let figures = statistics(2);
    assert_eq!((figures.allocated_bytes[0].current, figures.active_bytes[0].current), (0, 8 << 20));
    assert!(spans(2).iter().any(|span| span.active && !span.allocated));
    unsafe { SIM.capture_end(2, raw) }.unwrap();
    assert_eq!((gpurt_tensor_resume(), gpurt_tensor_resume()), (GPURT_OK, GPURT_INVALID_ARGUMENT));
    assert_eq!(gpurt_tensor_empty_cache(2), GPURT_OK);
    let figures = statistics(2);
    assert_eq!((figures.active_bytes[0].current, figures.reserved_bytes[0].current), (0, 0));
}

fn segment_changes(device: i32, block: *mut c_void) -> Vec<GpurtSegmentChange> {
    let (visit, mut list) = (collect::<GpurtSegmentChange>, Vec::new());
    let status = gpurt_tensor_segment_changes(device, block, Some(visit), (&raw mut list).cast());
    assert_eq!(status, GPURT_OK);
    list
}

#[test]
fn the_changes_keep_each_block_in_a_segment_and_add_up_to_the_spans() {
    let (_turn, first) = begin(7);
    let streams = [first, null_mut(), SIM.stream_create(7, 0).unwrap().0 as *mut c_void];
    // Every size is a multiple of this, so each unit has one stream.
    const UNIT: usize = 256 << 10;
    let units = |address: usize, size: usize| (address..address + size).step_by(UNIT);
    let (mut random, mut known, mut live) = (fastrand::Rng::with_seed(7), HashMap::new(), vec![]);
    let mut follow = |block| {
        for change in segment_changes(7, block) {
            for unit in units(change.address, change.size) {
                match change.gained {
                    true => assert_eq!(known.insert(unit, change.stream), None),
                    false => assert_eq!(known.remove(&unit), Some(change.stream)),
                }
            }
        }
        known.clone()
    };
    for step in 0..300 {
        let (size, stream) = (UNIT << random.usize(..8), streams[random.usize(..3)]);
        live.push(allocate(size, 7, stream));
        let (block, known) = (live[live.len() - 1], follow(live[live.len() - 1]));
        assert!(units(block as usize, size).all(|unit| known.get(&unit) == Some(&stream)));
        if live.len() > 12 {
            free(live.swap_remove(random.usize(..live.len())));
        }
        if step % 50 == 49 {
            assert_eq!(gpurt_tensor_empty_cache(7), GPURT_OK);
            let of = |span: GpurtSpan| units(span.address, span.size).zip(repeat(span.stream));
            assert_eq!(follow(null_mut()), spans(7).into_iter().flat_map(of).collect());
        }
    }
    live.into_iter().for_each(free);
    assert_eq!((gpurt_tensor_empty_cache(7), follow(null_mut()).len()), (GPURT_OK, 0));
}

#[test]
fn the_limit_covers_both_allocators_and_can_be_lifted() {
    let (_turn, stream) = begin(3);
    let mut beside = GpurtTensorStatistics::default();
    beside.reserved_bytes[0].current = 60 << 20;
    unsafe { gpurt_tensor_report_beside(3, &beside, SIZE) };
    assert_eq!(gpurt_tensor_set_limit(3, 100 * MIB), GPURT_OK);
    assert!(!allocate(30 * MIB, 3, stream).is_null() && allocate(30 * MIB, 3, stream).is_null());
    let message = unsafe { CStr::from_ptr(gpurt_last_error()) }.to_str().unwrap().to_owned();
    assert!(message.ends_with("the memory fraction is the cause"), "{message}");
    assert_eq!((gpurt_take_last_status(), statistics(3).refusals), (GPURT_OUT_OF_MEMORY, 1));
    assert_eq!(gpurt_tensor_set_limit(3, usize::MAX), GPURT_OK);
    assert!(!allocate(30 * MIB, 3, stream).is_null());
}

#[test]
fn bad_arguments_are_refused() {
    let (_turn, stream) = begin(4);
    let plain = unsafe { gpurt_alloc(512, 4, stream) };
    assert_eq!(unsafe { gpurt_tensor_free(plain, None) }, GPURT_UNKNOWN_POINTER);
    assert_eq!(unsafe { gpurt_tensor_record_stream(plain, 4, stream) }, GPURT_UNKNOWN_POINTER);
    assert!(gpurt_tensor_find(plain).size == 0 && gpurt_last_error().is_null());
    assert!(allocate(usize::MAX, 4, stream).is_null() && allocate(1, -1, stream).is_null());
    for status in [
        gpurt_tensor_set_limit(-1, 0),
        gpurt_tensor_reset_peaks(i32::MAX),
        gpurt_tensor_spans(4, None, null_mut()),
        gpurt_tensor_segment_changes(4, null_mut(), None, null_mut()),
        unsafe { gpurt_tensor_statistics(4, null_mut(), SIZE) },
        unsafe { gpurt_tensor_report_beside(4, null_mut(), SIZE) },
    ] {
        assert_eq!(status, GPURT_INVALID_ARGUMENT);
    }
}

fn in_region<T>(name: &CStr, work: impl FnOnce() -> T) -> T {
    assert_eq!(unsafe { gpurt_region_use(name.as_ptr()) }, GPURT_OK);
    let result = work();
    assert_eq!(unsafe { gpurt_region_use(std::ptr::null()) }, GPURT_OK);
    result
}

fn sleep(name: &CStr, contents: i32) -> i32 {
    unsafe { gpurt_region_sleep(name.as_ptr(), contents) }
}

fn wake(name: &CStr) -> i32 {
    unsafe { gpurt_region_wake(name.as_ptr()) }
}

fn region(name: &CStr) -> GpurtRegionStatistics {
    let (mut figures, size) = (Default::default(), size_of::<GpurtRegionStatistics>());
    assert_eq!(unsafe { gpurt_region_statistics(name.as_ptr(), &mut figures, size) }, GPURT_OK);
    figures
}

/// The allocated and the reserved MiB, on which the statistics and the spans must agree.
fn mebibytes(device: i32) -> [usize; 2] {
    let (figures, spans) = (statistics(device), spans(device));
    let counted =
        [figures.allocated_bytes, figures.reserved_bytes].map(|it| it[0].current as usize);
    let listed: [usize; 2] = [true, false].map(|only_live| {
        spans.iter().filter(|span| span.allocated || !only_live).map(|span| span.size).sum()
    });
    assert_eq!(counted, listed);
    counted.map(|bytes| bytes / MIB)
}

#[test]
fn sleeping_tensors_leave_the_statistics_and_can_be_freed() {
    let (_turn, stream) = begin(5);
    let outside = allocate(4 * MIB, 5, stream);
    let [kept, freed] =
        in_region(c"weights", || [4, 6].map(|size| allocate(size * MIB, 5, stream)));
    unsafe { SIM.fill(5, kept as u64, 7, 4 * MIB, gpu_sys::RawStream(stream as usize)) }.unwrap();
    assert_eq!((mebibytes(5), region(c"weights").held), ([14, 14], 10 * MIB as u64));

    gpurt_tensor_pause();
    assert_eq!(sleep(c"weights", GPURT_CONTENTS_KEEP), GPURT_INVALID_ARGUMENT);
    assert_eq!([gpurt_tensor_resume(), sleep(c"weights", GPURT_CONTENTS_KEEP)], [GPURT_OK; 2]);
    assert_eq!((mebibytes(5), region(c"weights").held, region(c"weights").asleep), ([4, 4], 0, 1));
    for device in [5, 6] {
        assert!(in_region(c"weights", || allocate(1, device, null_mut())).is_null());
        assert_eq!(gpurt_take_last_status(), GPURT_ASLEEP);
    }
    assert_eq!(unsafe { gpurt_tensor_record_stream(freed, 5, null_mut()) }, GPURT_OK);
    free(freed);
    assert_eq!((mebibytes(5), statistics(5).active[0].current), ([4, 4], 1));

    assert_eq!((wake(c"weights"), mebibytes(5), region(c"weights").host), (GPURT_OK, [8, 8], 0));
    let mut last = 0u8;
    let (from, raw) = (kept as u64 + 4 * MIB as u64 - 1, gpu_sys::RawStream(stream as usize));
    unsafe { SIM.copy(5, &raw mut last as u64, from, 1, raw).and(SIM.stream_synchronize(5, raw)) }
        .unwrap();
    assert_eq!(last, 7);
    [outside, kept].into_iter().for_each(free);
    assert_eq!((gpurt_tensor_empty_cache(5), mebibytes(5)), (GPURT_OK, [0, 0]));
    assert!(SIM.reports().is_empty(), "{:#?}", SIM.reports());
}

#[test]
fn a_limit_covers_the_heap_and_the_regions_that_are_awake() {
    let (_turn, stream) = begin(6);
    let swap = |from: &CStr, to: &CStr| unsafe {
        gpurt_region_swap(from.as_ptr(), GPURT_CONTENTS_DISCARD, to.as_ptr())
    };
    assert_eq!(gpurt_tensor_set_limit(6, 100 * MIB), GPURT_OK);
    let first = in_region(c"first", || allocate(60 * MIB, 6, stream));
    assert!(allocate(60 * MIB, 6, stream).is_null());
    assert!(in_region(c"second", || allocate(60 * MIB, 6, stream)).is_null());
    assert_eq!(sleep(c"first", GPURT_CONTENTS_DISCARD), GPURT_OK);
    // A plain block is in a region too, and is freed as any other.
    let second = in_region(c"second", || unsafe { gpurt_alloc(60 * MIB, 6, stream) });
    assert_eq!((wake(c"first"), region(c"first").asleep), (GPURT_OUT_OF_MEMORY, 1));

    assert_eq!([swap(c"second", c"first"), gpurt_tensor_set_limit(6, usize::MAX)], [GPURT_OK; 2]);
    assert_eq!(statistics(6).reserved_bytes[0].peak as usize, 60 * MIB);
    assert_eq!(
        [swap(c"first", c"second"), gpurt_record_stream(second, 6, null_mut())],
        [GPURT_OK; 2]
    );
    assert_eq!([c"first", c"second"].map(|name| region(name).held), [0, 60 * MIB as u64]);
    gpurt_take_last_status();
    unsafe { gpurt_free(second, 0, 6, stream) };
    free(first);
    assert_eq!([gpurt_take_last_status(), gpurt_trim(6)], [GPURT_OK; 2]);
    assert_eq!(region(c"second"), GpurtRegionStatistics::default());

    let wrong =
        [sleep(c"first", 3), sleep(c"frist", 0), unsafe { gpurt_region_wake(std::ptr::null()) }];
    assert_eq!(wrong, [GPURT_INVALID_ARGUMENT; 3]);
}

#[test]
fn a_limit_is_not_rounded_up_to_a_page() {
    let (_turn, stream) = begin(8);
    let kept = allocate(4096, 8, stream);
    assert_eq!(gpurt_tensor_set_limit(8, 101 * MIB), GPURT_OK);
    assert!(allocate(101 * MIB, 8, stream).is_null());
    assert_eq!(gpurt_take_last_status(), GPURT_OUT_OF_MEMORY);
    free(allocate(98 * MIB, 8, stream));
    assert_eq!(statistics(8).reserved_bytes[0].peak, 100 << 20);
    free(kept);
}

#[test]
fn the_half_of_a_swap_that_succeeded_holds_on_every_device() {
    let (_turn, stream) = begin(9);
    let large = in_region(c"large", || allocate(600 * MIB, 9, stream));
    assert_eq!(sleep(c"large", GPURT_CONTENTS_DISCARD), GPURT_OK);
    let small = in_region(c"small", || allocate(2 * MIB, 9, stream));
    let in_the_way = allocate(600 * MIB, 9, stream);
    let swapped =
        unsafe { gpurt_region_swap(c"small".as_ptr(), GPURT_CONTENTS_DISCARD, c"large".as_ptr()) };
    assert_eq!((swapped, region(c"small").asleep), (GPURT_OUT_OF_MEMORY, 1));
    assert!(in_region(c"small", || allocate(1, 10, null_mut())).is_null());
    assert_eq!(gpurt_take_last_status(), GPURT_ASLEEP);
    [large, small, in_the_way].into_iter().for_each(free);
}
