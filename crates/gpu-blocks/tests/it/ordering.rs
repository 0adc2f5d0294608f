//! What waits for what. A stalled stream shows a wait too many, and a delayed one a wait too few.

use std::time::Duration;

use gpu_alloc::{Adaptor, Allocator, Block, Request};
use gpu_blocks::*;
use gpu_event::Event;
use gpu_testkit::on_both;

use crate::kit::*;

/// Blocks for `stream`, which must not be behind a stall. One on CUDA ends by itself after 10 s.
fn runs(stream: &Stream) -> Result<()> {
    let mut end = Event::new();
    end.record(stream)?;
    Ok(end.synchronize_timeout(Duration::from_secs(9))?)
}

/// Fills each new block with ones, behind the work of this stream.
struct Poison(Stream);

// SAFETY: every block is the upstream's answer to this very request and stream.
unsafe impl Adaptor for Poison {
    fn allocate(
        &self,
        upstream: &dyn Allocator,
        request: &Request,
        stream: &Stream,
    ) -> Result<Block, CoreError> {
        let block = upstream.allocate(request, stream)?;
        stream.wait_for(&self.0)?;
        let (device, (start, bytes)) = (stream.device(), (block.address(), block.bytes()));
        // SAFETY: the block is ready in the order of this stream, as it is for the caller afterwards.
        unsafe { device.driver()?.fill(device.ordinal(), start, !0, bytes, stream.raw()) }?;
        Ok(block)
    }
}

