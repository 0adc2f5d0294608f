//! Both types in a region that sleeps, and under NCCL, which must never register pages that may go.

use gpu_alloc::{Contents, Region};
use gpu_blocks::*;
use gpu_copy::{fill, to_vec};
use gpu_nccl::{Communicator, Group, Reduction};
use gpu_testkit::on_both;

use crate::kit::*;

fn asleep<T, E: Into<Error>>(result: Result<T, E>) {
    refused!(result.map_err(Into::<Error>::into), Error::Core(CoreError::Asleep { .. }));
}

on_both! {
    fn pools_sleep_with_their_region(rig) {
        let ([stream], region) = (rig.streams(), Region::new(rig.device(), "cache")?);
        let (mut bump, mut growing) = (Bump::on(rig, &stream)?, BlockPool::growable(paged(&region, 4)?, BLOCK)?);
        growing.commit(..8)?;
        set(&mut growing.take(&[1, 2])?, &[1, 2], &stream)?;
        for mut pool in [growing, numbered(&region, 8, &stream)?] {
            let (graph, mut lease) = (bump.capture(&mut pool)?, pool.take(&[2])?);
            rig.delay(&stream);
            bump.replay(&graph, &[1])?;
            region.sleep(Contents::Keep)?;
            assert_eq!(region.usage()?.held, 0);
            asleep(graph.replay());
            asleep(bump.run(&mut pool, &[1], 1));
            asleep(values(&mut lease, &stream));
            asleep(values(&mut pool.take(&[1])?, &stream));
            lease.give_back();

            region.wake()?;
            bump.replay(&graph, &[1, 2])?;
            assert_eq!(values(&mut pool.take(&[1, 2])?, &stream)?, [3, 3]);
        }
    }

    fn a_sleeping_buffer_can_shrink_or_be_dropped_and_cannot_grow(rig) {
        let ([stream], region) = (rig.streams(), Region::new(rig.device(), "cache")?);
        let (mut buffer, mut dropped) = (paged(&region, 4)?, paged(&region, 1)?);
        buffer.commit(..2 * PAGE)?;
        dropped.commit(..)?;
        fill(&mut buffer.view_mut(..2 * PAGE)?, 7, &stream)?;
        region.sleep(Contents::Unchanged)?;
        asleep(buffer.commit(..));
        asleep(buffer.mapper().map(..));
        asleep(to_vec(&buffer.view(..8)?, &stream));
        buffer.release(..PAGE)?;
        drop(dropped);

        region.wake()?;
        assert_eq!(region.usage()?.live, 2 * MIB);
        buffer.commit(..)?;
        fill(&mut buffer.view_mut(..PAGE)?, 8, &stream)?;
        region.sleep(Contents::Unchanged)?;
        region.wake()?;
        assert_eq!(to_vec(&buffer.view(PAGE - 1..=PAGE)?, &stream)?, [8, 7]);
        drop(buffer);
        region.trim()?;
        assert_eq!((region.usage()?.held, region.host_bytes()), (0, 0));
    }
}

on_both! {
    two_gpus:

    fn a_captured_collective_replays_after_its_pages_have_changed(rig) {
        let comms = Communicator::builder().local(&rig.devices()[..2])?;
        let rank = |comm: &Communicator| -> Result<(), CoreError> {
            let (heap, stream) = (Heap::new(comm.device())?, comm.device().stream()?);
            let mut buffer = paged(&heap, 1)?;
            buffer.commit(..)?;
            let (graph, ()) = stream.capture(|stream| -> Result<(), CoreError> {
                let (mut view, mut group) = (buffer.view_mut(..8)?, Group::new());
                group.all_reduce_in_place(comm, &mut view, Reduction::Sum, stream)?;
                Ok(group.submit().map(drop)?)
            })?;
            for value in [1, 2] {
                buffer.commit(..)?;
                fill(&mut buffer.view_mut(..8)?, value, &stream)?;
                graph.replay()?;
                assert_eq!(to_vec(&buffer.view(..8)?, &stream)?, [2 * value; 8]);
                buffer.release(..)?;
                heap.trim()?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let ranks = Vec::from_iter(comms.iter().map(|comm| scope.spawn(|| rank(comm))));
            ranks.into_iter().try_for_each(|rank| rank.join().unwrap())
        })?;
    }
}
