//! Views of both types in batches, captures and collectives, and on other devices.

use gpu_blocks::*;
use gpu_copy::{Batch, fill, to_vec};
use gpu_nccl::{Communicator, Group, Reduction};
use gpu_testkit::{Outcome, on_both};

use crate::kit::*;

/// Sends blocks 1 and 3 of the first rank to blocks 2 and 0 of the last, which may be the same.
fn send_blocks(comms: &[Communicator]) -> Outcome {
    let (sender, receiver) = (&comms[0], &comms[comms.len() - 1]);
    let out = sender.device().stream()?;
    let back = if comms.len() == 1 { out.clone() } else { receiver.device().stream()? };
    let from = numbered(&*Heap::new(sender.device())?, 4, &out)?;
    let to = numbered(&*Heap::new(receiver.device())?, 4, &back)?;
    let (source, mut target) = (from.take(&[1, 3])?, to.take(&[2, 0])?);
    {
        let (sources, mut targets) = (source.views()?, target.views_mut()?);
        let mut group = Group::new();
        for (source, target) in sources.iter().zip(&mut targets) {
            group.send(sender, source, receiver.rank(), &out)?;
            group.receive(receiver, target, sender.rank(), &back)?;
        }
        group.submit()?;
    }
    drop((source, target));
    assert_eq!(values(&mut to.take(&[0, 1, 2, 3])?, &back)?, [3, 1, 1, 3]);
    Ok(())
}

on_both! {
    fn one_batch_writes_blocks_and_a_growable_buffer(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (pool, mut buffer) = (numbered(&heap, 8, &stream)?, paged(&heap, 2)?);
        buffer.commit(PAGE..PAGE + BLOCK)?;
        let (source, mut target) = (pool.take(&[6])?, pool.take(&[5, 0, 3])?);
        {
            let (from, mut to) = (source.view(0)?, target.views_mut()?);
            let mut tail = buffer.view_mut(PAGE..PAGE + BLOCK)?;
            let [first, second, _] = &mut to[..] else { panic!() };
            let mut batch = Batch::new(&stream);
            batch.add(&from, first)?.add(&[9; BLOCK], second)?.add(&from, &mut tail)?;
            batch.run()?;
        }
        assert_eq!(values(&mut target, &stream)?, [6, 9, 3]);
        assert_eq!(to_vec(&buffer.view(PAGE..PAGE + BLOCK)?, &stream)?, [6; BLOCK]);
    }

    fn a_graph_copies_a_lease_until_that_is_given_back(rig) {
        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let pool = numbered(&heap, 8, &stream)?;
        let host = numbered(&*Heap::pinned(rig.device())?, 4, &stream)?;
        let (mut blocks, mut slots) = (pool.take(&[7, 2])?, host.take(&[0, 3])?);
        let (graph, _) = stream.capture(|stream| blocks.copy_to(&mut slots, stream))?;
        for round in [10, 20] {
            set(&mut blocks, &[round, round + 1], &stream)?;
            graph.replay()?;
            assert_eq!(values(&mut slots, &stream)?, [round, round + 1]);
            slots.hand_off()?;
        }
        blocks.give_back();
        let _again = pool.take(&[7, 2])?;
        refused!(graph.replay(), Error::GivenBack { first_block: 2 });
    }

    fn collectives_take_blocks_and_a_growable_buffer(rig) {
        let comms = Communicator::builder().local(&rig.devices()[..1])?;
        send_blocks(&comms)?;

        let ([stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut buffer, mut sum) = (paged(&heap, 2)?, heap.zeroed(8, &stream)?);
        buffer.commit(..)?;
        fill(&mut buffer.view_mut(PAGE - 4..PAGE + 4)?, 3, &stream)?;
        comms[0].all_reduce(&buffer.view(PAGE - 4..PAGE + 4)?, &mut sum, Reduction::Sum, &stream)?;
        assert_eq!(to_vec(&sum, &stream)?, [3; 8]);
    }
}

on_both! {
    two_gpus:

    fn blocks_go_to_another_rank(rig) {
        send_blocks(&Communicator::builder().local(&rig.devices()[..2])?)?;
    }

    fn blocks_go_to_another_device_with_or_without_peer_access(rig) {
        let [here, there] = [0, 1].map(|ordinal| &rig.devices()[ordinal]);
        let (stream, far) = (here.stream()?, there.stream()?);
        let from = numbered(&*Heap::new(here)?, 4, &stream)?;
        let mut to = BlockPool::growable(paged(&*Heap::new(there)?, 1)?, BLOCK)?;
        to.commit(..4)?;
        from.take(&[3, 1])?.copy_to(&mut to.take(&[0, 2])?, &stream)?;
        // Where no link joins the two, this second copy is relayed as the first was.
        _ = gpu_copy::enable_peer_access(&rig.devices()[..2], (0, 0));
        from.take(&[0, 2])?.copy_to(&mut to.take(&[1, 3])?, &stream)?;
        assert_eq!(values(&mut to.take(&[0, 1, 2, 3])?, &far)?, [3, 0, 1, 2]);
    }
}
