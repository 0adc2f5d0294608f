//! A warm `Buffer` from the heap against the driver's stream-ordered pool.

use std::hint::black_box;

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
    let ours = || batch(|| heap.alloc::<u8>(black_box(BYTES), &stream).map(|b| drop(black_box(b))));
    let baseline = || {
        stream.synchronize()?;
        batch(|| {
            let mut address = 0;
            // SAFETY: the stream is live, and the block is freed once, unused.
            unsafe {
                allocate(&mut address, BYTES, raw).check("cuMemAllocAsync")?;
                free(address, raw).check("cuMemFreeAsync")
            }
        })
    };
    in_context(&device, || {
        keep_default_pool(&device)?;
        compare(rows, NAME, ours, baseline)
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
