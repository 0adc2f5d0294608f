//! Regions: what a sleep gives back, and what a wake restores.

mod failures;
mod random;
mod safety;

use gpu_alloc::{
    Allocator, AsView, Buffer, Contents, Error, GraphPool, Heap, Region, Result, Stream,
};
use gpu_testkit::{Capability, Rig, Sim, on_both};

use crate::MIB;
use crate::transfer::{copy, runs};

fn filled(
    region: &gpu_alloc::Memory,
    len: usize,
    value: u8,
    stream: &Stream,
) -> Result<Buffer<u8>> {
    let mut buffer = region.alloc(len, stream)?;
    buffer.fill_bytes(value, stream).map(|()| buffer)
}

/// Whether a few bytes at each end, and in each MiB, are `value`.
fn holds(buffer: &impl AsView<u8>, value: u8, stream: &Stream) -> Result<bool> {
    let view = buffer.as_view();
    let starts = Vec::from_iter((0..view.len() - 16).step_by(MIB).chain([view.len() - 16]));
    let mut host = crate::transfer::pinned(16 * starts.len(), stream)?;
    for (start, mut to) in starts.into_iter().zip(host.chunks_mut(16)?) {
        copy(&view.view(start..start + 16)?, &mut to, stream)?;
    }
    Ok(host.as_slice()?.iter().all(|&byte| byte == value))
}

fn is_asleep<T>(result: Result<T>) -> bool {
    matches!(result, Err(Error::Asleep { .. }))
}

/// The driver's copies so far, where they can be counted.
fn copies(rig: &Rig) -> Option<u64> {
    rig.sim().map(|sim| sim.calls_to("copy"))
}

