//! A pool or a lease may have the last handle of a borrowed stream, whose owner may hold a lease of that pool.

use gpu_alloc::{Buffered, Direct};
use gpu_blocks::*;
use gpu_sim::Status;
use gpu_testkit::{Rig, Schedule};

use crate::kit::*;

/// A borrowed stream that keeps block 0 out of `pool` while it lives.
fn holding_a_block(pool: &BlockPool<u32>) -> Result<Stream> {
    let (theirs, lease) = (pool.device().stream()?, pool.take(&[0])?);
    // SAFETY: the owner holds the stream.
    Ok(unsafe { Stream::from_raw(pool.device(), theirs.raw(), (lease, theirs)) })
}

#[test]
fn a_launch_may_end_a_lease() {
    Rig::without_deadlock(Schedule::Manual, |rig| {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let mut pool = BlockPool::new(&heap, 2, BLOCK)?;
        pool.read_on(&holding_a_block(&pool)?)?;
        pool.write_on(&stream)?;
        assert!(pool.contains(0)?);
        Ok(())
    });
}

#[test]
fn a_replay_may_end_a_lease() {
    Rig::without_deadlock(Schedule::Manual, |rig| {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let pool = BlockPool::new(&heap, 2, BLOCK)?;
        let mut lease = pool.take(&[1])?;
        lease.read_on(&holding_a_block(&pool)?)?;
        let (graph, ()) = stream.capture(|stream| -> Result<()> {
            pool.read_on(stream)?;
            Ok(lease.view_mut(0)?.fill_bytes(1, stream)?)
        })?;
        graph.replay()?;
        assert!(pool.contains(0)?);
        Ok(())
    });
}

#[test]
fn the_end_of_one_lease_may_end_another() {
    Rig::without_deadlock(Schedule::Manual, |rig| {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let pool = BlockPool::new(&heap, 3, BLOCK)?;
        let borrowed = holding_a_block(&pool)?;
        pool.take(&[1])?.view_mut(0)?.fill_bytes(1, &borrowed)?;
        borrowed.synchronize()?;
        drop(borrowed);
        for _ in 0..40 {
            pool.take(&[2])?.view_mut(0)?.fill_bytes(1, &stream)?;
        }
        assert!(pool.contains(0)?);
        Ok(())
    });
}

#[test]
fn a_take_on_a_full_device_trims_nothing_that_could_end_a_lease() {
    for nth in 0..4 {
        Rig::without_deadlock(Schedule::Manual, move |rig| {
            let ([stream, idle], heap) = (rig.streams(), Heap::new(rig.device())?);
            let pool = BlockPool::new(&heap, 2, BLOCK)?;
            // The slab that a trim of `above` frees makes `cache` let go of the borrowed stream.
            let cache = Buffered::with_cap(&*Direct::device(rig.device())?, 8 * MIB);
            let above = Heap::over(&cache);
            above.alloc::<u8>(6 * MIB, &idle)?;
            cache.alloc::<u8>(7 * MIB, &holding_a_block(&pool)?)?;
            let _busy = heap.zeroed::<u8>(1, &stream)?;
            pool.read_on(&stream)?;

            rig.sim().into_iter().for_each(|sim| sim.fail_call(nth, Status::OUT_OF_MEMORY));
            pool.take(&[1])?;
            Ok(())
        });
    }
}
