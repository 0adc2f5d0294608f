//! A warm `Buffer` from the heap against the driver's stream-ordered pool.

use std::hint::black_box;
use std::time::Duration;

use anyhow::Result;
use gpu_alloc::Heap;
use gpu_core::Device;
use gpu_core::sys::{Address, RawPool, RawStream, Status};

use crate::harness::{Group, Rows};
use crate::micro::{batch, compare};
use crate::raw::{function, in_context};

const NAME: &str = "alloc/buffer-pair";
pub(crate) const GROUP: Group = Group { prefixes: &[NAME], run };

const BYTES: usize = 64 << 10;

fn run(rows: &mut Rows) -> Result<()> {
    type Allocate = unsafe extern "C" fn(*mut Address, usize, RawStream) -> Status;
    type Free = unsafe extern "C" fn(Address, RawStream) -> Status;
    // SAFETY: the types are those of cuda.h.
    let (allocate, free): (Allocate, Free) =
        unsafe { (function("cuMemAllocAsync")?, function("cuMemFreeAsync")?) };

    let device = Device::open(0)?;
    let (heap, stream) = (Heap::new(&device)?, device.stream()?);
    let raw = stream.raw();
    let ours = |size: fn(usize) -> usize| {
        batch_of(size, |bytes| {
            heap.alloc::<u8>(bytes, &stream).map(|buffer| _ = black_box(&buffer))
        })
    };
    let baseline = |size: fn(usize) -> usize| {
        stream.synchronize()?;
        batch_of(size, |bytes| {
            let mut address = 0;
            // SAFETY: the stream is live, and the block is freed once, unused.
            unsafe {
                allocate(&mut address, bytes, raw).check("cuMemAllocAsync")?;
                free(address, raw).check("cuMemFreeAsync")
            }
        })
    };
    in_context(&device, || {
        keep_default_pool(&device)?;
        compare(rows, NAME, || ours(|_| BYTES), || baseline(|_| BYTES))?;
        // No size follows itself here, so each pair splits a free block and merges it again.
        let varying = |turn: usize| BYTES + turn % 64 * 4096;
        compare(rows, "alloc/buffer-pair-varying", || ours(varying), || baseline(varying))
    })
}

/// One batch of calls, each with the next size.
#[inline(always)]
fn batch_of<E>(
    size: fn(usize) -> usize,
    mut call: impl FnMut(usize) -> Result<(), E>,
) -> Result<Duration>
where
    anyhow::Error: From<E>,
{
    let sizes: [usize; 64] = black_box(std::array::from_fn(size));
    let mut turn = 0;
    batch(|| {
        turn += 1;
        call(sizes[turn % 64])
    })
}

/// Stops the default pool from giving its memory back at each synchronize: its fastest setting.
fn keep_default_pool(device: &Device) -> Result<()> {
    type DefaultPool = unsafe extern "C" fn(*mut RawPool, i32) -> Status;
    let (mut pool, ordinal) = (RawPool(0), device.ordinal());
    // SAFETY: the type is that of cuda.h, the pointer is to a local, and a default pool never ends.
    unsafe {
        let default_pool: DefaultPool = function("cuDeviceGetDefaultMemPool")?;
        default_pool(&mut pool, ordinal as i32).check("cuDeviceGetDefaultMemPool")?;
        Ok(device.driver()?.pool_keep(ordinal, pool, u64::MAX)?)
    }
}
