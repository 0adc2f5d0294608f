//! Bugs that only an allocator's annotations can show.

use gpu_sim::MemoryKind::{Device, Pinned};
use gpu_sim::ReportKind::*;
use gpu_sim::{Access, Address, Driver, RawStream, Schedule, Sim};
use gpu_sys::Annotation;

use super::finds;
use crate::rig::{MIB, Outcome, Rig, kinds};

fn allocated(sim: &Sim, address: Address, bytes: usize, stream: RawStream) {
    sim.annotate(Annotation::Allocated { address, bytes, device: 0, stream });
}

fn freed(sim: &Sim, address: Address, bytes: usize, stream: RawStream) {
    sim.annotate(Annotation::Freed { address, bytes, device: 0, stream });
}

fn host_access(sim: &Sim, address: Address, bytes: usize, write: bool) {
    sim.annotate(Annotation::HostAccess { address, bytes, write });
}

#[test]
fn use_after_free_is_reported_and_not_carried_out() {
    finds(UseAfterFree, |rig, mended| unsafe {
        let (stream, block) = (rig.stream(), rig.memory(Pinned, 64));
        allocated(rig, block, 64, stream);
        rig.fill(0, block, 1, 64, stream)?;
        freed(rig, block, 64, stream);
        if !mended {
            rig.fill(0, block, 2, 64, stream)?;
        }
        rig.synchronize(0).map(|()| assert_eq!(*(block as *const u8), 1))
    });
}

#[test]
fn use_through_a_stale_mapping() {
    finds(UseAfterFree, |rig, mended| unsafe {
        let (stream, page) = (rig.stream(), [rig.page(2 * MIB)]);
        let (old, new) = (rig.window(&page, 2 * MIB), rig.window(&page, 2 * MIB));
        allocated(rig, old, 64, stream);
        freed(rig, old, 64, stream);
        allocated(rig, new, 64, stream);
        rig.fill(0, if mended { new } else { old }, 1, 64, stream)?;
        freed(rig, new, 64, stream);
        Ok(())
    });
}

#[test]
fn out_of_bounds_on_either_side() {
    for (offset, bytes) in [(256, 65), (255, 64)] {
        finds(OutOfBounds, |rig, mended| unsafe {
            let (stream, slab) = (rig.stream(), rig.memory(Device, 1024));
            allocated(rig, slab + 256, 64, stream);
            let (offset, bytes) = if mended { (256, 64) } else { (offset, bytes) };
            let access = [Access::write(slab + offset, bytes)];
            rig.launch(0, stream, "write", &access, move |_| assert!(mended))?;
            freed(rig, slab + 256, 64, stream);
            Ok(())
        });
    }
}

#[test]
fn a_reused_block_is_uninitialised_again() {
    finds(UninitializedRead, |rig, mended| unsafe {
        let (stream, block) = (rig.stream(), rig.memory(Device, 64));
        for written in [64, if mended { 64 } else { 63 }] {
            allocated(rig, block, 64, stream);
            rig.fill(0, block, 1, written, stream)?;
            rig.read(block, 64, stream);
            freed(rig, block, 64, stream);
        }
        Ok(())
    });
}

#[test]
fn the_host_initialises_by_writing() {
    finds(UninitializedRead, |rig, mended| {
        let (stream, block) = (rig.stream(), rig.memory(Pinned, 64));
        allocated(rig, block, 64, stream);
        host_access(rig, block, 64, mended);
        rig.read(block, 64, stream);
        freed(rig, block, 64, stream);
        Ok(())
    });
}

#[test]
fn overlap_by_address_and_by_page() {
    for same_window in [true, false] {
        finds(Overlap, |rig, mended| {
            let (stream, page) = (rig.stream(), [rig.page(2 * MIB)]);
            let first = rig.window(&page, 2 * MIB);
            let window = if same_window { first } else { rig.window(&page, 2 * MIB) };
            let second = window + if mended { 64 } else { 63 };
            [first, second].into_iter().for_each(|block| allocated(rig, block, 64, stream));
            [first, second].into_iter().for_each(|block| freed(rig, block, 64, stream));
            Ok(())
        });
    }
}

#[test]
fn reuse_before_the_last_user_is_done() {
    finds(EarlyReuse, |rig, mended| unsafe {
        let (old, new, block) = (rig.stream(), rig.stream(), rig.memory(Device, 64));
        allocated(rig, block, 64, old);
        rig.fill(0, block, 1, 64, old)?;
        freed(rig, block, 64, old);
        if mended {
            rig.fence(old, new);
        }
        allocated(rig, block, 32, new);
        rig.fill(0, block, 2, 32, new)?;
        freed(rig, block, 32, new);
        Ok(())
    });
}

#[test]
fn a_free_that_forgets_a_reader() {
    finds(FreeInFlight, |rig, mended| unsafe {
        let (home, reader, block) = (rig.stream(), rig.stream(), rig.memory(Device, 64));
        allocated(rig, block, 64, home);
        rig.fill(0, block, 1, 64, home)?;
        rig.fence(home, reader);
        rig.launch(0, reader, "read", &[Access::read(block, 64)], |_| {})?;
        if mended {
            rig.fence(reader, home);
        }
        freed(rig, block, 64, home);
        Ok(())
    });
}

#[test]
fn the_host_reads_what_is_being_written() {
    finds(HostAccessInFlight, |rig, mended| unsafe {
        let (stream, memory) = (rig.stream(), rig.memory(Pinned, 64));
        rig.fill(0, memory, 1, 64, stream)?;
        if mended {
            rig.stream_synchronize(0, stream)?;
        }
        host_access(rig, memory, 64, false);
        Ok(())
    });
}

#[test]
fn the_host_may_read_but_not_write_what_is_being_read() {
    finds(HostAccessInFlight, |rig, mended| unsafe {
        let (stream, memory) = (rig.stream(), rig.memory(Pinned, 64));
        rig.copy(0, rig.memory(Device, 64), memory, 64, stream)?;
        host_access(rig, memory, 64, !mended);
        Ok(())
    });
}

#[test]
fn a_host_function_is_not_blamed_for_work_queued_after_it() -> Outcome {
    let rig = Rig::sim(Schedule::Manual);
    let (sim, stream, memory) = (rig.driver.clone(), rig.stream(), rig.memory(Pinned, 64));
    rig.call(stream, move || host_access(&sim, memory, 64, true));
    unsafe { rig.fill(0, memory, 1, 64, stream) }?;
    assert_eq!(kinds(&rig.end()), []);
    Ok(())
}

#[test]
fn a_block_is_freed_exactly_once() {
    for (kind, frees) in [(Leak, 0), (InvalidHandle, 2)] {
        finds(kind, |rig, mended| {
            let (stream, block) = (rig.stream(), rig.memory(Device, 64));
            allocated(rig, block, 64, stream);
            (0..if mended { 1 } else { frees }).for_each(|_| freed(rig, block, 64, stream));
            Ok(())
        });
    }
}

#[test]
fn unannotated_reuse_is_a_choice() -> Outcome {
    for (allowed, expected) in [(false, &[UseAfterFree][..]), (true, &[])] {
        let rig = Rig::new(Sim::builder().unannotated_reuse(allowed).build());
        let (stream, slab) = (rig.stream(), rig.memory(Device, 128));
        allocated(&rig, slab, 64, stream);
        unsafe { rig.fill(0, slab + 64, 1, 64, stream) }?;
        freed(&rig, slab, 64, stream);
        unsafe { rig.fill(0, slab, 1, 128, stream) }?;
        assert_eq!(kinds(&rig.end()), expected);
    }
    Ok(())
}
