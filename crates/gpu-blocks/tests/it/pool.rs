//! Taking blocks and giving them back, their copies, and a pool that changes size.

use std::thread;

use gpu_alloc::{Direct, GraphPool};
use gpu_blocks::*;
use gpu_copy::{to_vec, upload};
use gpu_testkit::{Outcome, Rig, on_both};

use crate::kit::*;

/// Every copy of a lease, from a pool of one kind to one of the other.
fn copies<K: Kind, L: Kind>(rig: &Rig, first: &Memory<K>, second: &Memory<L>) -> Outcome {
    let [stream] = rig.streams();
    let (from, to) = (numbered(first, 12, &stream)?, numbered(second, 12, &stream)?);
    let mut source = from.take(&[9, 2, 3, 11, 5])?;
    source.copy_to(&mut to.take(&[0, 7, 8, 1, 4])?, &stream)?;

    let mut packed = second.alloc(5 * BLOCK, &stream)?;
    source.gather(&mut packed, &stream)?;
    source.give_back();
    from.take(&[0, 1, 10, 4, 6])?.scatter(&packed, &stream)?;

    let file = tempfile::tempfile()?;
    from.take(&[8, 7])?.write_file(&file, 3, &stream)?;
    assert_eq!(file.metadata()?.len(), 3 + 8 * BLOCK as u64);
    to.take(&[10, 5])?.read_file(&file, 3, &stream)?;

    let all = Vec::from_iter(0..12);
    assert_eq!(values(&mut from.take(&all)?, &stream)?, [9, 2, 2, 3, 11, 5, 5, 7, 8, 9, 3, 11]);
    assert_eq!(values(&mut to.take(&all)?, &stream)?, [9, 11, 2, 3, 5, 7, 6, 2, 3, 9, 8, 11]);
    Ok(())
}

