use gpu_alloc::DriverPool;
use gpu_copy::{
    CoreError, Device, Direct, Error, Heap, Memory, Part, Rows, copy, copy_batch,
    enable_peer_access, to_vec, upload,
};
use gpu_testkit::{Capability, Outcome, Rig, Sim, on_both};

use crate::batch::{apply, scattered};
use crate::world::{Place, World, assert_same, copiers, define_gather, noise, quick};

/// Every shape of copy from device 0 to device 1, on the stream of each.
fn copies_across(rig: &Rig) -> Outcome {
    let (here, there) = (World::new(rig)?, World::on(&rig.devices()[1])?);
    let (bytes, parts) =
        (noise(90_001, 1), scattered(&mut fastrand::Rng::with_seed(1), 90_001, 9000));
    for (copier, stream) in copiers().iter().flat_map(|c| [(c, &here.stream), (c, &there.stream)]) {
        for place in [Place::Device, Place::Managed] {
            let (mut source, mut expected) = (here.holding(place, &bytes)?, noise(bytes.len(), 2));
            let mut target = there.holding(Place::Device, &expected)?;
            copier.copy_batch(source.all(), target.all(), &parts, stream)?;
            copier.copy_2d(source.all(), target.all(), Rows::new(2, 3).source_pitch(9), stream)?;
            apply(&parts, &bytes, &mut expected);
            apply(
                &[Part { from: 0, to: 0, len: 3 }, Part { from: 9, to: 3, len: 3 }],
                &bytes,
                &mut expected,
            );
            assert_same(&there.read(&mut target)?, &expected, stream);

            copier.copy(source.all(), target.all(), stream)?;
            gpu_copy::fill(source.all(), 0, &here.stream)?;
            assert_same(&there.read(&mut target)?, &bytes, stream);
        }
    }
    Ok(())
}

on_both! { two_gpus:
    fn copies_go_through_the_host_without_peer_access(rig) {
        copies_across(rig)?;
    }

    fn copies_work_after_asking_for_peer_access(rig) {
        assert_eq!(enable_peer_access(&rig.devices()[..2], (0, 0)).len(), 2);
        copies_across(rig)?;
    }

    fn peer_access_covers_present_and_future_memory_of_every_allocator(rig) {
        let [owner, user, ..] = rig.devices() else { unreachable!() };
        rig.sim().into_iter().for_each(|sim| define_gather(sim));
        let (stream, far, near) = (user.stream()?, owner.stream()?, Heap::new(user)?);
        let allocators = || -> gpu_alloc::Result<[Memory; 3]> {
            Ok([Heap::new(owner)?.into(), DriverPool::new(owner)?.into(), Direct::device(owner)?.into()])
        };
        let (early, bytes) = (allocators()?, noise(1000, 3));
        let mut buffers = early.iter().map(|memory| upload(memory, &bytes, &far)).collect::<Result<Vec<_>, _>>()?;
        let linked = enable_peer_access(&rig.devices()[..2], (0, 0)).iter().all(|link| link.result.is_ok());
        for memory in early.iter().chain(&allocators()?) {
            let mut buffer = memory.alloc(40 << 20, &far)?;
            copy(&bytes, &mut buffer.view_mut(..1000)?, &far)?;
            buffers.push(buffer);
        }
        let parts = [0, 300, 600].map(|at| Part { from: at, to: at, len: 7 });
        for buffer in &buffers {
            let (mut target, mut expected) = (near.zeroed(1000, &stream)?, vec![0; 1000]);
            copy_batch(buffer, &mut target, &parts, &stream)?;
            apply(&parts, &bytes, &mut expected);
            assert_eq!(to_vec(&target, &stream)?, expected);
        }
        // A kernel faults on memory that has not been opened to it.
        assert!(rig.sim().is_none_or(|sim| linked && sim.calls_to("launch_kernel") == 9));
    }

    fn a_stream_that_reaches_neither_end_is_refused(rig) {
        let (World { stream, memory, .. }, other) = (&World::new(rig)?, rig.devices()[1].stream()?);
        let mut buffer = memory.zeroed::<u8>(1, stream)?;
        for error in [copy(&[1], &mut buffer, &other).unwrap_err(), gpu_copy::fill(&mut buffer, 1, &other).unwrap_err()] {
            assert_eq!(error.to_string(), "the buffer belongs to device 0, and was used on device 1");
        }
    }
}

#[test]
fn a_stitched_block_is_open_to_peers() {
    for early in [true, false] {
        Rig::on_sim(quick().devices(2), |rig| {
            let (World { stream, memory, .. }, there) =
                (&World::new(rig)?, World::on(&rig.devices()[1])?);
            let enable = |now: bool| {
                assert!(!now || enable_peer_access(rig.devices(), (0, 0))[0].result.is_ok())
            };
            enable(early);
            let mut blocks =
                Vec::from_iter((0..8).map(|_| memory.alloc::<u8>(64 << 20, stream).ok()));
            blocks.iter_mut().step_by(2).for_each(|block| *block = None);
            let stitched = memory.zeroed::<u8>(192 << 20, stream)?;
            assert!(memory.heap_statistics()?.windows > 0);
            enable(!early);
            let mut target = upload(&there.memory, &[1; 3], &there.stream)?;
            let parts = [0, 1, 2].map(|to| Part { from: to * (90 << 20), to, len: 1 });
            copy_batch(&stitched, &mut target, &parts, &there.stream)?;
            assert_eq!(
                (to_vec(&target, &there.stream)?, rig.sim().unwrap().calls_to("launch_kernel")),
                (vec![0; 3], 1)
            );
            Ok(())
        });
    }
}

#[test]
fn each_ordered_pair_from_the_minimum_gets_a_result() {
    let aged = quick()
        .devices(3)
        .configure(|ordinal, device| device.compute_capability = (7 + ordinal, 5).into());
    Rig::on_sim(aged, |rig| {
        for _ in 0..2 {
            let links = enable_peer_access(rig.devices(), (8, 0));
            let found = links
                .iter()
                .map(|link| (link.user.ordinal(), link.owner.ordinal(), link.result.is_ok()));
            assert_eq!(Vec::from_iter(found), [(1, 2, true), (2, 1, true)]);
        }
        Ok(())
    });
    Rig::on_sim(quick().devices(2).without(Capability::PeerAccess), |rig| {
        let links = enable_peer_access(rig.devices(), (0, 0));
        assert!(matches!(
            links[1].result,
            Err(Error::Core(CoreError::Unsupported { device: 1, .. }))
        ));
        copies_across(rig)
    });
}

#[test]
fn buffers_of_another_driver_are_refused() {
    Rig::on_sim(quick(), |rig| {
        let (here, there) = (World::new(rig)?, World::on(&Device::with_driver(Sim::new(), 0)?)?);
        for (from, to) in [
            (Place::Device, Place::Device),
            (Place::Pinned, Place::Device),
            (Place::Device, Place::Pageable),
        ] {
            let error =
                copy(there.holding(from, &[1])?.all(), here.holding(to, &[0])?.all(), &here.stream)
                    .unwrap_err();
            assert!(matches!(error, Error::Core(CoreError::WrongDriver { .. })), "{error}");
        }
        Ok(())
    });
}
