//! The simulator finds each way of breaking a launch's promise, from the block table.

use std::sync::Arc;

use gpu_blocks::*;
use gpu_sim::{ReportKind, Schedule, Sim};

use crate::kit::*;

/// What the checker says of `program`, which gets a pool of whose 8 blocks the first 4 are committed.
fn findings(
    program: impl FnOnce(&mut Bump, &mut BlockPool<u32>, &Stream) -> Result<()>,
) -> Vec<String> {
    // Nothing runs until it is waited for, so each table is read long after the blocks have changed hands.
    let sim = Sim::builder().schedule(Schedule::Manual).call_sites(false).build();
    define(&sim);
    let run = |sim: Arc<Sim>| -> Result<()> {
        let device = Device::with_driver(sim, 0)?;
        let (heap, stream) = (Heap::new(&device)?, device.stream()?);
        let mut pool = BlockPool::growable(GrowableBuffer::new(&heap, 8 * BLOCK)?, BLOCK)?;
        pool.commit(..4)?;
        set(&mut pool.take(&[0, 1, 2, 3])?, &[0, 1, 2, 3], &stream)?;
        program(&mut Bump::new(&stream)?, &mut pool, &stream)
    };
    run(sim.clone()).unwrap();
    let reports = sim.finish();
    assert!(reports.iter().all(|report| report.kind() == ReportKind::NotHeld), "{reports:#?}");
    reports.iter().map(ToString::to_string).collect()
}

#[test]
fn a_table_that_names_a_taken_block_is_reported_and_the_block_is_unharmed() {
    let found = findings(|bump, pool, stream| {
        let graph = bump.capture(&mut *pool)?;
        let mut lease = pool.take(&[2])?;
        bump.replay(&graph, &[1, 2, 3])?;
        stream.synchronize()?;
        assert_eq!(values(&mut lease, stream)?, [2]);
        Ok(())
    });
    assert!(matches!(&found[..], [one] if one.contains("kernel `bump`")), "{found:#?}");
}

#[test]
fn the_moment_that_counts_is_when_the_replay_is_queued() {
    let taken_later = findings(|bump, pool, _| {
        let graph = bump.capture(&mut *pool)?;
        bump.replay(&graph, &[2])?;
        let _lease = pool.take(&[2])?;
        bump.replay(&graph, &[1])
    });
    let given_back_later = findings(|bump, pool, _| {
        let (graph, _lease) = (bump.capture(&mut *pool)?, pool.take(&[2])?);
        bump.replay(&graph, &[2])
    });
    assert_eq!((taken_later.len(), given_back_later.len()), (0, 1));
}

#[test]
fn a_block_that_is_not_committed_is_reported_though_its_page_is_mapped() {
    assert_eq!(findings(|bump, pool, _| bump.run(pool, &[4], 1)).len(), 1);
    assert_eq!(findings(|bump, pool, _| bump.run(pool, &[1 << 20], 1)).len(), 1);
    assert_eq!(
        findings(|bump, pool, _| pool.release(3..).and_then(|()| bump.run(pool, &[3], 1))).len(),
        1
    );
}

#[test]
fn a_launch_on_a_lease_may_touch_only_that_lease() {
    assert_eq!(findings(|bump, pool, _| bump.run(&mut pool.take(&[1, 2])?, &[2, 1], 1)).len(), 0);
    assert_eq!(findings(|bump, pool, _| bump.run(&mut pool.take(&[1, 2])?, &[3], 1)).len(), 1);
}

#[test]
fn a_write_through_a_shared_borrow_is_reported() {
    assert_eq!(findings(|bump, pool, _| bump.run(&*pool, &[0], 1)).len(), 1);
}