on_both! {
    fn a_graph_replays_on_the_same_bytes_after_each_wake(rig) {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let mut weights = filled(&region, 37 * MIB + 256, 3, &stream)?;
        weights.view_mut(20 * MIB + 1..)?.fill_bytes(4, &stream)?;
        let small = filled(&region, 100, 5, &stream)?;
        let mut output = Heap::new(rig.device())?.alloc::<u8>(8, &stream)?;
        let part = 20 * MIB - 2..20 * MIB + 6;
        let (graph, ()) = stream.capture(|stream| copy(&weights.view(part)?, &mut output, stream))?;
        let before = region.usage()?;

        for contents in [Contents::Keep, Contents::Unchanged, Contents::Unchanged, Contents::Keep] {
            region.sleep(contents)?;
            let asleep = region.usage()?;
            assert_eq!((asleep.held, asleep.live, asleep.blocks), (0, before.live, 2));
            assert!(region.is_asleep() && is_asleep(graph.replay()));
            region.wake()?;
            output.fill_bytes(0, &stream)?;
            graph.replay()?;
            assert_eq!(runs(&output, &stream)?, [(3, 3), (4, 5)]);
            assert!(holds(&small, 5, &stream)? && region.usage()? == before);
        }
        assert!(holds(&weights.view(..=20 * MIB)?, 3, &stream)?);
        assert!(holds(&weights.view(20 * MIB + 1..)?, 4, &stream)?);
    }

    fn a_sleep_waits_for_work_in_flight(rig) {
        let (region, [home, late]) = (Region::new(rig.device(), "cache")?, rig.streams());
        let mut cache = filled(&region, 4 * MIB, 1, &home)?;
        rig.delay(&late);
        cache.fill_bytes(2, &late)?;
        region.sleep(Contents::Keep)?;
        region.wake()?;
        assert!(holds(&cache, 2, &home)?);
    }

    fn a_free_while_asleep_releases_once_and_spares_the_wake_that_memory(rig) {
        let (region, [stream, other]) = (Region::new(rig.device(), "model")?, rig.streams());
        let kept = filled(&region, 4 * MIB, 1, &stream)?;
        let gone = [filled(&region, 20 * MIB, 2, &stream)?, filled(&region, 20 * MIB, 3, &stream)?];
        gone[0].read_on(&other)?;
        region.sleep(Contents::Keep)?;
        assert_eq!(region.host_bytes(), 44 * MIB);

        let [dropped, freed] = gone;
        drop(dropped);
        freed.free_on(&other)?;
        region.trim()?;
        assert_eq!((region.host_bytes(), region.usage()?.live), (16 * MIB, 4 * MIB));
        region.wake()?;
        assert_eq!(region.usage()?.held, 4 * MIB);
        assert!(holds(&kept, 1, &stream)? && holds(&filled(&region, 30 * MIB, 4, &stream)?, 4, &stream)?);
    }

    fn the_host_copy_has_only_live_bytes_and_goes_when_it_is_not_needed(rig) {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let mut all = Vec::new();
        for value in 0..8 {
            all.push(filled(&region, MIB, value, &stream)?);
        }
        let mut every_second: Vec<_> = all.into_iter().step_by(2).collect();
        for (contents, asleep, awake) in [(Contents::Keep, 4, 0), (Contents::Unchanged, 4, 4)] {
            region.sleep(contents)?;
            assert_eq!(region.host_bytes(), asleep * MIB);
            region.wake()?;
            assert_eq!(region.host_bytes(), awake * MIB);
        }
        assert!(holds(&every_second[3], 6, &stream)?);
        region.trim()?;
        assert_eq!(region.host_bytes(), 4 * MIB);
        every_second[0].fill_bytes(9, &stream)?;
        region.trim()?;
        assert_eq!(region.host_bytes(), 0);

        region.sleep(Contents::Unchanged)?;
        drop(every_second);
        assert_eq!(region.host_bytes(), 0);
    }

    fn unchanged_contents_sleep_with_no_copy_until_something_writes_them(rig) {
        let (region, [stream]) = (Region::new(rig.device(), "weights")?, rig.streams());
        let mut weights = filled(&region, 6 * MIB, 1, &stream)?;
        let mut output = Heap::new(rig.device())?.alloc::<u8>(6 * MIB, &stream)?;
        let (reads, ()) = stream.capture(|stream| copy(&weights, &mut output, stream))?;
        let (writes, ()) = stream.capture(|stream| weights.fill_bytes(3, stream))?;
        let cycle = || -> Result<Option<bool>> {
            let before = copies(rig);
            region.sleep(Contents::Unchanged)?;
            let copied = before.map(|before| copies(rig) > Some(before));
            region.wake().map(|()| copied)
        };
        assert_ne!(cycle()?, Some(false));
        reads.replay()?;
        assert!(holds(&weights, 1, &stream)? && cycle()? != Some(true) && holds(&weights, 1, &stream)?);

        weights.split_at_mut(MIB)?.1.fill_bytes(2, &stream)?;
        assert!(cycle()? != Some(false) && holds(&weights.view(MIB..)?, 2, &stream)?);
        weights.hand_off()?;
        writes.replay()?;
        assert!(cycle()? != Some(false) && holds(&weights, 3, &stream)?);
        assert_ne!(cycle()?, Some(true));
    }

    fn discarding_gives_zeros_and_spares_the_pools_of_graphs(rig) {
        let (region, [stream]) = (Region::new(rig.device(), "cache")?, rig.streams());
        let mut cache = filled(&region, 8 * MIB, 1, &stream)?;
        let mut pool = GraphPool::new(&stream);
        let mut constant_in = |stream: &Stream| {
            let constant = region.alloc::<u8>(3 * MIB, stream)?;
            copy(&constant, &mut cache.view_mut(..3 * MIB)?, stream).map(|()| constant)
        };
        let mut graphs = [stream.capture(&mut constant_in)?, pool.capture(&mut constant_in)?];
        for (value, (_, constant)) in (7..).zip(&mut graphs) {
            constant.fill_bytes(value, &stream)?;
        }
        region.sleep(Contents::Discard)?;
        assert_eq!((region.usage()?.held, region.host_bytes()), (0, region.in_graph_pools()));
        region.wake()?;
        assert!(holds(&cache, 0, &stream)?);
        for (value, (graph, _)) in (7..).zip(&graphs) {
            graph.replay()?;
            assert!(holds(&cache.view(..3 * MIB)?, value, &stream)?);
        }
    }

    fn stitched_blocks_limits_and_counts_outlast_a_sleep(rig) {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let memory = region.limit(24 * MIB).counted();
        let mut blocks = Vec::new();
        for value in 0..6 {
            blocks.push(filled(&memory, 4 * MIB, value, &stream)?);
        }
        let blocks: Vec<_> = blocks.into_iter().skip(1).step_by(2).collect();
        let stitched = filled(&memory, 12 * MIB, 9, &stream)?;
        assert_eq!(memory.heap_statistics()?.windows, 1);

        region.sleep(Contents::Keep)?;
        let figures = memory.statistics()?;
        assert_eq!((figures.live, figures.held), (24 * MIB, 0));
        region.wake()?;
        assert!(holds(&stitched, 9, &stream)? && holds(&blocks[1], 3, &stream)?);
        assert_eq!(memory.statistics()?.held, 24 * MIB);
        assert!(memory.alloc::<u8>(MIB, &stream).is_err_and(|error| error.is_out_of_memory()));
    }

    fn two_regions_swap_back_and_forth(rig) {
        swap(rig)?;
    }
}

fn swap(rig: &Rig) -> Result<()> {
    let [first, second] = ["first", "second"].map(|name| Region::new(rig.device(), name));
    let (first, second, [stream]) = (first?, second?, rig.streams());
    let one = filled(&first, 70 * MIB, 1, &stream)?;
    first.sleep(Contents::Unchanged)?;
    let two = filled(&second, 70 * MIB, 2, &stream)?;
    second.swap(Contents::Keep, &first)?;
    assert!(holds(&one, 1, &stream)? && is_asleep(two.read_on(&stream)));
    first.swap(Contents::Unchanged, &second)?;
    assert!(holds(&two, 2, &stream)? && first.is_asleep());
    second.swap(Contents::Discard, &second)?;
    assert!(holds(&two, 0, &stream)?);
    Ok(())
}

