//! The ways in which the manual hands over parts of a KV cache.

use gpu_blocks::{BlockPool, Heap};
use gpu_share::Block;

use crate::world::{BLOCK, BLOCKS, fill, on_sim, read, receive};

#[test]
fn a_scheduler_chooses_blocks_by_index() {
    on_sim(|world| {
        let (ours, theirs) = world.channel()?;
        let mut table = Vec::from_iter(ours.take("kv", BLOCKS)?.into_iter().map(Some));
        let mut chosen = Vec::from_iter([5, 2].map(|at| table[at].take().unwrap()));
        fill(&mut chosen, 7, &world.first)?;
        ours.send(&mut chosen, 0, &world.first)?;
        let blocks = receive(&theirs, &world.second)?.blocks;
        assert_eq!(Vec::from_iter(blocks.iter().map(Block::index)), [5, 2]);
        assert_eq!(read(&blocks[1], &world.second)?, [7; BLOCK]);
        Ok(())
    });
}

#[test]
fn blocks_go_from_pool_to_pool_by_way_of_a_channel() {
    on_sim(|world| {
        let (ours, theirs) = world.channel()?;
        let [from, to] = [&world.first, &world.second]
            .map(|stream| BlockPool::<u8>::new(&Heap::new(stream.device())?.into(), 16, BLOCK / 2));
        let (mut lease, mut slots) = (from?.take(&[9, 3])?, to?.take(&[0, 15])?);
        let values = Vec::from_iter((0..BLOCK).map(|at| at as u8));
        lease.scatter(&values[..], &world.first)?;

        world.rig.delay(&world.first);
        let mut blocks = ours.take("kv", 1)?;
        lease.gather(&mut blocks[0].view_mut::<u8>()?, &world.first)?;
        ours.send(&mut blocks, 0, &world.first)?;
        let mut delivery = receive(&theirs, &world.second)?;
        slots.scatter(&delivery.blocks[0].view::<u8>()?, &world.second)?;
        theirs.send(&mut delivery.blocks, 0, &world.second)?;
        fill(&mut receive(&ours, &world.first)?.blocks, 0, &world.first)?;

        assert_eq!(gpu_copy::to_vec(&slots.view(1)?, &world.second)?, values[BLOCK / 2..]);
        Ok(delivery.arrival.synchronize()?)
    });
}
