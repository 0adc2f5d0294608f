//! Committing and releasing, the accounts, and graphs across both.

use std::thread;

use gpu_alloc::{Direct, DriverPool};
use gpu_blocks::*;
use gpu_copy::{fill, to_vec};
use gpu_testkit::{Outcome, Rig, Sim, on_both};

use crate::kit::*;

/// A graph that was captured on the middle goes on to use both ends.
fn grows_at_both_ends<K: Kind>(rig: &Rig, memory: &Memory<K>) -> Outcome {
    let [stream] = rig.streams();
    let (mut bump, mut buffer) = (Bump::on(rig, &stream)?, paged(memory, 8)?);
    let (address, middle, last) = (buffer.address(), 4 * PAGE, 8 * PAGE - BLOCK);
    buffer.commit(middle..middle + BLOCK)?;
    fill(&mut buffer.view_mut(middle..middle + BLOCK)?, 10, &stream)?;
    let graph = bump.capture(&mut buffer)?;
    let blocks = [middle, 0, last].map(|start| (start / BLOCK) as u32);
    bump.replay(&graph, &blocks[..1])?;

    buffer.commit(..)?;
    fill(&mut buffer.view_mut(..BLOCK)?, 20, &stream)?;
    fill(&mut buffer.view_mut(last..)?, 30, &stream)?;
    buffer.hand_off()?;
    bump.replay(&graph, &blocks)?;
    for (start, value) in [(middle, 12), (0, 21), (last, 31)] {
        assert_eq!(to_vec(&buffer.view(start..start + BLOCK)?, &stream)?, [value; BLOCK]);
    }
    assert_eq!((buffer.address(), buffer.held()?), (address, 16 * MIB));
    Ok(())
}

