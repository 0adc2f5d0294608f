//! Sums a number from every rank. It runs unchanged under each launcher:
//!
//! ```sh
//! torchrun --no-python --nproc-per-node 4 all_reduce
//! mpirun -n 4 all_reduce
//! srun -n 4 all_reduce
//! ```
//!
//! Without one it takes every GPU of this machine, or without a GPU four simulated ones.

use gpu_nccl::{
    Buffer, Communicator, Device, Error, Heap, Reduction, RendezvousError, Result, Stream,
};

fn main() -> Result<()> {
    let ranks = match Communicator::from_env() {
        Err(Error::Rendezvous(RendezvousError::NoLauncher)) => {
            let simulated = |_| Device::list(gpu_sim::Sim::builder().devices(4).build(), (0, 0));
            Communicator::builder().local(&Device::all().or_else(simulated)?)?
        }
        joined => vec![joined?],
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks.iter().map(|comm| scope.spawn(|| run(comm))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}

fn run(comm: &Communicator) -> Result<()> {
    let (device, rank, size) = (comm.device(), comm.rank(), comm.size());
    let stream = device.stream()?;
    let mut data = Heap::new(device)?.alloc::<u8>(1 << 10, &stream)?;
    data.fill_bytes(rank as u8 + 1, &stream)?;

    comm.all_reduce_in_place(&mut data, Reduction::Sum, &stream)?.synchronize()?;

    println!(
        "rank {rank} of {size} on {}: the sum is {}",
        device.backend(),
        first(&data, &stream)?
    );
    comm.shutdown()
}

/// Reads one byte back. A real program would use `gpu-copy`.
fn first(data: &Buffer<u8>, stream: &Stream) -> Result<u8> {
    let (device, from, byte) = (stream.device(), data.read_on(stream)?, Box::leak(Box::new(0u8)));
    let to = std::ptr::from_mut(byte) as u64;
    // SAFETY: the stream may read `data`, and `byte` is never freed, nor read until it is done.
    unsafe { device.driver()?.copy(device.ordinal(), to, from.address(), 1, stream.raw()) }?;
    stream.synchronize()?;
    Ok(*byte)
}
