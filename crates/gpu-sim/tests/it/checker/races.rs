use std::sync::mpsc;
use std::thread;

use gpu_sim::MemoryKind::{Device, Pinned};
use gpu_sim::ReportKind::Race;
use gpu_sim::{Access, Driver, RawStream, Schedule, Sim};
use gpu_sys::EventFlags;

use super::finds;
use crate::rig::{LONG, MIB, Outcome, Rig};

/// Two writes to the same bytes on two streams, with `order` between them in the mended program.
#[track_caller]
fn is_ordered_by(order: impl Fn(&Rig<Sim>, RawStream, RawStream) -> Outcome) {
    finds(Race, |rig, mended| unsafe {
        let (first, second, memory) = (rig.stream(), rig.stream(), rig.memory(Device, 64));
        rig.fill(0, memory, 1, 64, first)?;
        if mended {
            order(rig, first, second)?;
        }
        rig.fill(0, memory, 2, 64, second)
    });
}

#[test]
fn a_wait_orders_also_through_a_destroyed_stream() {
    is_ordered_by(|rig, first, second| unsafe { rig.stream_wait(0, second, rig.recorded(first)) });
    is_ordered_by(|rig, first, second| unsafe {
        let between = rig.stream_create(0, 0)?;
        rig.fence(first, between);
        rig.fence(between, second);
        rig.stream_destroy(0, between)
    });
}

#[test]
fn a_device_record_orders() {
    is_ordered_by(|rig, _, second| unsafe {
        let event = rig.event(EventFlags::TIMING);
        rig.event_record_device(0, event)?;
        rig.stream_wait(0, second, event)
    });
}

#[test]
fn what_the_host_has_seen_orders_on_any_thread() {
    is_ordered_by(|rig, _, _| rig.synchronize(0));
    is_ordered_by(|rig, first, _| unsafe { rig.event_synchronize(0, rig.recorded(first)) });
    is_ordered_by(|rig, first, _| {
        let sim = rig.driver.clone();
        thread::spawn(move || unsafe { sim.stream_synchronize(0, first) }).join().unwrap()
    });
    is_ordered_by(|rig, first, _| {
        while !unsafe { rig.stream_query(0, first) }? {
            rig.step();
        }
        Ok(())
    });
    is_ordered_by(|rig, first, _| {
        let (done, signal) = mpsc::channel();
        rig.call(first, move || _ = done.send(()));
        while signal.try_recv().is_err() {
            rig.step();
        }
        Ok(())
    });
}

#[test]
fn work_that_happens_to_have_run_still_races() {
    finds(Race, |rig, mended| unsafe {
        let (first, second, memory) = (rig.stream(), rig.stream(), rig.memory(Device, 64));
        let (done, signal) = mpsc::channel();
        rig.launch(0, first, "early", &[Access::write(memory, 64)], move |_| _ = done.send(()))?;
        rig.step();
        signal.recv_timeout(LONG).unwrap();
        rig.fill(0, memory, 2, 64, if mended { first } else { second })
    });
}

#[test]
fn a_wait_covers_only_what_came_before_the_record() {
    finds(Race, |rig, mended| unsafe {
        let (first, second, memory) = (rig.stream(), rig.stream(), rig.memory(Device, 64));
        let early = rig.recorded(first);
        rig.fill(0, memory, 1, 64, first)?;
        rig.stream_wait(0, second, if mended { rig.recorded(first) } else { early })?;
        rig.fill(0, memory, 2, 64, second)
    });
}

#[test]
fn readers_share_and_a_writer_must_wait_for_each() {
    finds(Race, |rig, mended| unsafe {
        let (home, readers) = (rig.stream(), [rig.stream(), rig.stream()]);
        let memory = rig.memory(Device, 64);
        rig.fill(0, memory, 1, 64, home)?;
        for reader in readers {
            rig.fence(home, reader);
            rig.launch(0, reader, "read", &[Access::read(memory, 64)], |_| {})?;
        }
        readers[usize::from(!mended)..].iter().for_each(|&reader| rig.fence(reader, home));
        rig.fill(0, memory, 2, 64, home)
    });
}

