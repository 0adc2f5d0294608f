//! What every allocator promises.

use gpu_alloc::{
    Allocator, Block, Device, Direct, DriverPool, Error, GraphError, Heap, Kind, Memory,
    MemoryKind, Pinned, Rejected, Request, Stream, Usage,
};
use gpu_core::sys::Status;
use gpu_testkit::{Capability, Outcome, Rig, Sim, on_both};

use crate::MIB;
use crate::catalogue::{Maker, ON_DEVICE, for_each_allocator};
use crate::transfer::runs;

fn give_back<K: Kind>(memory: &Memory<K>, block: Block, stream: &Stream) -> Result<(), Rejected> {
    // SAFETY: these tests give back only blocks whose memory no work has ever used.
    unsafe { memory.deallocate(block, stream) }
}

fn odd_requests<K: Kind>(name: &str, make: Maker<K>, rig: &Rig) -> Outcome {
    let (memory, [stream]) = (make(rig.device())?, rig.streams());
    let empty = memory.zeroed::<u64>(0, &stream)?;
    assert!(empty.is_empty() && memory.alloc::<()>(usize::MAX, &stream)?.bytes() == 0, "{name}");
    assert_eq!(memory.usage()?, Usage::default(), "{name}");
    let [a, b] = [(); 2].map(|()| memory.allocate(&Request::new(0).unwrap(), &stream).unwrap());
    assert!(a.address() != b.address() && a.bytes() == 0, "{name}");
    give_back(&memory, a, &stream)?;
    give_back(&memory, b, &stream)?;

    for len in [usize::MAX, usize::MAX / 4 + 1, usize::MAX / 8] {
        assert!(
            matches!(memory.alloc::<u32>(len, &stream), Err(Error::SizeOverflow { .. })),
            "{name}"
        );
    }
    for align in [0, 3, 1 << 31] {
        assert!(
            matches!(
                memory.alloc_aligned::<u8>(1, align, &stream),
                Err(Error::BadAlignment { .. })
            ),
            "{name}"
        );
    }
    let mut aligned = Vec::new();
    for (value, align) in [1, 256, 4096, 4 * MIB].into_iter().enumerate() {
        let mut buffer = memory.alloc_aligned::<u8>(1000, align, &stream)?;
        assert_eq!(buffer.address() as usize % align.max(256), 0, "{name}");
        buffer.fill_bytes(value as u8, &stream)?;
        aligned.push(buffer);
    }
    for (value, buffer) in aligned.iter().enumerate() {
        assert_eq!(runs(buffer, &stream)?, [(value as u8, 1000)], "{name}");
    }
    Ok(())
}

fn wrong_allocator<K: Kind>(name: &str, make: Maker<K>, rig: &Rig) -> Outcome {
    let ([stream], memory, twin) = (rig.streams(), make(rig.device())?, make(rig.device())?);
    let above = memory.counted();
    let mut block = memory.allocate(&Request::new(100)?, &stream)?;
    for wrong in [&twin, &above] {
        let rejected = give_back(wrong, block, &stream).unwrap_err();
        assert!(matches!(rejected.error, Error::WrongAllocator { .. }), "{name}");
        block = rejected.block;
    }
    let through =
        give_back(&memory, above.allocate(&Request::new(1)?, &stream)?, &stream).unwrap_err();
    give_back(&above, through.block, &stream)?;
    assert_eq!((memory.usage()?.live, above.statistics()?.frees), (100, 1), "{name}");
    Ok(give_back(&memory, block, &stream)?)
}

fn blocks_in_a_capture<K: Kind>(name: &str, make: Maker<K>, rig: &Rig) -> Outcome {
    let (memory, [stream]) = (make(rig.device())?, rig.streams());
    let block = memory.allocate(&Request::new(100)?, &stream)?;
    let (_graph, (error, rejected)) = stream.capture::<_, Error>(|inner| {
        let error = memory.allocate(&Request::new(100)?, inner).unwrap_err();
        Ok((error, give_back(&memory, block, inner).unwrap_err()))
    })?;
    for error in [error, rejected.error] {
        assert!(matches!(error, Error::Graph(GraphError::NotCapturable { .. })), "{name}");
    }
    give_back(&memory, rejected.block, &stream)?;
    memory.trim()?;
    assert_eq!(memory.usage()?, Usage::default(), "{name}");
    Ok(())
}

fn usage_and_trim<K: Kind>(name: &str, make: Maker<K>, rig: &Rig) -> Outcome {
    let (memory, [first, second]) = (make(rig.device())?, rig.streams());
    let buffers = (memory.zeroed::<u8>(3 * MIB, &first)?, memory.zeroed::<u16>(5, &second)?);
    let usage = memory.usage()?;
    assert!(
        (usage.live, usage.blocks) == (3 * MIB + 10, 2) && usage.held >= usage.live,
        "{name}: {usage:?}"
    );
    drop(buffers);
    let held = memory.usage()?.held;
    assert_eq!((memory.trim()?, memory.usage()?), (held, Usage::default()), "{name}");
    Ok(())
}

fn buffers_outlive_handles<K: Kind>(name: &str, make: Maker<K>, rig: &Rig) -> Outcome {
    let [home, other] = rig.streams();
    let memory = make(rig.device())?;
    let [mut moved, stays] = [(); 2].map(|()| memory.zeroed::<u8>(MIB, &home).unwrap());
    drop((memory, home));
    moved.fill_bytes(3, &other)?;
    assert_eq!((runs(&moved, &other)?, stays.device()), (vec![(3, MIB)], rig.device()), "{name}");
    Ok(moved.free()?)
}