on_both! {
    fn device_memory_grows_under_a_graph(rig) {
        grows_at_both_ends(rig, &*Heap::new(rig.device())?)?;
    }

    fn pinned_memory_grows_under_a_graph_where_the_host_has_pages(rig) {
        let heap = Heap::pinned(rig.device())?;
        if heap.heap_statistics()?.uses_pages {
            grows_at_both_ends(rig, &heap)?;
        } else {
            println!("this host gives no pages");
            refused!(paged(&heap, 1), Error::Core(CoreError::Unsupported { .. }));
        }
    }

    fn a_page_goes_when_its_last_element_does(rig) {
        let ([stream], memory) = (rig.streams(), Heap::new(rig.device())?.counted());
        let mut buffer = paged(&memory, 8)?;
        buffer.commit(PAGE - 4..3 * PAGE + 4)?;
        buffer.view_mut(PAGE - 4..3 * PAGE + 4)?.fill_bytes(7, &stream)?;
        assert_eq!((buffer.held()?, memory.statistics()?.live), (8 * MIB, 8 * MIB));

        buffer.release(PAGE + 1..3 * PAGE)?;
        assert_eq!(ends(buffer.committed()?), [(PAGE - 4, PAGE + 1), (3 * PAGE, 3 * PAGE + 4)]);
        assert_eq!((buffer.held()?, memory.statistics()?.live), (6 * MIB, 6 * MIB));
        assert_eq!(to_vec(&buffer.view(PAGE - 4..=PAGE)?, &stream)?, [0x0707_0707; 5]);
        refused!(buffer.view(PAGE..PAGE + 9), Error::NotCommitted { start: 524289, end: 524297 });
        refused!(buffer.view_mut(..), Error::NotCommitted { start: 0, .. });

        // Releasing twice frees nothing twice.
        (0..2).try_for_each(|_| buffer.release(..))?;
        memory.trim()?;
        assert_eq!((memory.usage()?.held, memory.statistics()?.peak_live), (0, 8 * MIB));
    }

    fn a_failed_commit_leaves_it_as_it_was_and_can_be_tried_again(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let budget = heap.budget("cache", 8 * MIB)?;
        let mut buffer = paged(&budget, 8)?;
        buffer.commit(2 * PAGE..3 * PAGE)?;
        fill(&mut buffer.view_mut(2 * PAGE..3 * PAGE)?, 5, &stream)?;

        let Err(Error::Core(CoreError::OutOfMemory(full))) = buffer.commit(..) else { panic!() };
        assert_eq!((full.requested, full.live), (14 * MIB, 2 * MIB));
        assert_eq!(full.limit.map(|limit| limit.bytes), Some(8 * MIB));
        assert_eq!(ends(buffer.committed()?), [(2 * PAGE, 3 * PAGE)]);
        assert_eq!((buffer.held()?, heap.usage()?.held), (2 * MIB, 2 * MIB));

        budget.set_limit(16 * MIB)?;
        buffer.commit(..)?;
        assert_eq!(the_value(&to_vec(&buffer.view(2 * PAGE..3 * PAGE)?, &stream)?), 5);
    }

    fn more_than_the_device_has_is_refused_at_once(rig) {
        let heap = Heap::new(rig.device())?;
        let mut buffer = GrowableBuffer::<u8>::new(&heap, 1 << 40)?;
        assert!(buffer.commit(..).is_err_and(|error| error.is_out_of_memory()));
        assert_eq!(heap.heap_statistics()?.pages_mapped, 0);
        buffer.commit((1 << 40) - 1..)?;
        assert_eq!((buffer.held()?, heap.heap_statistics()?.pages_mapped), (32 * MIB, 1));
    }

    fn a_commit_takes_the_room_of_freed_memory_that_work_still_uses(rig) {
        let ([stream], memory) = (rig.streams(), Heap::new(rig.device())?.limit(8 * MIB));
        let mut buffer = paged(&memory, 4)?;
        let mut old = memory.alloc::<u8>(8 * MIB, &stream)?;
        rig.delay(&stream);
        old.fill_bytes(1, &stream)?;
        drop(old);
        buffer.commit(..)?;
        assert_eq!(memory.usage()?.held, 8 * MIB);
    }

    fn a_graph_is_refused_while_a_view_of_it_is_released(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut buffer, mut out) = (paged(&heap, 4)?, heap.zeroed::<u32>(8, &stream)?);
        let across = PAGE - 4..PAGE + 4;
        buffer.commit(..)?;
        let (graph, ()) = stream.capture(|stream| -> Result<()> {
            buffer.view_mut(across.clone())?.fill_bytes(1, stream)?;
            Ok(gpu_copy::copy(&buffer.view(across.clone())?, &mut out, stream).map(drop)?)
        })?;
        buffer.release(2 * PAGE..)?;
        graph.replay()?;
        buffer.release(PAGE..)?;
        refused!(graph.replay(), Error::NotCommitted { start: PAGE, end: 524292 });

        // The graph runs on the new page.
        heap.trim()?;
        buffer.commit(across.clone())?;
        out.fill_bytes(0, &stream)?;
        graph.replay()?;
        assert_eq!(to_vec(&out, &stream)?, [0x0101_0101; 8]);
    }

    fn a_release_waits_for_work_in_flight(rig) {
        let ([writer, reader], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut buffer, mut out) = (paged(&heap, 1)?, heap.zeroed::<u32>(PAGE, &reader)?);
        buffer.commit(..)?;
        let (graph, ()) = writer.capture(|stream| -> Result<()> {
            Ok(buffer.view_mut(..)?.fill_bytes(2, stream)?)
        })?;
        graph.replay()?;
        rig.delay(&reader);
        gpu_copy::copy(&buffer.view(..)?, &mut out, &reader)?;
        buffer.release(..)?;
        assert!(reader.is_idle()?);

        buffer.commit(..)?;
        buffer.hand_off()?;
        rig.delay(&writer);
        graph.replay()?;
        buffer.release(..)?;
        assert!(writer.is_idle()?);
        assert_eq!(the_value(&to_vec(&out, &reader)?), 0x0202_0202);
    }

    fn pages_that_were_mapped_ahead_are_committed_with_no_new_mapping(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let mut buffer = paged(&heap, 8)?;
        let mapper = buffer.mapper();
        thread::spawn(move || mapper.map(..6 * PAGE)).join().unwrap()?;
        assert_eq!((buffer.held()?, heap.usage()?.live), (12 * MIB, 12 * MIB));
        refused!(buffer.view(..1), Error::NotCommitted { .. });

        let calls = rig.sim().map(|sim| sim.calls());
        buffer.commit(..4 * PAGE)?;
        assert_eq!(rig.sim().map(|sim| sim.calls()), calls);
        assert_eq!(heap.heap_statistics()?.pages_mapped, 6);
        buffer.view_mut(..4 * PAGE)?.fill_bytes(1, &stream)?;
        buffer.release(4 * PAGE..)?;
        assert_eq!(buffer.held()?, 8 * MIB);
    }

    fn bad_input_is_refused(rig) {
        let heap = Heap::new(rig.device())?;
        let mut buffer = paged(&heap, 1)?;
        let outside = |it: Result<()>| refused!(it, Error::Core(CoreError::OutOfBounds { .. }));
        outside(buffer.commit(..=PAGE));
        outside(buffer.release(1..=usize::MAX));
        outside(buffer.mapper().map(PAGE + 1..));
        outside(buffer.view(PAGE..PAGE + 1).map(drop));
        buffer.commit(9..9)?;
        buffer.release(9..9)?;
        assert_eq!((buffer.view(9..9)?.len(), buffer.held()?), (0, 0));
        GrowableBuffer::<u8>::with_page_bytes(&heap, 0, 0)?.commit(..)?;

        let overflows = |result: Result<GrowableBuffer<u32>>| {
            refused!(result, Error::Core(CoreError::SizeOverflow { .. }));
        };
        overflows(GrowableBuffer::new(&heap, usize::MAX / 2));
        overflows(GrowableBuffer::with_page_bytes(&heap, 1, usize::MAX));
        refused!(GrowableBuffer::<u8>::new(&heap, 1 << 62), Error::Core(CoreError::Driver(_)));
        refused!(GrowableBuffer::<()>::new(&heap, 1), Error::EmptyElement);
        let of_driver = DriverPool::new(rig.device())?;
        refused!(paged(&of_driver, 1), Error::Core(CoreError::NotInChain { .. }));
        let on_slabs = Heap::over(&*Direct::device(rig.device())?);
        refused!(paged(&on_slabs, 1), Error::Core(CoreError::Unsupported { .. }));
    }
}

#[test]
fn a_commit_that_fills_the_device_gives_all_of_it_back() {
    Rig::on_sim(Sim::builder().memory(64 * MIB), |rig| {
        let (heap, free) =
            (Heap::new(rig.device())?, || rig.device().memory_info().map(|it| it.free));
        let _other =
            Direct::device(rig.device())?.alloc::<u8>(32 * MIB, &rig.device().stream()?)?;
        let (mut buffer, before) = (paged(&heap, 24)?, free()?);
        assert!(buffer.commit(..).is_err_and(|error| error.is_out_of_memory()));
        assert_eq!((buffer.held()?, free()?), (0, before));
        Ok(buffer.commit(..before / 4)?)
    });
}