#[test]
fn one_shared_byte_is_enough() {
    finds(Race, |rig, mended| unsafe {
        let memory = rig.memory(Pinned, 64);
        rig.fill(0, memory, 1, if mended { 32 } else { 33 }, rig.stream())?;
        rig.launch(0, rig.stream(), "read", &[Access::read(memory + 32, 32)], |_| {})
    });
}

#[test]
fn sees_through_second_mappings() {
    finds(Race, |rig, mended| unsafe {
        let (a, b) = (rig.page(2 * MIB), rig.page(2 * MIB));
        rig.fill(0, rig.window(&[a], 2 * MIB), 1, 64, rig.stream())?;
        let bytes = 2 * MIB + usize::from(!mended);
        rig.fill(0, rig.window(&[b, a], 2 * MIB), 2, bytes, rig.stream())
    });
}

#[test]
fn covers_pageable_memory() {
    finds(Race, |rig, mended| unsafe {
        let (first, second, memory) = (rig.stream(), rig.stream(), rig.memory(Device, 8));
        rig.write(memory, &[1; 8], first);
        let mut host = [0u8; 8];
        let target = host.as_mut_ptr() as u64;
        rig.copy(0, target, memory, 8, first)?;
        rig.copy(0, target, memory, 8, if mended { first } else { second })?;
        rig.synchronize(0)
    });
}

#[test]
fn a_reused_handle_is_another_stream() {
    finds(Race, |rig, mended| unsafe {
        let (old, memory) = (rig.stream_create(0, 0)?, rig.memory(Device, 64));
        rig.fill(0, memory, 1, 64, old)?;
        rig.stream_destroy(0, old)?;
        assert_eq!(rig.stream(), old);
        if mended { rig.synchronize(0) } else { rig.stream_synchronize(0, old) }?;
        rig.fill(0, memory, 2, 64, old)
    });
}

#[test]
fn only_the_legacy_stream_orders_with_a_threads_stream() {
    for other in [RawStream::PER_THREAD, RawStream::NULL] {
        finds(Race, |rig, mended| unsafe {
            let (sim, memory) = (rig.driver.clone(), rig.memory(Device, 64));
            let fill = move || sim.fill(0, memory, 1, 64, RawStream::PER_THREAD);
            thread::spawn(fill).join().unwrap()?;
            if mended {
                rig.fill(0, memory, 2, 64, RawStream::LEGACY)?;
            }
            rig.fill(0, memory, 3, 64, if mended || other.0 != 0 { other } else { rig.stream() })
        });
    }
}

#[test]
fn pool_memory_is_usable_only_after_its_allocation() {
    finds(Race, |rig, mended| unsafe {
        let (pool, first, second) = (rig.pool_create(0)?, rig.stream(), rig.stream());
        let memory = rig.pool_allocate(0, pool, 64, first)?;
        if mended {
            rig.fence(first, second);
        }
        rig.fill(0, memory, 1, 64, second)?;
        rig.fence(second, first);
        rig.pool_free(0, memory, first)?;
        rig.pool_destroy(0, pool)
    });
}

#[test]
fn a_device_synchronize_orders_only_its_own_work_and_what_that_waited_for() -> Outcome {
    for waited in [false, true] {
        let rig = Rig::new(Sim::builder().devices(2).schedule(Schedule::Manual).build());
        let (near, memory) = (rig.stream(), rig.memory(Pinned, 64));
        unsafe {
            rig.fill(0, memory, 1, 64, near)?;
            let far = rig.stream_create(1, 0)?;
            if waited {
                rig.stream_wait(1, far, rig.recorded(near))?;
            }
            rig.stream_destroy(1, far)?;
            rig.synchronize(1)?;
            rig.fill(1, memory, 2, 64, RawStream::LEGACY)?;
        }
        assert_eq!(rig.end().len(), usize::from(!waited));
    }
    Ok(())
}
