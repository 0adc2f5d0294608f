use std::time::Duration;

use gpu_copy::{Copier, CoreError, Error, copy, copy_host, fill, to_vec, upload};
use gpu_testkit::on_both;

use crate::world::{PLACES, Place, World, assert_same, copiers, noise, pairs, with_part};

on_both! {
    fn every_pair_of_kinds_at_odd_sizes_and_offsets(rig) {
        let world = World::new(rig)?;
        for (copier, (from, to)) in copiers().iter().flat_map(|c| pairs().map(move |pair| (c, pair))) {
            for len in [0, 1, 4099, 150_001] {
                let (bytes, mut expected) = (noise(len + 3, 1), noise(len + 12, 2));
                let (mut source, mut target) = (world.holding(from, &bytes)?, world.holding(to, &expected)?);
                with_part!(&mut source, 3.., |source| {
                    with_part!(&mut target, 5..5 + len, |target| copier.copy(source, target, &world.stream))
                })?;
                expected[5..5 + len].copy_from_slice(&bytes[3..]);
                assert_same(&world.read(&mut target)?, &expected, (from, to, len));
            }
        }
    }

    fn more_than_the_ring_holds_goes_up_and_down(rig) {
        let (world, bytes) = (World::new(rig)?, noise(if rig.sim().is_some() { 9 << 20 } else { 200 << 20 } + 77, 3));
        let buffer = upload(&world.memory, &bytes[1..], &world.stream)?;
        assert_same(&to_vec(&buffer, &world.stream)?, &bytes[1..], "default");
        let copier = Copier::builder().ring_bytes(4 << 20).build();
        let buffer = copier.upload(&world.memory, &bytes, &world.stream)?;
        assert_same(&copier.to_vec(&buffer, &world.stream)?, &bytes, "small ring");
        assert!((1..=4 << 20).contains(&copier.staging_bytes(rig.device())?));
    }

    fn a_source_changed_after_the_call_does_not_change_what_arrives(rig) {
        let World { stream, memory, .. } = &World::new(rig)?;
        for len in [1, 5000, 16_384, 70_001, 1_000_001] {
            // Unstalled, this also takes the staging memory, which a stalled GPU may not give.
            let mut buffer = upload(memory, &noise(4 << 20, 0), stream)?;
            stream.synchronize()?;
            let (mut source, stall) = (noise(len, 4), rig.stall(stream));
            let transfer = copy(&source, &mut buffer.view_mut(..len)?, stream)?;
            source.fill(0);
            assert!(transfer.is_queued() && !transfer.is_complete()?);
            drop(stall);
            assert_same(&to_vec(&buffer.view(..len)?, stream)?, &noise(len, 4), len);
        }
    }

    fn a_pinned_source_cannot_be_written_until_it_has_been_read(rig) {
        let World { stream, memory, pinned, .. } = &World::new(rig)?;
        let (mut source, mut target) = (upload(pinned, &[7u8; 999], stream)?, memory.zeroed(999, stream)?);
        let stall = rig.stall(stream);
        copy(&source, &mut target, stream)?;
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(30));
            drop(stall);
        });
        assert!(!copy_host(&[0; 999], &mut source)?.is_queued());
        assert_eq!(to_vec(&target, stream)?, [7; 999]);
    }

    fn a_transfer_is_polled_timed_out_and_awaited_apart_from_later_work(rig) {
        let World { stream, memory, .. } = &World::new(rig)?;
        let (source, mut target) = (upload(memory, &[1u32, 2], stream)?, memory.zeroed(2, stream)?);
        copy(&source, &mut target, stream)?.synchronize()?;
        let before = rig.stall(stream);
        let transfer = Copier::new().labelled("ids").copy(&source, &mut target, stream)?;
        let _after = rig.stall(stream);
        let late = transfer.synchronize_timeout(Duration::from_millis(1)).unwrap_err();
        assert!(matches!(late.unlabelled(), Error::Core(CoreError::Timeout { .. })));
        assert!(late.to_string().starts_with("ids: work on device"), "{late}");
        drop(before);
        pollster::block_on(transfer.clone().into_future())?;
        assert!(transfer.is_complete()? && transfer.is_queued());
    }

    fn host_copies_run_at_once_or_in_stream_order(rig) {
        let World { stream, pinned, .. } = &World::new(rig)?;
        let (ordered, [other]) = (Copier::new().in_stream_order(), rig.streams());
        let (source, mut target) = (upload(pinned, &noise(70_001, 5), stream)?, pinned.zeroed(70_001, stream)?);
        ordered.copy(&source, &mut target, stream)?.synchronize()?;

        let stall = rig.stall(&other);
        assert!(!fill(&mut target, 1, &other)?.is_queued());
        assert!(!copy(&[2], &mut target.view_mut(..1)?, &other)?.is_queued());
        assert_eq!(target.as_slice()?[..2], [2, 1]);
        let transfer = ordered.copy(&source, &mut target, &other)?;
        assert!(!transfer.is_complete()?);
        drop(stall);
        assert_same(target.as_slice()?, &noise(70_001, 5), "ordered");

        other.wait_for(stream)?;
        assert!(!ordered.copy(&[3u8], &mut [0], &other)?.is_queued() && other.is_idle()?);
    }

    fn a_copy_follows_a_write_on_another_stream(rig) {
        let (World { stream, memory, .. }, [other]) = (&World::new(rig)?, rig.streams());
        let (mut source, mut target) = (memory.zeroed::<u8>(9, stream)?, memory.zeroed(9, stream)?);
        copy(&source, &mut target, stream)?.synchronize()?;
        let stall = rig.stall(&other);
        fill(&mut source, 6, &other)?;
        assert!(!copy(&source, &mut target, stream)?.is_complete()?);
        drop(stall);
        assert_eq!(to_vec(&target, stream)?, [6; 9]);
    }

    fn default_streams_work(rig) {
        let (world, bytes) = (World::new(rig)?, noise(600_001, 6));
        for stream in [rig.device().default_stream(), rig.device().per_thread_stream()] {
            assert_same(&to_vec(&upload(&world.memory, &bytes, &stream)?, &stream)?, &bytes, &stream);
        }
    }

    fn a_fill_sets_elements_of_any_size_and_alignment(rig) {
        fn check<const N: usize>(world: &World, value: [u8; N]) -> gpu_copy::Result<()> where [u8; N]: gpu_copy::Pod {
            for (start, len) in [(0, 0), (1, 1), (4, 3), (2, 40_001)] {
                let mut buffer = world.memory.zeroed::<u8>(start + N * len + 1, &world.stream)?;
                fill(&mut buffer.view_mut(start..start + N * len)?.cast()?, value, &world.stream)?;
                let expected = [vec![0; start], value.repeat(len), vec![0]].concat();
                assert_same(&to_vec(&buffer, &world.stream)?, &expected, (value, start, len));
            }
            Ok(())
        }
        let world = World::new(rig)?;
        check(&world, [9, 9, 9])?;
        check(&world, [1, 2])?;
        check(&world, [1, 2, 1])?;
        check(&world, [1, 2, 3, 4])?;
        check(&world, [1, 2, 3, 4, 1, 2, 3, 4])?;
        check(&world, 0.1f64.to_ne_bytes())?;
        for (place, copier) in PLACES.into_iter().zip([Copier::new(), Copier::new().in_stream_order()].iter().cycle()) {
            let mut end = world.holding(place, &[1; 5])?;
            assert_eq!(copier.fill(end.all(), 8, &world.stream)?.is_queued(), place != Place::Pageable);
            assert_eq!(world.read(&mut end)?, [8; 5]);
        }
    }

    fn unequal_lengths_move_nothing(rig) {
        let world = World::new(rig)?;
        for (from, to) in pairs() {
            let mut target = world.holding(to, &[0; 2])?;
            let error = copy(world.holding(from, &[1; 3])?.all(), target.all(), &world.stream).unwrap_err();
            assert!(matches!(error, Error::LengthMismatch { from: 3, to: 2 }), "{error}");
            assert_eq!(world.read(&mut target)?, [0; 2]);
        }
        assert_eq!(to_vec(&upload(&world.memory, &[(); 3], &world.stream)?, &world.stream)?, [(); 3]);
    }
}

#[test]
fn host_copies_need_no_device() {
    for len in [0, 1, 1023, (9 << 20) + 5] {
        let (from, mut to) = (noise(len + 1, 7).into_boxed_slice(), vec![0; len + 3]);
        let transfer =
            Copier::builder().threads(4).build().copy_host(&from[1..], &mut to[3..]).unwrap();
        assert!(!transfer.is_queued() && pollster::block_on(transfer.into_future()).is_ok());
        assert_same(&to, &[&[0; 3], &from[1..]].concat(), len);
    }
}

#[test]
fn a_pageable_copy_in_stream_order_comes_after_unrelated_work() {
    gpu_testkit::Rig::on_sim(
        crate::world::quick().schedule(gpu_testkit::Schedule::Manual),
        |rig| {
            let World { stream, memory, .. } = &World::new(rig)?;
            let _unrelated = memory.zeroed::<u8>(8, stream)?;
            copy(&[3u8], &mut [0], stream)?;
            assert!(!stream.is_idle()?);
            Copier::new().in_stream_order().copy(&[3u8], &mut [0], stream)?;
            assert!(stream.is_idle()?);
            Ok(())
        },
    );
}
