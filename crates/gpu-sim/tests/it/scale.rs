//! Sizes that would exhaust a laptop if the simulator committed what it hands out.

use gpu_sim::MemoryKind::{Device, Pinned};
use gpu_sim::{Driver, RawStream, Schedule};

use crate::rig::{MIB, Outcome, Rig, kinds};

#[test]
fn maps_fills_and_copies_the_whole_device() -> Outcome {
    let rig = Rig::sim(Schedule::Background);
    let pages: Vec<_> = (0..40_960).map(|_| rig.page(2 * MIB)).collect();
    let (stream, start, half) = (rig.stream(), rig.window(&pages, 2 * MIB), 40u64 << 30);
    assert_eq!(rig.memory_info(0)?.0, 0);
    unsafe {
        rig.fill(0, start, 1, half as usize, stream)?;
        rig.write(start + half - 1, &[2], stream);
        rig.copy(0, start + half, start, half as usize, stream)?;
    }
    assert_eq!(rig.read(start + 2 * half - 2, 2, stream), [1, 2]);
    assert_eq!(kinds(&rig.end()), []);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn pinned_memory_is_committed_where_it_is_touched() {
    let rig = Rig::sim(Schedule::Background);
    let last = rig.memory(Pinned, 64 << 30) + (64 << 30) - 1;
    rig.write(last, &[9], rig.stream());
    assert_eq!(unsafe { *(last as *const u8) }, 9);
}

#[test]
fn thousands_of_streams_come_and_go_with_no_synchronize() -> Outcome {
    let rig = Rig::sim(Schedule::Background);
    let (main, memory) = (rig.stream(), rig.memory(Device, 1));
    for round in 0..2000 {
        let stream = rig.stream_create(0, 0)?;
        unsafe {
            rig.fence(main, stream);
            rig.fill(0, memory, round as u8, 1, stream)?;
            rig.fence(stream, main);
            rig.stream_destroy(0, stream)?;
        }
    }
    assert_eq!(rig.read(memory, 1, main), [1999u32 as u8]);
    assert_eq!(kinds(&rig.end()), []);
    Ok(())
}

#[test]
fn the_legacy_stream_waits_for_hundreds_of_ended_threads() {
    let rig = Rig::sim(Schedule::Manual);
    let memory = rig.memory(Device, 200);
    for index in 0..200 {
        let sim = rig.driver.clone();
        let fill = move || unsafe { sim.fill(0, memory + index, 1, 1, RawStream::PER_THREAD) };
        std::thread::spawn(fill).join().unwrap().unwrap();
    }
    assert_eq!(rig.read(memory, 200, RawStream::LEGACY), [1; 200]);
    assert_eq!(kinds(&rig.end()), []);
}
