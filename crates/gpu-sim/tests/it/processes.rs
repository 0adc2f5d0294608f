//! Processes that share pages and words, and their death.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use gpu_sim::{Address, Driver, MemoryKind, RawStream, ReportKind, Schedule, Sim, Status};
use gpu_sys::{DriverResult, PageOptions};

use crate::rig::{LONG, MIB, Outcome, Rig, kinds, status};

const PAGE: usize = 2 * MIB;
const STREAM: RawStream = RawStream::LEGACY;

fn two(schedule: Schedule) -> Rig<Sim> {
    Rig::new(Sim::builder().processes(2).schedule(schedule).call_sites(false).build())
}

/// One page, and its address in each process.
fn shared(sim: &Sim) -> DriverResult<[Address; 2]> {
    let page = sim.page_create_with(0, PAGE, PageOptions::exportable())?;
    let pages = [page, sim.page_import(1, unsafe { sim.page_export(0, page) }?.as_fd())?];
    let addresses = [sim.reserve(0, PAGE)?, sim.reserve(1, PAGE)?];
    for (device, (address, page)) in (0..).zip(addresses.into_iter().zip(pages)) {
        unsafe {
            sim.map(device, address, PAGE, page)?;
            sim.grant_access(device, address, PAGE)?;
        }
    }
    Ok(addresses)
}

#[test]
fn processes_number_the_same_gpus_differently() -> Outcome {
    let sim = Sim::builder().devices(2).processes(2).build();
    let uuids = [0, 1, 2, 3].map(|ordinal| sim.device_uuid(ordinal).unwrap());
    assert!(uuids[..2] == uuids[2..] && uuids[0] != uuids[1]);
    let page = sim.page_create_with(1, PAGE, PageOptions::exportable())?;
    assert_eq!(sim.memory_info(3)?.0, sim.memory_info(2)?.0 - PAGE);
    let descriptor = unsafe { sim.page_export(1, page) }?;
    assert_eq!(status(sim.page_import(2, descriptor.as_fd())), Status::INVALID_DEVICE);
    sim.page_import(3, descriptor.as_fd()).map(drop)
}

#[test]
fn a_page_outlives_its_maker_and_goes_with_its_last_holder() -> Outcome {
    let rig = two(Schedule::Manual);
    let [first, second] = shared(&rig)?;
    let used = |device| rig.memory_info(device).map(|(free, total)| total - free);
    rig.allocate(1, MemoryKind::Device, MIB)?;
    unsafe {
        rig.fill(1, second, 1, 8, STREAM)?;
        rig.synchronize(1)?;
        rig.fill(1, second, 2, 8, STREAM)?;
    }
    rig.kill(1);
    assert_eq!(status(used(1)), Status::DEINITIALIZED);
    assert_eq!((rig.read(first, 8, STREAM), used(0)?), (vec![1; 8], PAGE));
    assert_eq!(kinds(&rig.reports()), []);

    let rig = two(Schedule::Manual);
    let [_, second] = shared(&rig)?;
    rig.kill(0);
    let used = || rig.memory_info(1).map(|(free, total)| total - free);
    unsafe { rig.fill(1, second, 1, 8, STREAM) }?;
    assert_eq!((rig.synchronize(1), used()?), (Ok(()), PAGE));
    Ok(())
}

#[test]
fn a_word_orders_two_processes_and_nothing_else_does() -> Outcome {
    for (waits, expected) in [(true, &[][..]), (false, &[ReportKind::Race])] {
        let rig = two(Schedule::Manual);
        let ([first, second], word) = (shared(&rig)?, rig.memory(MemoryKind::Pinned, 8));
        unsafe {
            (word as *mut u64).write(0);
            rig.fill(0, first, 1, 8, STREAM)?;
            rig.stream_write_value32(0, STREAM, word, 1)?;
            if waits {
                rig.stream_wait_value64(1, STREAM, word, 1)?;
            }
            rig.fill(1, second, 2, 8, STREAM)?;
        }
        rig.synchronize(1)?;
        assert_eq!(kinds(&rig.reports()), expected);
    }
    Ok(())
}

#[test]
fn a_wait_for_a_dead_process_is_a_deadlock() -> Outcome {
    let builder = Sim::builder().processes(2).patience(Duration::from_millis(20));
    let rig = Rig::new(builder.schedule(Schedule::Manual).build());
    let word = rig.memory(MemoryKind::Pinned, 8);
    unsafe {
        (word as *mut u64).write(0);
        rig.stream_write_value32(1, STREAM, word, 1)?;
        rig.stream_wait_value64(0, STREAM, word, 1)?;
    }
    rig.kill(1);
    assert_eq!(status(rig.synchronize(0)), Status::LAUNCH_TIMEOUT);
    assert_eq!(kinds(&rig.reports()), [ReportKind::Deadlock]);
    Ok(())
}

#[test]
fn a_store_by_the_host_is_seen_with_no_further_call() -> Outcome {
    let rig = two(Schedule::Background);
    let words = rig.memory(MemoryKind::Pinned, 16);
    let [gate, _, done, _] = unsafe { &*(words as *const [AtomicU32; 4]) };
    unsafe {
        (words as *mut u128).write(0);
        rig.stream_wait_value64(0, STREAM, words, 1)?;
        rig.stream_write_value32(0, STREAM, words + 8, 1)?;
    }
    gate.store(1, SeqCst);
    let start = Instant::now();
    while done.load(SeqCst) == 0 {
        assert!(start.elapsed() < LONG);
        std::thread::yield_now();
    }
    Ok(())
}

#[test]
fn a_write_to_a_read_only_mapping_is_reported() -> Outcome {
    let rig = two(Schedule::Manual);
    let [first, second] = shared(&rig)?;
    unsafe {
        rig.grant_read_access(1, second, PAGE)?;
        rig.fill(0, first, 1, 8, STREAM)?;
        assert_eq!(status(rig.fill(1, second, 2, 8, STREAM)), Status::INVALID_VALUE);
    }
    assert_eq!(kinds(&rig.reports()), [ReportKind::OutOfBounds]);
    Ok(())
}