fn wrong_device<K: Kind>(name: &str, make: Maker<K>, rig: &Rig) -> Outcome {
    let (memory, here, there) =
        (make(rig.device())?, rig.device().stream()?, rig.devices()[1].stream()?);
    let block = memory.allocate(&Request::new(100)?, &here)?;
    let freed = give_back(&memory, block, &there);
    if K::KIND == MemoryKind::Pinned {
        return Ok(freed
            .map_err(|rejected| rejected.error)
            .and(memory.zeroed::<u8>(1, &there).map(drop))?);
    }
    let rejected = freed.unwrap_err();
    for error in [rejected.error, memory.alloc::<u8>(1, &there).unwrap_err()] {
        assert!(matches!(error, Error::WrongDevice { expected: 0, found: 1, .. }), "{name}");
    }
    // A buffer that has moved to another device's stream still finds its way back.
    memory.zeroed::<u8>(100, &here)?.free_on(&there)?;
    Ok(give_back(&memory, rejected.block, &here)?)
}

on_both! {
    fn a_captures_stream_takes_no_raw_blocks(rig) {
        for_each_allocator!(blocks_in_a_capture, rig);
    }

    fn odd_sizes_and_alignments_have_defined_results(rig) {
        for_each_allocator!(odd_requests, rig);
    }

    fn only_its_own_allocator_takes_a_block_back(rig) {
        for_each_allocator!(wrong_allocator, rig);
    }

    fn usage_is_exact_and_a_trim_returns_everything(rig) {
        for_each_allocator!(usage_and_trim, rig);
    }

    fn a_buffer_outlives_its_allocator_and_stream(rig) {
        for_each_allocator!(buffers_outlive_handles, rig);
    }

    fn running_out_is_reported_and_recoverable(rig) {
        let ([stream], total) = (rig.streams(), rig.device().properties().total_memory);
        for (name, make) in ON_DEVICE {
            let memory = make(rig.device())?;
            let _live = memory.alloc::<u8>(MIB, &stream)?;
            for bytes in [total * 2, 1 << 60] {
                let error = memory.alloc::<u8>(bytes, &stream).unwrap_err();
                let Error::OutOfMemory(error) = error else { panic!("{name}: {error}") };
                assert!((error.requested, error.live) == (bytes, MIB) && error.free.is_some(), "{name}: {error}");
            }
            assert_eq!(runs(&memory.zeroed(MIB, &stream)?, &stream)?, [(0, MIB)], "{name}");
        }
    }
}

on_both! { two_gpus:
    fn only_pinned_memory_takes_another_devices_stream(rig) {
        for_each_allocator!(wrong_device, rig);
    }
}

#[test]
fn cached_memory_is_given_up_before_running_out() {
    Rig::on_sim(Sim::builder().memory(128 * MIB), |rig| {
        let [first, second] = rig.streams();
        for (name, make) in ON_DEVICE {
            let memory = make(rig.device())?;
            drop([(); 3].map(|()| memory.zeroed::<u8>(30 * MIB, &first).unwrap()));
            first.synchronize()?;
            let whole = memory
                .zeroed::<u8>(120 * MIB, &second)
                .unwrap_or_else(|error| panic!("{name}: {error}"));
            drop(whole);
            memory.trim()?;
        }
        Ok(())
    });
}

#[test]
fn other_driver_errors_are_not_called_out_of_memory() {
    Rig::on_sim(Sim::builder(), |rig| {
        let [stream] = rig.streams();
        for (name, make) in ON_DEVICE {
            let memory = make(rig.device())?;
            rig.sim().unwrap().fail_call(0, Status::ECC_UNCORRECTABLE);
            let error = memory.alloc::<u8>(1, &stream).unwrap_err();
            assert!(
                matches!(error, Error::Driver(error) if error.status == Status::ECC_UNCORRECTABLE),
                "{name}"
            );
        }
        Ok(())
    });
}

#[test]
fn missing_abilities_are_named_and_the_heap_does_without() {
    let missing = [Capability::VirtualMemory, Capability::MemoryPools, Capability::ManagedMemory];
    Rig::on_sim(missing.into_iter().fold(Sim::builder(), |sim, gone| sim.without(gone)), |rig| {
        let [stream] = rig.streams();
        assert_eq!(
            DriverPool::new(rig.device()).unwrap_err().to_string(),
            "device 0 does not support memory pools"
        );
        assert!(matches!(Direct::managed(rig.device()), Err(Error::Unsupported { .. })));
        assert_eq!(runs(&Heap::new(rig.device())?.zeroed(9, &stream)?, &stream)?, [(0, 9)]);
        Ok(())
    });
}

#[test]
fn kinds_and_drivers_do_not_mix() {
    Rig::on_sim(Sim::builder(), |rig| {
        let heap = Memory::from(Heap::new(rig.device())?);
        assert!(matches!(Memory::<Pinned>::new(heap.clone()), Err(Error::WrongKind { .. })));
        let ([stream], foreign) = (rig.streams(), Device::with_driver(Sim::new(), 0)?.stream()?);
        assert!(matches!(heap.alloc::<u8>(1, &foreign), Err(Error::WrongDriver { .. })));
        let buffer = <Memory>::new(heap)?.alloc::<u8>(1, &stream)?;
        assert!(matches!(buffer.read_on(&foreign), Err(Error::WrongDriver { .. })));
        Ok(())
    });
}
