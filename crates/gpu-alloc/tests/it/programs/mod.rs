//! Random programs over several streams, threads and devices, against a model of the bytes.

mod model;
mod worker;

use std::sync::{Mutex, RwLock};

use gpu_alloc::{Device, Heap, Kind, Memory, Region, Result};
use gpu_sim::ReportKind;
use gpu_testkit::{Capability, Schedule, Sim};
use worker::{Worker, World};

use crate::MIB;
use crate::catalogue::{MANAGED, Maker, ON_DEVICE, PINNED};

/// Gives the host's view of a buffer, for the kinds that have one.
type HostAccess<K> = Option<worker::HostAccess<K>>;

/// Runs the program with this seed on a new simulator, under the checker.
pub(crate) fn run_on_sim(seed: u64) {
    let mut random = fastrand::Rng::with_seed(!seed);
    let schedule =
        [Schedule::Manual, Schedule::Seeded(seed), Schedule::Seeded(seed), Schedule::default()]
            [random.usize(..4)];
    let mut sim = Sim::builder()
        .devices(random.u32(1..=2))
        .memory(random.usize(64..256) * 2 * MIB)
        .schedule(schedule);
    if random.u32(..10) == 0 {
        sim = sim.without(Capability::VirtualMemory);
    }
    // Call sites are most of the checker's cost, so they are for looking into one failure.
    let sim = sim
        .call_sites(std::env::var("GPURT_SOAK_PROGRAMS").is_ok_and(|count| count == "1"))
        .build();
    let forgets = random.u32(..16) == 0;
    let outcome = run(&Device::list(sim.clone(), (0, 0)).unwrap(), seed, forgets);
    let mut reports = sim.finish();
    reports.retain(|report| !(forgets && report.kind() == ReportKind::Leak));
    assert!(outcome.is_ok() && reports.is_empty(), "seed {seed}: {outcome:?}\n{reports:#?}");
}

/// Runs the program with this seed. With `forgets`, it also leaks some buffers.
pub(crate) fn run(devices: &[Device], seed: u64, forgets: bool) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    let devices = &devices[..devices.len().min(2)];
    // The heap has the most to go wrong, so it gets a third of the programs.
    if seed % 16 == 7 && devices[0].properties().virtual_memory {
        let regions = devices.iter().map(|device| Region::new(device, "random"));
        let regions = regions.collect::<Result<Vec<_>>>()?;
        let memories = regions.iter().map(Memory::from).collect();
        return run_in(memories, regions, None, seed, forgets);
    }
    match random.usize(..18) {
        at @ 0..8 => run_with(ON_DEVICE[at].1, None, devices, seed, forgets),
        at @ 8..10 => {
            run_with(PINNED[at - 8].1, Some(worker::HostAccess::new()), devices, seed, forgets)
        }
        at @ 10..12 => {
            run_with(MANAGED[at - 10].1, Some(worker::HostAccess::new()), devices, seed, forgets)
        }
        _ => run_with(ON_DEVICE[0].1, None, devices, seed, forgets),
    }
}

fn run_with<K: Kind>(
    make: Maker<K>,
    host: HostAccess<K>,
    devices: &[Device],
    seed: u64,
    forgets: bool,
) -> Result<()> {
    run_in(devices.iter().map(make).collect::<Result<_>>()?, Vec::new(), host, seed, forgets)
}

/// `memories` has one allocator for each device.
fn run_in<K: Kind>(
    memories: Vec<Memory<K>>,
    regions: Vec<Region>,
    host: HostAccess<K>,
    seed: u64,
    forgets: bool,
) -> Result<()> {
    let devices = Vec::from_iter(memories.iter().map(|memory| memory.device().clone()));
    let mut random = fastrand::Rng::with_seed(seed.rotate_left(32));
    // Host memory is real even in the simulator, so it comes in smaller sizes, as does what sleeps there.
    let largest = match (&host, &regions[..]) {
        (Some(_), _) => MIB / 2,
        (None, []) => 32 * MIB,
        (None, _) => 5 * MIB,
    };
    let limited = random.bool();
    let limit = |memory: Memory<K>| if limited { memory.limit(3 * largest) } else { memory };
    let world = World {
        memories: memories.into_iter().map(limit).collect(),
        regions,
        awake: RwLock::default(),
        readback: Heap::pinned(&devices[0])?.into(),
        streams: Mutex::new(
            (0..4).map(|at| devices[at % devices.len()].stream()).collect::<Result<_>>()?,
        ),
        exchange: Mutex::default(),
        host,
        largest,
        forgets,
        seed,
    };
    let threads = [1, 1, 2, 3][random.usize(..4)];
    std::thread::scope(|scope| {
        let run = |random| || Worker::new(&world, random).run(100 / threads);
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(run(random.fork()))).collect();
        others
            .into_iter()
            .fold(run(random.fork())(), |outcome, other| outcome.and(other.join().unwrap()))
    })?;

    drop(world.exchange);
    for memory in world.memories.iter().filter(|_| !forgets) {
        devices.iter().try_for_each(Device::synchronize)?;
        memory.trim()?;
        assert_eq!(memory.usage()?, Default::default(), "seed {seed}");
    }
    Ok(())
}

#[test]
fn random_programs_are_clean() {
    (0..400).for_each(run_on_sim);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda() {
    (0..30).for_each(|seed| run(&Device::all().unwrap(), seed, false).unwrap());
}
