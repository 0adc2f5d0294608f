//! One kernel that finds its blocks in a table, and ways to see what blocks hold.

use bytemuck::{cast_slice, cast_slice_mut};
use gpu_blocks::*;
use gpu_core::{Argument, Graph, Kernel, LaunchShape, Module};
use gpu_sim::{Access, Launch, Plan, Sim};
use gpu_testkit::Rig;

pub(crate) const MIB: usize = 1 << 20;
/// The words in a block, and in the smallest page.
pub(crate) const BLOCK: usize = 64;
pub(crate) const PAGE: usize = 2 * MIB / 4;
/// The entries in a table, and one that names no block.
const ROWS: usize = 8;
const NONE: u32 = u32::MAX;

fn plan(launch: &Launch<'_>) -> Plan {
    let [words, add] = [2, 3].map(|index| u32::from_ne_bytes(launch.parameter(index)));
    let (pool, bytes) = (launch.address(0), 4 * words as usize);
    let table = Access::read(launch.address(1), 4 * launch.shape().grid[0] as usize);
    Plan::new([table], move |kernel| {
        let table: Vec<u32> = cast_slice(kernel.bytes(0)).to_vec();
        for block in table.into_iter().filter(|&block| block != NONE) {
            let start = pool + u64::from(block) * bytes as u64;
            let block = kernel.reach(Access::read_write(start, bytes));
            for word in cast_slice_mut::<_, u32>(kernel.bytes_mut(block)) {
                *word = word.wrapping_add(add);
            }
        }
    })
    .reaching(pool)
}

pub(crate) fn define(sim: &Sim) {
    // SAFETY: the plan touches what bump.ptx does.
    unsafe { sim.define_kernel("bump", plan) };
}

/// The kernel with a table of its own.
pub(crate) struct Bump {
    kernel: Kernel,
    table: Buffer<u32>,
    stream: Stream,
    pub(crate) block_len: usize,
}

impl Bump {
    /// It has run once, since a first launch or copy may wait for a stalled stream.
    pub(crate) fn on(rig: &Rig, stream: &Stream) -> Result<Self> {
        rig.sim().into_iter().for_each(|sim| define(sim));
        gpu_copy::prepare(rig.device())?;
        let mut bump = Self::new(stream)?;
        bump.run(0u64, &[], 0)?;
        stream.synchronize()?;
        Ok(bump)
    }

    pub(crate) fn new(stream: &Stream) -> Result<Self> {
        let module = Module::from_ptx(stream.device(), include_str!("bump.ptx"))?;
        let table = Heap::new(stream.device())?.alloc(ROWS, stream)?;
        Ok(Self { kernel: module.kernel("bump")?, table, stream: stream.clone(), block_len: BLOCK })
    }

    /// Queues the writing of the table.
    fn aim(&mut self, blocks: &[u32]) -> Result<()> {
        let mut rows = [NONE; ROWS];
        rows[..blocks.len()].copy_from_slice(blocks);
        Ok(gpu_copy::copy(&rows, &mut self.table, &self.stream).map(drop)?)
    }

    /// Adds `add` to every word of `blocks`.
    pub(crate) fn run(&mut self, pool: impl Base, blocks: &[u32], add: u32) -> Result<()> {
        self.aim(blocks)?;
        self.launch(pool, add, &self.stream)
    }

    /// A graph that adds 1 to the blocks in the table.
    pub(crate) fn capture(&self, pool: impl Base) -> Result<Graph> {
        Ok(self.stream.capture(|stream| self.launch(pool, 1, stream))?.0)
    }

    pub(crate) fn replay(&mut self, graph: &Graph, blocks: &[u32]) -> Result<()> {
        self.aim(blocks)?;
        Ok(graph.replay()?)
    }

    fn launch(&self, pool: impl Base, add: u32, stream: &Stream) -> Result<()> {
        let shape = LaunchShape::new([ROWS as u32, 1, 1], [128, 1, 1]);
        let arguments = (pool, &self.table, self.block_len as u32, add);
        // SAFETY: the arguments are those of bump.ptx. Each test names only blocks that `pool` holds, except
        // on the simulator to see that it is caught.
        Ok(unsafe { self.kernel.launch(stream, shape, arguments) }?)
    }
}

pub(crate) trait Base: Argument<Value = Address> {}
impl<A: Argument<Value = Address>> Base for A {}

/// A pool in which each word of a block is that block's number.
pub(crate) fn numbered<K: Kind>(
    memory: &Memory<K>,
    blocks: u32,
    stream: &Stream,
) -> Result<BlockPool<u32, K>> {
    let (pool, all) = (BlockPool::new(memory, blocks as usize, BLOCK)?, Vec::from_iter(0..blocks));
    set(&mut pool.take(&all)?, &all, stream)?;
    stream.synchronize()?;
    Ok(pool)
}

/// Queues the setting of every word of each block to its value.
pub(crate) fn set<K: Kind>(
    lease: &mut Lease<u32, K>,
    values: &[u32],
    stream: &Stream,
) -> Result<()> {
    let blocks = Vec::from_iter(values.iter().map(|&value| vec![value; lease.block_len()]));
    lease.scatter(&blocks.concat(), stream).map(drop)
}

/// The value of each block, all of whose words must be the same.
pub(crate) fn values<K: Kind>(lease: &mut Lease<u32, K>, stream: &Stream) -> Result<Vec<u32>> {
    let mut words = vec![0; lease.blocks().len() * lease.block_len()];
    lease.gather(&mut words, stream)?;
    Ok(words.chunks(lease.block_len()).map(the_value).collect())
}

pub(crate) fn the_value(words: &[u32]) -> u32 {
    assert!(words == vec![words[0]; words.len()], "torn: {:?}", &words[..words.len().min(64)]);
    words[0]
}

/// A growable buffer with room for so many of the smallest pages.
pub(crate) fn paged<K: Kind>(memory: &Memory<K>, pages: usize) -> Result<GrowableBuffer<u32, K>> {
    GrowableBuffer::with_page_bytes(memory, pages * PAGE, 2 * MIB)
}

/// The start and end of each range.
pub(crate) fn ends(ranges: Vec<std::ops::Range<usize>>) -> Vec<(usize, usize)> {
    ranges.into_iter().map(|range| (range.start, range.end)).collect()
}

/// Asserts that a result is an error that converts to this pattern.
macro_rules! refused {
    ($result:expr, $pattern:pat) => {
        match $result.map(drop).map_err(gpu_blocks::Error::from) {
            Err($pattern) => {}
            other => panic!("{other:?} is not {}", stringify!($pattern)),
        }
    };
}
pub(crate) use refused;
