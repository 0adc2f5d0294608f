//! The size of a kernel launch.

use crate::Properties;

/// Enough warps to hide latency, and few enough that a kernel seldom runs out of registers.
const THREADS: u32 = 256;

/// How many threads a launch has, and the shared memory that each block gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaunchShape {
    /// Blocks, in x, y and z.
    pub grid: [u32; 3],
    /// Threads in a block, in x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: u32,
}

impl LaunchShape {
    /// A launch with no dynamic shared memory.
    pub const fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared_bytes: 0 }
    }

    /// A shape for a kernel whose threads stride by the size of the grid over `elements`. It has no
    /// more blocks than the device can run at once, and none for no elements.
    pub fn striding(elements: usize, device: &Properties) -> Self {
        let threads = THREADS.min(device.max_threads_per_block).min(device.max_block[0]).max(1);
        let resident = (device.total_threads() / u64::from(threads)).min(device.max_grid[0].into());
        let blocks = (elements as u64).div_ceil(threads.into()).min(resident.max(1));
        Self::new([blocks as u32, 1, 1], [threads, 1, 1])
    }

    /// A shape with a thread for each point of `extent`, in x, y and z, and a few beyond its edges.
    /// There is none if the grid would be too large for the device.
    pub fn covering(extent: [usize; 3], device: &Properties) -> Option<Self> {
        let mut shape = Self::new([0; 3], [1; 3]);
        let mut left = THREADS.min(device.max_threads_per_block).max(1);
        for (axis, points) in extent.into_iter().enumerate() {
            let fitted = points.min(THREADS as usize).next_power_of_two() as u32;
            let side = fitted.min(left).min(device.max_block[axis]).max(1);
            let blocks = u32::try_from(points.div_ceil(side as usize)).ok();
            shape.grid[axis] = blocks.filter(|&blocks| blocks <= device.max_grid[axis])?;
            (shape.block[axis], left) = (side, left / side);
        }
        Some(shape)
    }

    /// The same with `bytes` of dynamic shared memory for each block.
    #[must_use]
    pub const fn with_shared_bytes(self, bytes: u32) -> Self {
        Self { shared_bytes: bytes, ..self }
    }
}
