//! Publishing and attaching.

use std::time::Duration;

use gpu_alloc::Heap;
use gpu_copy::to_vec;
use gpu_share::{Error, Layout, Notice, Uuid};
use gpu_testkit::{Capability, Rig};

use crate::world::{LONG, WEIGHT, World, on_sim, two_processes, until};

on_both! {
    fn an_attacher_reads_typed_tensors(world) {
        let (published, attached) = (world.publish()?, world.attach()?);
        assert_eq!(attached.layout(), published.layout());
        assert_eq!(attached.layout().entry("weight")?.shape(), [2, 3]);
        assert_eq!(to_vec(&attached.view::<f32>("weight")?, &world.second)?, WEIGHT);
        assert_eq!(to_vec(&published.view::<f32>("weight")?, &world.first)?, WEIGHT);
        fails!(attached.view::<u32>("weight"), Error::WrongType { asked: "U32", .. });
        fails!(attached.bytes("other"), Error::NoSuchTensor { .. });
    }

    fn publishing_waits_for_writes_on_any_stream(world) {
        let mut draft = Layout::new().add::<u8>("x", &[64])?.allocate(world.first.device())?;
        world.rig.delay(&world.first);
        draft.view_mut::<u8>("x")?.fill_bytes(7, &world.first)?;
        let _published = draft.publish(world.endpoint.listen()?)?;
        assert_eq!(to_vec(&world.attach()?.bytes("x")?, &world.second)?, [7; 64]);
    }

    fn the_whole_page_holds_nothing_but_what_was_written(world) {
        let page = 2 << 20;
        let mut old = Layout::new().add::<u8>("old", &[page])?.allocate(world.first.device())?;
        old.view_mut::<u8>("old")?.fill_bytes(0xEE, &world.first)?;
        drop(old);
        let (_published, attached) = (world.publish()?, world.attach()?);
        let start = attached.bytes("weight")?.address();
        let whole = unsafe { gpu_alloc::Buffer::<f32>::from_raw(start, page / 4, &world.second, ()) }?;
        let found = to_vec(&whole, &world.second)?;
        assert!(found[..6] == WEIGHT && found[6..].iter().all(|rest| rest.to_bits() == 0));
    }

    fn the_memory_outlives_its_owner(world) {
        let (published, attached) = (world.publish()?, world.attach()?);
        attached.watch_owner(Duration::ZERO)?;
        drop(published);
        fails!(attached.watch_owner(LONG), Error::PeerGone);
        fails!(world.attach(), Error::NoSuchName { .. });
        assert_eq!(to_vec(&attached.view::<f32>("weight")?, &world.second)?, WEIGHT);
    }

    fn the_owner_knows_who_is_attached(world) {
        let (published, attached) = (world.publish()?, world.attach()?);
        let (status, me) = (world.endpoint.status()?, attached.owner().clone());
        assert_eq!((me.id, status.gpu), (std::process::id(), Uuid::of(world.first.device())?));
        assert_eq!((&status.layout, &status.owner), (published.layout(), &me));
        assert!(status.attached == [me.clone()] && published.attached() == status.attached);
        drop(attached);
        assert!(matches!(published.next_notice(LONG), Some(Notice::Attached(who)) if who == me));
        assert!(matches!(published.next_notice(LONG), Some(Notice::Left(who)) if who == me));
        assert_eq!(world.endpoint.status()?.attached, []);
    }

    fn a_graph_keeps_the_tensors_that_it_reads(world) {
        let (published, attached, stream) = (world.publish()?, world.attach()?, &world.second);
        let mut out = Heap::new(stream.device())?.zeroed::<f32>(6, stream)?;
        let (graph, ()) = stream.capture(|stream| -> gpu_core::Result<()> {
            Ok(gpu_copy::copy(&attached.view::<f32>("weight")?, &mut out, stream).map(drop)?)
        })?;
        drop((published, attached));
        graph.replay()?;
        assert_eq!(to_vec(&out, stream)?, WEIGHT);
    }

    fn the_drop_waits_for_queued_reads(world) {
        let (_published, attached, stream) = (world.publish()?, world.attach()?, &world.second);
        let mut out = Heap::new(stream.device())?.zeroed::<f32>(6, stream)?;
        world.rig.delay(stream);
        gpu_copy::copy(&attached.view::<f32>("weight")?, &mut out, stream)?;
        drop(attached);
        assert_eq!(to_vec(&out, stream)?, WEIGHT);
    }

    fn empty_tensors_and_layouts_can_be_published(world) {
        for layout in [Layout::new(), Layout::new().add::<f32>("none", &[0, 5])?.clone()] {
            let _published = layout.allocate(world.first.device())?.publish(world.endpoint.listen()?)?;
            let attached = world.attach()?;
            assert_eq!(attached.layout(), &layout);
            assert!(layout.entries().is_empty() || attached.view::<f32>("none")?.is_empty());
        }
    }

    fn most_of_the_device_can_be_published_at_once(world) {
        let bytes = world.first.device().memory_info()?.free / 8 * 7;
        let mut draft = Layout::new().add::<u8>("x", &[bytes])?.allocate(world.first.device())?;
        draft.view_mut::<u8>("x")?.narrow(bytes - 2..)?.fill_bytes(9, &world.first)?;
        let (_published, attached) = (draft.publish(world.endpoint.listen()?)?, world.attach()?);
        assert_eq!(to_vec(&attached.bytes("x")?.narrow(bytes - 3..)?, &world.second)?, [0, 9, 9]);
    }

    fn more_than_the_device_has_is_out_of_memory(world) {
        let device = world.first.device();
        let bytes = 2 * device.memory_info()?.total;
        let error = Layout::new().add::<u8>("x", &[bytes])?.allocate(device).unwrap_err();
        assert!(error.is_out_of_memory() && error.to_string().contains("free on the device"), "{error}");
    }
}

