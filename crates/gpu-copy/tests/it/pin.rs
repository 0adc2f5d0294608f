use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use gpu_copy::{Device, Heap, copy, pin, to_device, to_vec, upload, with_pinned};
use gpu_testkit::{Rig, on_both};

use crate::world::{World, assert_same, noise, quick};

on_both! {
    fn a_pinned_vec_is_copied_where_it_lies(rig) {
        let (World { stream, memory, .. }, bytes) = (&World::new(rig)?, noise(100_001, 1));
        let mine = bytes.clone();
        let (address, pinned) = (mine.as_ptr() as u64, pin(mine, stream)?);
        assert_eq!(pinned.address(), address);
        let buffer = upload(memory, &pinned, stream)?;
        drop(pinned);
        assert_same(&to_vec(&buffer, stream)?, &bytes, "pinned");
        assert!(pin(Vec::<u8>::new(), stream)?.is_empty());
    }

    fn borrowed_memory_is_at_rest_when_it_comes_back_even_from_a_panic(rig) {
        let (World { stream, memory, .. }, [other]) = (&World::new(rig)?, rig.streams());
        let source = upload(memory, &noise(9001, 2), stream)?;
        for panics in [false, true] {
            let mut mine = vec![0; 9004];
            let outcome = catch_unwind(AssertUnwindSafe(|| with_pinned(&mut mine[3..], stream, |mut view| {
                let stall = rig.stall(&other);
                copy(&source, &mut view, &other).unwrap();
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(20));
                    drop(stall);
                });
                assert!(!panics, "on purpose");
            })));
            assert_eq!(outcome.is_ok_and(|result| result.is_ok()), !panics);
            assert_same(&mine[3..], &noise(9001, 2), panics);
        }
    }
}

#[test]
fn only_an_integrated_gpu_takes_a_vec_without_a_copy() {
    for integrated in [false, true] {
        Rig::on_sim(quick().configure(|_, device| device.integrated = integrated), |rig| {
            let (World { stream, memory, .. }, vec, sim) =
                (&World::new(rig)?, vec![5u32; 99], rig.sim().unwrap());
            let (address, mut buffer) = (vec.as_ptr() as u64, to_device(memory, vec, stream)?);
            assert_eq!(
                (buffer.address() == address, sim.calls_to("copy") == 0),
                (integrated, integrated)
            );
            gpu_copy::fill(&mut buffer.view_mut(2..)?, 6, stream)?;
            assert_eq!(to_vec(&buffer.view(..3)?, stream)?, [5, 5, 6]);

            sim.fail_call(
                0,
                if integrated { gpu_sim::Status::NOT_SUPPORTED } else { gpu_sim::Status::UNKNOWN },
            );
            assert_eq!(to_device(memory, vec![1u8], stream).is_ok(), integrated);
            Ok(())
        });
    }
}

#[test]
fn borrowed_memory_waits_for_another_device_though_its_own_has_broken() -> gpu_copy::Result<()> {
    let sim = quick().devices(2).build();
    let devices = Device::list(sim.clone(), (0, 0))?;
    let (home, far) = (devices[0].stream()?, devices[1].stream()?);
    let (source, mut mine) = (upload(&*Heap::new(&devices[1])?, &[7u8; 64], &far)?, [0; 64]);
    let (hold, waits) = (sim.hold(1, far.raw()), sim.calls_to("stream_synchronize"));
    thread::scope(|scope| {
        scope.spawn(|| {
            while sim.calls_to("stream_synchronize") == waits {
                thread::yield_now();
            }
            sim.poison(0, gpu_sim::Status::ILLEGAL_ADDRESS);
            thread::sleep(Duration::from_millis(50));
            drop(hold);
        });
        assert!(with_pinned(&mut mine, &home, |mut view| copy(&source, &mut view, &far)).is_err());
        assert_eq!(mine, [7; 64]);
    });
    Ok(())
}
