//! A toy model whose next token depends on every earlier one, by way of a paged cache.

use bytemuck::{cast_slice, cast_slice_mut};
use gpu_alloc::Region;
use gpu_blocks::{BlockPool, Buffer, Result, Stream};
use gpu_core::{Graph, LaunchShape, Module};
use gpu_sim::{Access, Launch, Plan, Sim};

/// The tokens in a block, the blocks in a request's table, and the requests in a batch.
pub(crate) const BLOCK: usize = 4;
const TABLE: usize = 8;
pub(crate) const BATCH: usize = 4;
const VOCABULARY: u32 = 1024;

/// One request's part of a step: a position, the token there, and its block table.
pub(crate) type Row = [u32; 2 + TABLE];

pub(crate) struct Model {
    /// Holds all of the model's memory, so that it can sleep.
    pub(crate) region: Region,
    rows: Buffer<Row>,
    next: Buffer<u32>,
    /// One for each size of batch. They keep the weights, and are never captured again.
    graphs: Vec<Graph>,
}

impl Model {
    pub(crate) fn load(number: usize, cache: &mut BlockPool<u32>, stream: &Stream) -> Result<Self> {
        let decode =
            Module::from_ptx(stream.device(), include_str!("decode.ptx"))?.kernel("decode")?;
        let region = Region::new(stream.device(), &format!("model {number}"))?;
        let weights = Vec::from_iter((0..VOCABULARY).map(|token| weight(number, token)));
        let weights = gpu_copy::upload(&region, &weights, stream)?;
        let (rows, mut next) = (region.alloc(BATCH, stream)?, region.alloc(BATCH, stream)?);
        let mut graphs = Vec::new();
        for batch in 1..=BATCH as u32 {
            let shape = LaunchShape::new([1, 1, 1], [batch, 1, 1]);
            let arguments = (&mut *cache, &weights, &rows, &mut next);
            // SAFETY: the arguments are those of decode.ptx. Only `step` replays the graph, and its caller
            // vouches for the rows.
            graphs.push(
                stream.capture(|stream| unsafe { decode.launch(stream, shape, arguments) })?.0,
            );
        }
        Ok(Self { region, rows, next, graphs })
    }

    /// The next token for each of up to [`BATCH`] rows.
    ///
    /// # Safety
    ///
    /// Each token must be in the vocabulary. Each row's table must name blocks of its own up to its position,
    /// and they must be in the pool.
    pub(crate) unsafe fn step(&mut self, rows: &[Row]) -> Result<Vec<u32>> {
        let graph = &self.graphs[rows.len() - 1];
        gpu_copy::copy(rows, &mut self.rows.view_mut(..rows.len())?, graph.stream())?;
        graph.replay()?;
        Ok(gpu_copy::to_vec(&self.next.view(..rows.len())?, graph.stream())?)
    }
}

fn weight(model: usize, token: u32) -> u32 {
    (token + 1).wrapping_mul(0x9e37_79b9).rotate_left(7 * model as u32)
}

fn fold(cached: impl Iterator<Item = u32>) -> u32 {
    cached.fold(0, |sum: u32, value| sum.wrapping_mul(31).wrapping_add(value)) >> 22
}

/// The token that follows `tokens`, by the CPU.
pub(crate) fn reference(model: usize, tokens: &[u32]) -> u32 {
    fold(tokens.iter().map(|&token| weight(model, token)))
}

/// Tells the simulator what the kernel does. It reaches each block through the table, so the checker sees
/// whether the scheduler keeps the launch's promise.
pub(crate) fn simulate(sim: &Sim) {
    let plan = |launch: &Launch<'_>| {
        let [cache, weights, rows, next] = [0, 1, 2, 3].map(|index| launch.address(index));
        let batch = launch.shape().block[0] as usize;
        let known = [
            Access::read(weights, 4 * VOCABULARY as usize),
            Access::read(rows, size_of::<Row>() * batch),
            Access::write(next, 4 * batch),
        ];
        let plan = Plan::new(known, move |kernel| {
            for at in 0..batch {
                let [position, token, table @ ..] = cast_slice::<_, Row>(kernel.bytes(1))[at];
                let (position, mut cached) = (position as usize, Vec::new());
                let weight: u32 = cast_slice(kernel.bytes(0))[token as usize];
                for (index, &block) in table[..=position / BLOCK].iter().enumerate() {
                    let start = cache + u64::from(block) * 4 * BLOCK as u64;
                    let block = kernel.reach(Access::read_write(start, 4 * BLOCK));
                    if index == position / BLOCK {
                        cast_slice_mut(kernel.bytes_mut(block))[position % BLOCK] = weight;
                    }
                    cached.extend_from_slice(cast_slice(kernel.bytes(block)));
                }
                cast_slice_mut(kernel.bytes_mut(2))[at] =
                    fold(cached.into_iter().take(position + 1));
            }
        });
        plan.reaching(cache)
    };
    // SAFETY: the plan touches what decode.ptx does.
    unsafe { sim.define_kernel("decode", plan) };
}
