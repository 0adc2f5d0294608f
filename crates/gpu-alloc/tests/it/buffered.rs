use gpu_alloc::{Buffered, Direct};
use gpu_core::driver_calls;
use gpu_testkit::on_both;

const KIB: usize = 1 << 10;

on_both! {
    fn the_smallest_block_under_twice_the_request_is_reused(rig) {
        let (cache, [stream]) = (Buffered::new(&*Direct::device(rig.device())?), rig.streams());
        let blocks = [100, 120, 400].map(|kib| cache.alloc::<u8>(kib * KIB, &stream).unwrap());
        let addresses = blocks.map(|block| block.address());
        let calls = driver_calls();
        let reused = [90 * KIB, 90 * KIB, 200 * KIB + 1].map(|bytes| cache.alloc::<u8>(bytes, &stream).unwrap());
        assert_eq!((reused.map(|block| block.address()), driver_calls()), (addresses, calls));
        assert!(!addresses.contains(&cache.alloc::<u8>(200 * KIB, &stream)?.address()));
    }

    fn the_largest_blocks_are_released_first(rig) {
        let (cache, [stream]) = (Buffered::new(&*Direct::device(rig.device())?), rig.streams());
        drop([10, 300, 70].map(|kib| cache.alloc::<u8>(kib * KIB, &stream).unwrap()));
        assert_eq!([cache.trim_by(0)?, cache.trim_by(1)?, cache.trim()?], [0, 300 * KIB, 80 * KIB]);
    }

    fn a_cap_bounds_what_is_kept(rig) {
        let (cache, [stream]) = (Buffered::with_cap(&*Direct::device(rig.device())?, 100 * KIB), rig.streams());
        drop([10, 70, 300, 30].map(|kib| cache.alloc::<u8>(kib * KIB, &stream).unwrap()));
        assert_eq!(cache.usage()?.cached(), 40 * KIB);
    }

    fn it_releases_and_retries_before_running_out(rig) {
        let (cache, [stream]) = (Buffered::new(&Direct::device(rig.device())?.limit(100 * KIB)), rig.streams());
        drop(cache.alloc::<u8>(80 * KIB, &stream)?);
        let _live = cache.alloc::<u8>(30 * KIB, &stream)?;
        assert_eq!(cache.usage()?.held, 30 * KIB);
        assert!(cache.alloc::<u8>(80 * KIB, &stream).unwrap_err().is_out_of_memory());
    }

    fn another_stream_gets_a_block_behind_a_fence_unless_that_may_block(rig) {
        let (cache, [first, second, third]) = (Buffered::new(&*Direct::device(rig.device())?), rig.streams());
        let address = cache.alloc::<u8>(KIB, &first)?.address();
        let stall = rig.stall(&first);
        assert!(cache.alloc::<u8>(KIB, &second)?.address() == address && !second.is_idle()?);
        drop(stall);
        second.set_may_block();
        assert_ne!(cache.alloc::<u8>(KIB, &third)?.address(), address);
    }
}