on_both! {
    fn leases_copy_between_all_kinds_of_pool_and_files(rig) {
        let (heap, pinned) = (Heap::new(rig.device())?, Heap::pinned(rig.device())?);
        copies(rig, &heap, &pinned)?;
        copies(rig, &pinned, &heap)?;
        copies(rig, &heap, &heap)?;
        copies(rig, &pinned, &*Direct::pinned(rig.device())?)?;
    }

    fn a_block_has_one_holder(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let pool = numbered(&heap, 8, &stream)?;
        let mut lease = pool.take(&[5, 2])?;
        refused!(pool.take(&[0, 1, 2, 3]), Error::BlockTaken { block: 2 });
        refused!(pool.take(&[1, 3, 1]), Error::BlockRepeated { block: 1 });
        refused!(pool.take(&[0, 8]), Error::NoSuchBlock { block: 8, blocks: 8 });
        refused!(pool.take(&[u32::MAX]), Error::NoSuchBlock { .. });
        let held = (0..9).map(|block| pool.contains(block)).collect::<Result<Vec<_>>>()?;
        assert_eq!(held, [true, true, false, true, true, false, true, true, false]);

        let on = stream.clone();
        thread::spawn(move || set(&mut lease, &[50, 20], &on)).join().unwrap()?;
        assert_eq!(values(&mut pool.take(&[1, 2, 5])?, &stream)?, [1, 20, 50]);
        assert!(values(&mut pool.take(&[])?, &stream)?.is_empty());
    }

    fn long_runs_and_high_numbers_are_kept_apart(rig) {
        let buffer = GrowableBuffer::<u8>::new(&*Heap::new(rig.device())?, u32::MAX as usize)?;
        let mut pool = BlockPool::growable(buffer, 1)?;
        pool.commit(..3000)?;
        pool.commit(u32::MAX as usize - 1..)?;
        let lease = pool.take(&Vec::from_iter((500..2050).chain([u32::MAX - 1])))?;
        refused!(pool.take(&Vec::from_iter(0..600)), Error::BlockTaken { block: 500 });
        refused!(pool.take(&Vec::from_iter(2050..4000)), Error::BlockNotCommitted { block: 3000 });
        refused!(pool.release(2049..), Error::BlockTaken { block: 2049 });
        let mut held = (0..4000).filter(|&block| pool.contains(block).unwrap());
        assert!(held.by_ref().eq((0..500).chain(2050..3000)));
        lease.give_back();
        pool.release(1..)?;
        assert_eq!(ends(pool.committed()?), [(0, 1)]);
    }

    fn a_pool_grows_and_shrinks_under_its_graph(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut bump, mut buffer) = (Bump::on(rig, &stream)?, paged(&heap, 6)?);
        // The second block lies on two pages.
        bump.block_len = PAGE / 4 * 3;
        buffer.commit(..PAGE)?;
        gpu_copy::fill(&mut buffer.view_mut(..PAGE)?, 10, &stream)?;
        let mut pool = BlockPool::growable(buffer, bump.block_len)?;
        assert_eq!((ends(pool.committed()?), pool.capacity()), (vec![(0, 1)], 8));
        refused!(pool.take(&[0, 1]), Error::BlockNotCommitted { block: 1 });
        let graph = bump.capture(&mut pool)?;
        bump.replay(&graph, &[0])?;

        pool.mapper()?.map(7..)?;
        assert_eq!(heap.usage()?.live, 4 * MIB);
        pool.commit(..)?;
        set(&mut pool.take(&[1, 7])?, &[20, 30], &stream)?;
        bump.replay(&graph, &[0, 1, 7])?;

        let lease = pool.take(&[4])?;
        pool.commit(..)?;
        refused!(pool.release(2..7), Error::BlockTaken { block: 4 });
        assert_eq!((ends(pool.committed()?), pool.contains(4)?), (vec![(0, 8)], false));
        lease.give_back();
        pool.release(2..7)?;
        pool.release(3..3)?;
        assert_eq!((ends(pool.committed()?), heap.usage()?.live), (vec![(0, 2), (7, 8)], 6 * MIB));
        bump.replay(&graph, &[1, 7])?;
        assert_eq!(values(&mut pool.take(&[0, 1, 7])?, &stream)?, [12, 22, 32]);
    }

    fn a_pool_over_a_buffer_keeps_its_values_and_follows_its_work(rig) {
        let ([early, late], heap) = (rig.streams(), Heap::new(rig.device())?);
        let source = upload(&heap, &[1u32, 1, 2, 2], &early)?;
        let mut buffer = heap.zeroed(4, &early)?;
        rig.delay(&early);
        gpu_copy::copy(&source, &mut buffer, &early)?;
        let mut pool = BlockPool::over(buffer, 2)?;
        assert_eq!(to_vec(&pool.take(&[1])?.view(0)?, &late)?, [2, 2]);
        refused!(pool.commit(..), Error::NotGrowable);
        refused!(pool.release(..), Error::NotGrowable);
        refused!(pool.mapper(), Error::NotGrowable);
        drop((pool, source));
        assert_eq!(heap.usage()?.live, 0);
    }

    fn memory_that_a_graph_has_used_makes_no_pool(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut buffer, mut growable) = (heap.alloc::<u32>(4, &stream)?, paged(&heap, 1)?);
        growable.commit(..)?;
        let (_graph, result) = GraphPool::new(&stream).capture(|stream| -> Result<_> {
            buffer.fill_bytes(1, stream)?;
            growable.view_mut(..)?.fill_bytes(1, stream)?;
            Ok(heap.zeroed::<u32>(4, stream)?)
        })?;
        refused!(BlockPool::over(buffer, 2), Error::BufferInGraph { .. });
        refused!(BlockPool::over(result, 2), Error::BufferInGraph { .. });
        refused!(BlockPool::growable(growable, 2), Error::BufferInGraph { .. });
    }

    fn bad_input_is_refused(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        refused!(BlockPool::<u8>::new(&heap, 4, 0), Error::BadBlocks { .. });
        refused!(BlockPool::<u8>::new(&heap, 1 << 32, 1), Error::BadBlocks { .. });
        refused!(BlockPool::<u8>::new(&heap, usize::MAX, 2), Error::BadBlocks { .. });
        refused!(BlockPool::<u32>::new(&heap, 0, usize::MAX), Error::BadBlocks { .. });
        refused!(BlockPool::<()>::new(&heap, 4, 4), Error::EmptyElement);
        let odd = heap.alloc::<u8>(7, &stream)?;
        refused!(BlockPool::over(odd, 2), Error::BadBlocks { len: 7, block_len: 2 });
        refused!(BlockPool::growable(paged(&heap, 1)?, 3), Error::BadBlocks { .. });
        assert!(BlockPool::<u8>::new(&heap, MIB, MIB).is_err_and(|it| it.is_out_of_memory()));
        assert_eq!(BlockPool::<u8>::new(&heap, 0, 4)?.committed()?, []);

        let (pool, other) = (numbered(&heap, 4, &stream)?, BlockPool::new(&heap, 4, 2 * BLOCK)?);
        let mut lease = pool.take(&[0, 1])?;
        let mismatch = |it: Result<_>| refused!(it, Error::Copy(CopyError::LengthMismatch { .. }));
        mismatch(lease.copy_to(&mut pool.take(&[2])?, &stream));
        mismatch(lease.gather(&mut [0; 3 * BLOCK], &stream));
        mismatch(lease.scatter(&[0; BLOCK], &stream));
        refused!(lease.copy_to(&mut other.take(&[0])?, &stream), Error::BlockLengthMismatch { .. });
        refused!(lease.view(2), Error::NoSuchPosition { position: 2, blocks: 2 });
        let file = tempfile::tempfile()?;
        refused!(lease.read_file(&file, 0, &stream), Error::Copy(CopyError::ShortFile { .. }));
        refused!(lease.write_file(&file, u64::MAX - 1, &stream), Error::Copy(_));
        assert_eq!(values(&mut lease, &stream)?, [0, 1]);
    }
}

#[test]
fn bad_blocks_are_told_by_their_one_cause() {
    for (len, block_len, cause) in [
        (0, 0, "0 elements"),
        (1 << 33, 2, "4294967296 blocks"),
        (0, usize::MAX, "too large"),
        (7, 2, "whole blocks of 2"),
    ] {
        let message = Error::BadBlocks { len, block_len }.to_string();
        assert!(message.contains(cause), "{message}");
    }
}