on_both! {
    fn replays_go_on_while_other_blocks_are_copied(rig) {
        let ([compute, io], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut bump, mut pool) = (Bump::on(rig, &compute)?, numbered(&heap, 8, &io)?);
        let host = numbered(&*Heap::pinned(rig.device())?, 4, &io)?;
        let graph = bump.capture(&mut pool)?;
        bump.replay(&graph, &[0, 1, 2, 3])?;

        let stall = rig.stall(&io);
        let (mut out, mut back) = (pool.take(&[3, 1])?, pool.take(&[6])?);
        out.copy_to(&mut host.take(&[0, 1])?, &io)?;
        host.take(&[0])?.copy_to(&mut back, &io)?;
        (0..3).try_for_each(|_| bump.replay(&graph, &[0, 2]))?;
        runs(&compute)?;
        assert!(!out.is_idle()? && !back.is_idle()?);

        drop(stall);
        io.synchronize()?;
        assert!(out.is_idle()? && back.is_idle()?);
        assert_eq!(values(&mut back, &io)?, [4]);
        assert_eq!(values(&mut pool.take(&[0, 2])?, &io)?, [4, 6]);
    }

    fn a_lease_follows_the_replays_before_it_and_a_replay_the_lease(rig) {
        let ([compute, io], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut bump, mut pool) = (Bump::on(rig, &compute)?, numbered(&heap, 4, &io)?);
        let graph = bump.capture(&mut pool)?;
        rig.delay(&compute);
        bump.replay(&graph, &[1])?;
        let (mut from, mut to) = (pool.take(&[1])?, pool.take(&[3])?);
        assert_eq!(values(&mut from, &io)?, [2]);

        rig.delay(&io);
        from.copy_to(&mut to, &io)?;
        to.give_back();
        bump.replay(&graph, &[3])?;
        assert_eq!(values(&mut pool.take(&[3])?, &compute)?, [3]);
    }

    fn a_block_passes_its_work_through_leases_that_do_not_use_it(rig) {
        let ([first, second], heap) = (rig.streams(), Heap::new(rig.device())?);
        let pool = numbered(&heap, 4, &first)?;
        rig.delay(&first);
        pool.take(&[2])?.view_mut(0)?.fill_bytes(0, &first)?;
        (0..3).try_for_each(|_| pool.take(&[1, 2]).map(Lease::give_back))?;
        assert_eq!(values(&mut pool.take(&[2])?, &second)?, [0]);
    }

    fn a_lease_that_ends_on_another_thread_follows_its_per_thread_stream(rig) {
        let ([other], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (pool, own) = (numbered(&heap, 4, &other)?, rig.device().per_thread_stream());
        let mut lease = pool.take(&[3])?;
        rig.delay(&own);
        lease.view_mut(0)?.fill_bytes(0, &own)?;
        std::thread::spawn(move || lease.give_back()).join().unwrap();
        assert_eq!(values(&mut pool.take(&[3])?, &other)?, [0]);
    }

    fn giving_back_does_not_wait_for_a_later_copy_on_the_same_stream(rig) {
        let ([compute, io], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut bump, mut pool) = (Bump::on(rig, &compute)?, numbered(&heap, 8, &io)?);
        let (mut from, mut to, mut filled) = (pool.take(&[7])?, pool.take(&[0])?, pool.take(&[1])?);
        from.copy_to(&mut to, &io)?;
        filled.view_mut(0)?.fill_bytes(0, &io)?;
        filled.hand_off()?;

        let stall = rig.stall(&io);
        drop((from, to, filled));
        bump.run(&mut pool, &[0, 1, 7], 10)?;
        runs(&compute)?;
        drop(stall);
        assert_eq!(values(&mut pool.take(&[0, 1, 7])?, &compute)?, [17, 10, 17]);
    }

    fn the_host_reads_a_finished_block_while_another_is_being_written(rig) {
        let ([io], heap, pinned) = (rig.streams(), Heap::new(rig.device())?, Heap::pinned(rig.device())?);
        let (pool, host) = (numbered(&heap, 8, &io)?, numbered(&pinned, 4, &io)?);
        pool.take(&[5])?.copy_to(&mut host.take(&[0])?, &io)?;
        let stall = rig.stall(&io);
        let unfinished = pool.take(&[6])?.copy_to(&mut host.take(&[1])?, &io)?;
        assert_eq!(host.take(&[0])?.view(0)?.as_slice()?, [5; BLOCK]);
        assert!(!unfinished.is_complete()?);
        drop(stall);

        rig.delay(&io);
        pool.take(&[7])?.copy_to(&mut host.take(&[1])?, &io)?;
        assert_eq!(host.take(&[1])?.view(0)?.as_slice()?, [7; BLOCK]);
    }

    fn a_launch_on_a_lease_runs_beside_those_on_the_pool(rig) {
        let ([decode, prefill], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut decoder, mut prefiller) = (Bump::on(rig, &decode)?, Bump::on(rig, &prefill)?);
        let mut pool = numbered(&heap, 8, &decode)?;
        let mut prompt = pool.take(&[4, 6])?;
        let stall = rig.stall(&prefill);
        prefiller.run(&mut prompt, &[4, 6], 100)?;
        decoder.run(&mut pool, &[5], 1)?;
        runs(&decode)?;

        prompt.give_back();
        decoder.run(&mut pool, &[4, 5, 6], 1)?;
        drop(stall);
        assert_eq!(values(&mut pool.take(&[4, 5, 6])?, &decode)?, [105, 7, 107]);
    }

    fn a_shrink_does_not_wait_for_the_streams_that_filled_the_buffer(rig) {
        let ([loader], heap) = (rig.streams(), Heap::new(rig.device())?);
        let mut buffer = paged(&heap, 1)?;
        buffer.commit(..)?;
        buffer.view_mut(..)?.fill_bytes(0, &loader)?;
        let mut pool = BlockPool::growable(buffer, BLOCK)?;
        let _stall = rig.stall(&loader);
        // The page stays, since an unmap may wait for the device.
        pool.release(1..)?;
        assert!(!loader.is_idle()?);
    }

    fn a_new_page_follows_what_an_adaptor_has_queued_on_it(rig) {
        let [stream, slow] = rig.streams();
        let mut buffer = paged(&Heap::new(rig.device())?.adapt(Poison(slow.clone())), 1)?;
        rig.delay(&slow);
        buffer.commit(..)?;
        buffer.view_mut(..)?.fill_bytes(0, &stream)?;
        slow.synchronize()?;
        assert_eq!(the_value(&gpu_copy::to_vec(&buffer.view(..)?, &stream)?), 0);
    }

    fn a_shrink_waits_for_replays_and_for_leases_that_have_ended(rig) {
        let ([compute, io], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut bump, second) = (Bump::on(rig, &compute)?, PAGE / BLOCK);
        let mut pool = BlockPool::growable(paged(&heap, 2)?, BLOCK)?;
        pool.commit(..)?;
        set(&mut pool.take(&[0])?, &[0], &io)?;
        let graph = bump.capture(&mut pool)?;
        rig.delay(&io);
        pool.take(&[second as u32])?.view_mut(0)?.fill_bytes(1, &io)?;
        pool.release(second..)?;
        assert!(io.is_idle()?);

        rig.delay(&compute);
        bump.replay(&graph, &[0])?;
        pool.release(..)?;
        assert!(compute.is_idle()?);
        assert_eq!(heap.trim()?, 4 * MIB);
    }
}