#[test]
fn a_killed_owner_leaves_the_memory_to_its_last_holder() {
    on_sim(|world| {
        let (published, attached) = (world.publish()?, world.attach()?);
        world.rig.sim().unwrap().kill(0);
        drop(published);
        let memory = world.second.device().memory_info()?;
        assert_eq!(memory.total - memory.free, 2 << 20);
        assert_eq!(to_vec(&attached.view::<f32>("weight")?, &world.second)?, WEIGHT);
        Ok(())
    });
}

#[test]
fn a_thread_that_waits_for_a_notice_holds_up_no_other() {
    on_sim(|world| {
        let published = world.publish()?;
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| published.next_notice(LONG));
            (0..20)
                .for_each(|_| assert!(published.next_notice(Duration::from_millis(1)).is_none()));
            let _attached = world.attach()?;
            assert!(matches!(waiting.join().unwrap(), Some(Notice::Attached(_))));
            Ok(())
        })
    });
}

#[test]
fn another_gpu_can_copy_from_attached_tensors() {
    Rig::on_sim(two_processes().devices(2), |rig| {
        let (world, devices) = (World::new(rig), &rig.devices()[2..]);
        let (_published, attached) = (world.publish()?, unsafe { world.endpoint.attach(devices) }?);
        for stream in [devices[0].stream()?, devices[1].stream()?] {
            let mut out = Heap::new(&devices[1])?.zeroed::<f32>(6, &world.second)?;
            gpu_copy::copy(&attached.view::<f32>("weight")?, &mut out, &stream)?;
            assert_eq!(to_vec(&out, &world.second)?, WEIGHT);
        }
        Ok(())
    });
}

#[test]
fn devices_are_matched_by_identity() {
    Rig::on_sim(two_processes().devices(2), |rig| {
        let (world, devices) = (World::new(rig), rig.devices());
        let _published = world.publish()?;
        fails!(world.attach(), Error::NoSuchGpu { offered: 1, .. });
        let attached = unsafe { world.endpoint.attach(&[devices[3].clone(), devices[2].clone()]) }?;
        assert_eq!(attached.device(), &devices[2]);
        Ok(())
    });
}

#[test]
fn thousands_of_tensors_take_one_page_and_one_descriptor() {
    on_sim(|world| {
        let mut layout = Layout::new();
        (0..3000)
            .try_for_each(|n| layout.add::<u16>(&format!("layer.{n}"), &[n, 2048]).map(drop))?;
        let published = layout.allocate(world.first.device())?.publish(world.endpoint.listen()?)?;
        assert_eq!(world.attach()?.view::<u16>("layer.2999")?.len(), 2999 * 2048);
        until(|| published.attached().is_empty());
        let calls = ["page_create", "page_export", "page_import"];
        assert_eq!(calls.map(|call| world.rig.sim().unwrap().calls_to(call)), [1; 3]);
        Ok(())
    });
}

#[test]
fn a_bad_entry_is_refused_and_changes_nothing() -> gpu_testkit::Outcome {
    let mut layout = Layout::new();
    let before = layout.add::<u8>("x", &[1])?.clone();
    fails!(layout.add::<u8>("x", &[1]), Error::BadEntry { .. });
    fails!(layout.add::<u64>("y", &[usize::MAX / 4]), Error::BadEntry { .. });
    fails!(layout.add::<u8>("y", &[1; 65]), Error::BadEntry { .. });
    fails!(layout.add::<u8>(&"y".repeat(5000), &[1]), Error::BadEntry { .. });
    fails!(layout.add_blocks::<u8>("y", 0, &[1]), Error::BadEntry { .. });
    fails!(layout.add_blocks::<u8>("y", 1 << 30, &[1]), Error::BadEntry { .. });
    assert_eq!(layout, before);
    Ok(())
}

#[test]
fn a_device_without_pages_says_so() {
    Rig::on_sim(two_processes().without(Capability::VirtualMemory), |rig| {
        let refused = Layout::new().allocate(rig.device());
        fails!(refused, Error::Core(gpu_share::CoreError::Unsupported { .. }));
        Ok(())
    });
}