#[test]
fn a_swap_needs_room_for_only_one_region() {
    Rig::on_sim(Sim::builder().memory(72 * MIB).call_sites(false), |rig| Ok(swap(rig)?));
}

#[test]
fn a_large_region_has_few_pages_and_all_go_back() {
    Rig::on_sim(Sim::builder().call_sites(false), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let free = rig.device().memory_info()?.free;
        let tensors = (0..2000).map(|at| region.alloc::<u8>([MIB, 15 * MIB][at % 2], &stream));
        let _tensors = tensors.collect::<Result<Vec<_>>>()?;
        let (usage, pages) = (region.usage()?, region.heap_statistics()?.pages_mapped);
        assert!(pages < 500 && usage.held < usage.live / 100 * 102, "{pages} pages, {usage:?}");
        region.sleep(Contents::Discard)?;
        assert_eq!(rig.device().memory_info()?.free, free);
        Ok(())
    });
}

#[test]
fn peers_reach_the_new_pages_and_their_work_is_waited_for() {
    Rig::on_sim(Sim::builder().devices(3), |rig| {
        let [own, early, late] = rig.devices() else { unreachable!() };
        let (region, stream) = (Region::new(own, "shared")?, own.stream()?);
        let mut buffer = filled(&region, 4 * MIB, 1, &stream)?;
        let mut write_from = |device: &gpu_alloc::Device| -> Result<()> {
            let stream = device.stream()?;
            let to = buffer.write_on(&stream)?;
            let accesses = [gpu_sim::Access::write(to.address(), to.bytes())];
            rig.delay(&stream);
            // SAFETY: the host cannot touch device memory.
            Ok(unsafe {
                rig.sim().unwrap().launch(
                    device.ordinal(),
                    stream.raw(),
                    "write",
                    &accesses,
                    |_| {},
                )
            }?)
        };
        gpu_alloc::allow_peer_access(early, own)?;
        write_from(early)?;
        region.sleep(Contents::Keep)?;
        gpu_alloc::allow_peer_access(late, own)?;
        region.wake()?;
        Ok([early, late].into_iter().try_for_each(write_from)?)
    });
}

#[test]
fn a_region_needs_virtual_memory_and_serves_only_buffers() {
    Rig::on_sim(Sim::builder().without(Capability::VirtualMemory), |rig| {
        assert!(matches!(Region::new(rig.device(), "none"), Err(Error::Unsupported { .. })));
        Ok(())
    });
    Rig::on_sim(Sim::builder(), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let is_refused = |error| matches!(error, Error::CannotBorrow { .. });
        assert!(region.allocate(&gpu_alloc::Request::new(64)?, &stream).is_err_and(is_refused));
        let wrapped = gpu_alloc::Memory::new(gpu_alloc::Memory::from(&region))?;
        for over in [wrapped, Heap::over(&region).into(), gpu_alloc::Buffered::new(&region).into()]
        {
            assert!(over.alloc::<u8>(64, &stream).is_err_and(is_refused));
            assert!(stream.capture(|stream| over.zeroed::<u8>(64, stream)).is_err_and(is_refused));
        }
        Ok(())
    });
}

#[test]
fn the_host_copy_goes_with_a_last_buffer_that_is_dropped_during_a_wake_or_a_trim() {
    let steps: [fn(&Region) -> Result<()>; 2] = [Region::wake, |region| region.trim().map(drop)];
    for step in steps {
        Rig::on_sim(Sim::builder(), |rig| {
            let (region, [slow, stream]) = (Region::new(rig.device(), "model")?, rig.streams());
            let (first, last) =
                (filled(&region, MIB, 1, &slow)?, filled(&region, MIB, 2, &stream)?);
            region.sleep(Contents::Unchanged)?;
            // Each step begins with a wait for this free.
            let stall = rig.stall(&slow);
            drop(first);
            let waits = || rig.sim().unwrap().calls_to("event_synchronize");
            let before = waits();
            std::thread::scope(|scope| {
                let step = scope.spawn(|| step(&region));
                while waits() == before && !step.is_finished() {
                    std::thread::yield_now();
                }
                drop((last, stall));
                step.join().unwrap()
            })?;
            assert_eq!(region.host_bytes(), 0);
            Ok(())
        });
    }
}

#[test]
fn the_host_copy_goes_with_a_last_buffer_that_is_dropped_during_a_sleep() {
    Rig::on_sim(Sim::builder().call_sites(false), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "model")?, rig.streams());
        let (last, before) = (filled(&region, 64 * MIB, 1, &stream)?, copies(rig));
        std::thread::scope(|scope| {
            let sleep = scope.spawn(|| region.sleep(Contents::Keep));
            while copies(rig) == before && !sleep.is_finished() {
                std::thread::yield_now();
            }
            drop(last);
            sleep.join().unwrap()
        })?;
        assert_eq!(region.host_bytes(), 0);
        Ok(())
    });
}
