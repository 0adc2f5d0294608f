use gpu_core::{Device, Error, ProfileRange, driver_calls};
use gpu_testkit::{Sim, on_both};

on_both! {
    fn properties_are_plausible(rig) {
        let device = rig.device().properties();
        assert!(!device.name.is_empty() && device.sm_count > 0);
        assert_eq!((device.warp_size, device.max_threads_per_block), (32, 1024));
        assert_eq!(device.total_threads(), u64::from(device.sm_count * device.max_threads_per_sm));
        assert_eq!(device.max_grid, [i32::MAX as u32, 65535, 65535]);
        assert!(device.driver_version.major >= 12);
        assert_eq!(device.has_tensor_cores(), device.compute_capability >= (7, 0).into());
        let memory = rig.device().memory_info()?;
        assert!(0 < memory.free && memory.free <= memory.total && memory.total == device.total_memory);
    }

    fn calls_are_counted_for_each_thread(rig) {
        let _range = ProfileRange::enter(c"counting");
        let before = driver_calls();
        std::thread::scope(|scope| scope.spawn(|| rig.device().synchronize()).join().unwrap())?;
        assert_eq!(driver_calls(), before);
        rig.device().synchronize()?;
        assert_eq!(driver_calls(), before + 1);
    }
}

#[test]
fn capabilities_compare_as_integer_pairs() {
    let generations = [(7, 5), (10, 0), (8, 9), (8, 10)];
    let sim = Sim::builder()
        .devices(4)
        .configure(|ordinal, device| {
            device.compute_capability = generations[ordinal as usize].into()
        })
        .build();
    let from = |minimum| {
        Vec::from_iter(Device::list(sim.clone(), minimum).unwrap().iter().map(Device::ordinal))
    };
    assert_eq!(
        (from((0, 0)), from((8, 10)), from((9, 0)), from((11, 0))),
        (vec![0, 1, 2, 3], vec![1, 3], vec![1], vec![])
    );
}

#[test]
fn a_device_is_its_driver_and_ordinal() {
    let sim = Sim::builder().devices(2).build();
    let open = |ordinal| Device::with_driver(sim.clone(), ordinal);
    assert_eq!(open(1).unwrap(), open(1).unwrap());
    assert_ne!(open(0).unwrap(), open(1).unwrap());
    assert_ne!(open(0).unwrap(), Device::with_driver(Sim::new(), 0).unwrap());
    assert!(matches!(open(2), Err(Error::NoSuchDevice { ordinal: 2, count: 2 })));
}

#[test]
fn zero_copy_needs_an_integrated_device() {
    let sim =
        Sim::builder().devices(2).configure(|ordinal, device| device.integrated = ordinal == 1);
    let devices = Device::list(sim.build(), (0, 0)).unwrap();
    assert_eq!(
        Vec::from_iter(devices.iter().map(|device| device.properties().zero_copy())),
        [false, true]
    );
}
