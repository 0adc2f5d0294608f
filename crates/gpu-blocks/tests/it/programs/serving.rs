//! Random leases, copies, launches and changes of size of a block pool.

use std::ops::Range;

use fastrand::Rng;
use gpu_blocks::*;
use gpu_copy::fill;
use gpu_core::Graph;

use super::{Program, some_range};
use crate::kit::*;

/// A pool that grows and shrinks under a graph, with leases that are copied to and from a pool on the host.
pub(crate) struct Serving {
    pool: BlockPool<u32>,
    host: BlockPool<u32, Pinned>,
    leases: Vec<Lease<u32>>,
    graph: Graph,
    /// The graph's, and one for launches on another stream.
    bumps: [Bump; 2],
    streams: [Stream; 3],
    blocks: [Option<u32>; BLOCKS],
    slots: [Option<u32>; BLOCKS],
}

const BLOCKS: usize = 12;

/// Gives `blocks` of `model` the `values`, if `write` has succeeded.
fn assign<T>(
    model: &mut [Option<u32>],
    blocks: &[u32],
    values: impl IntoIterator<Item = Option<u32>>,
    write: Result<T>,
) -> Result<()> {
    for (&block, value) in blocks.iter().zip(values) {
        model[block as usize] = value.filter(|_| write.is_ok());
    }
    write.map(drop)
}

fn of(model: &[Option<u32>], blocks: &[u32]) -> Vec<Option<u32>> {
    blocks.iter().map(|&block| model[block as usize]).collect()
}

fn some_of(random: &mut Rng, blocks: impl Iterator<Item = u32>, most: usize) -> Vec<u32> {
    let mut blocks = Vec::from_iter(blocks);
    random.shuffle(&mut blocks);
    blocks.truncate(most);
    blocks
}

impl Serving {
    fn in_pool(&self) -> impl Iterator<Item = u32> {
        (0..BLOCKS as u32).filter(|&block| self.pool.contains(block).unwrap())
    }

    fn launch(&mut self, random: &mut Rng) -> Result<()> {
        let blocks =
            some_of(random, self.in_pool().filter(|&it| self.blocks[it as usize].is_some()), 4);
        let launched = match random.bool() {
            true => self.pool.hand_off().and_then(|()| self.bumps[0].replay(&self.graph, &blocks)),
            false => self.bumps[1].run(&mut self.pool, &blocks, 1),
        };
        let bumped = of(&self.blocks, &blocks).into_iter().map(|value| Some(value? + 1));
        assign(&mut self.blocks, &blocks, bumped, launched)
    }

    fn use_lease(&mut self, random: &mut Rng) -> Result<()> {
        let (at, stream) = (random.usize(..self.leases.len()), &self.streams[random.usize(..3)]);
        let (lease, model) = (&mut self.leases[at], &mut self.blocks);
        let blocks = lease.blocks().to_vec();
        let slots = some_of(random, 0..BLOCKS as u32, blocks.len());
        let (here, there) = (of(model, &blocks), of(&self.slots, &slots));
        let known = |values: &[Option<u32>]| values.iter().all(Option::is_some);
        match random.u8(..6) {
            0 if known(&here) => assign(
                &mut self.slots,
                &slots,
                here,
                lease.copy_to(&mut self.host.take(&slots)?, stream),
            ),
            1 if known(&there) => {
                assign(model, &blocks, there, self.host.take(&slots)?.copy_to(lease, stream))
            }
            2 if known(&here) => {
                let bumped = here.iter().map(|value| Some((*value)? + 1));
                assign(model, &blocks, bumped, self.bumps[random.usize(..2)].run(lease, &blocks, 1))
            }
            3 => {
                // Each block on a stream of its own, with no hand-off.
                let value = random.u32(..1 << 20);
                let mut parts = lease.views_mut()?.into_iter().zip(self.streams.iter().cycle());
                let filled =
                    parts.try_for_each(|(mut view, on)| fill(&mut view, value, on).map(drop));
                assign(model, &blocks, std::iter::repeat(Some(value)), filled.map_err(Error::from))
            }
            _ => {
                let new = Vec::from_iter(blocks.iter().map(|_| random.u32(..1 << 20)));
                assign(model, &blocks, new.iter().copied().map(Some), set(lease, &new, stream))
            }
        }
    }

    fn shrink(&mut self, range: Range<usize>) -> Result<()> {
        let is_taken =
            self.leases.iter().flat_map(Lease::blocks).any(|&it| range.contains(&(it as usize)));
        let outcome = self.pool.release(range.clone());
        assert_eq!(matches!(outcome, Err(Error::BlockTaken { .. })), is_taken);
        if is_taken {
            return Ok(());
        }
        for block in range.filter(|&block| !self.pool.contains(block as u32).unwrap()) {
            self.blocks[block] = None;
        }
        outcome
    }
}

impl Program for Serving {
    fn new(device: &Device) -> Result<Self> {
        let streams = [device.stream()?, device.stream()?, device.stream()?];
        let mut pool =
            BlockPool::growable(GrowableBuffer::new(&*Heap::new(device)?, BLOCKS * BLOCK)?, BLOCK)?;
        pool.commit(..BLOCKS / 2)?;
        let host = BlockPool::new(&*Heap::pinned(device)?, BLOCKS, BLOCK)?;
        let bumps = [Bump::new(&streams[0])?, Bump::new(&streams[1])?];
        let (graph, unknown) = (bumps[0].capture(&mut pool)?, [None; BLOCKS]);
        Ok(Self {
            pool,
            host,
            leases: Vec::new(),
            graph,
            bumps,
            streams,
            blocks: unknown,
            slots: unknown,
        })
    }

    fn step(&mut self, random: &mut Rng) -> Result<()> {
        match random.u8(..16) {
            0 => self.pool.commit(some_range(random, BLOCKS)),
            1 => self.shrink(some_range(random, BLOCKS)),
            2..=4 => self.launch(random),
            5..=7 if !self.leases.is_empty() => {
                self.leases.swap_remove(random.usize(..self.leases.len())).give_back();
                Ok(())
            }
            8..=13 if !self.leases.is_empty() => self.use_lease(random),
            _ => {
                let most = random.usize(1..=3);
                self.leases.push(self.pool.take(&some_of(random, self.in_pool(), most))?);
                self.use_lease(random)
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        fn compare<K: Kind>(
            pool: &BlockPool<u32, K>,
            model: &[Option<u32>],
            on: &Stream,
        ) -> Result<()> {
            let (blocks, wanted): (Vec<u32>, Vec<_>) =
                (0..).zip(model).filter_map(|(block, value)| Some((block, (*value)?))).unzip();
            assert_eq!(values(&mut pool.take(&blocks)?, on)?, wanted, "blocks {blocks:?}");
            Ok(())
        }
        self.leases.clear();
        compare(&self.pool, &self.blocks, &self.streams[2])?;
        compare(&self.host, &self.slots, &self.streams[2])
    }
}
