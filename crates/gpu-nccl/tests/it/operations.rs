//! Every operation, type and reduction, against a reference on the host.

use std::fmt::Debug;

use gpu_nccl::{AsView, AsViewMut, Buffer, Communicator, Element, Group, Reduction, Stream};
use gpu_testkit::{Rig, Schedule, Sim};

use crate::features::{graphs, splitting_registering_and_adopting};
use crate::job::{Outcome, Rank, on_both, options, threads};

on_both!(every_operation, every_type_and_reduction, graphs, splitting_registering_and_adopting);

/// How many cases [`case`] has.
const CASES: u32 = 18;

/// One operation on parts of `n` elements, queued on `stream`. Gives the buffer with the result, and
/// what that must be.
fn case(
    at: &Rank,
    comm: &Communicator,
    (which, n, root): (u32, usize, u32),
    stream: &Stream,
) -> gpu_nccl::Result<(Buffer<i64>, Vec<i64>)> {
    let (rank, size) = (comm.rank(), comm.size());
    let (is_root, ranks, all) = (rank == root, 0..size, n * size as usize);
    // Each rank has a part for each rank, and no two elements are alike.
    let part =
        |of: u32, part: u32| (0..n as i64).map(move |i| i64::from(of * 10 + part) * 1_000_000 + i);
    let whole = |of| ranks.clone().flat_map(|p| part(of, p)).collect::<Vec<_>>();
    let sum: Vec<_> = (0..all).map(|_| 0).collect();
    let sum = ranks.clone().fold(sum, |s, r| s.iter().zip(whole(r)).map(|(a, b)| a + b).collect());
    let diagonal: Vec<_> = ranks.clone().flat_map(|r| part(r, r)).collect();
    let own = rank as usize * n..(rank as usize + 1) * n;
    let with_own = |mut values: Vec<i64>, from: &[i64]| {
        values[own.clone()].copy_from_slice(&from[own.clone()]);
        values
    };
    let at_root = |there: Vec<i64>, elsewhere: Vec<i64>| if is_root { there } else { elsewhere };

    let blank = vec![-1; all];
    let (mut x, mut y) = (at.upload(&whole(rank)), at.upload(&blank));
    let how = Reduction::Sum;
    let in_place = match which {
        0 => comm.all_reduce_in_place(&mut x, how, stream).map(|_| Some(sum.clone())),
        1 => comm.broadcast_in_place(&mut x, root, stream).map(|_| Some(whole(root))),
        2 => comm
            .reduce_in_place(&mut x, how, root, stream)
            .map(|_| Some(at_root(sum.clone(), whole(rank)))),
        3 => comm.all_gather_in_place(&mut x, stream).map(|_| Some(diagonal.clone())),
        4 => comm
            .reduce_scatter_in_place(&mut x, how, stream)
            .map(|_| Some(with_own(whole(rank), &sum))),
        5 => comm
            .gather_in_place(&mut x, root, stream)
            .map(|_| Some(at_root(diagonal.clone(), whole(rank)))),
        6 => comm
            .scatter_in_place(&mut x, root, stream)
            .map(|_| Some(with_own(whole(rank), &whole(root)))),
        7 => comm.barrier(stream).map(|_| Some(whole(rank))),
        _ => Ok(None),
    };
    if let Some(expected) = in_place? {
        return Ok((x, expected));
    }
    let (source, mine) = (is_root.then(|| x.as_view()), x.view(own.clone())?);
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let expected = match which {
        8 => comm.all_reduce(&x, &mut y, how, stream).map(|_| sum),
        9 => comm.broadcast(source, &mut y, root, stream).map(|_| whole(root)),
        10 => comm
            .reduce(&x, is_root.then(|| y.as_view_mut()), how, root, stream)
            .map(|_| at_root(sum, blank)),
        11 => comm.all_gather(&mine, &mut y, stream).map(|_| diagonal),
        12 => comm
            .reduce_scatter(&x, &mut y.view_mut(own.clone())?, how, stream)
            .map(|_| with_own(blank, &sum)),
        13 => comm
            .gather(&mine, Some(y.as_view_mut()), root, stream)
            .map(|_| at_root(diagonal, blank)),
        14 => comm
            .scatter(source, &mut y.view_mut(own.clone())?, root, stream)
            .map(|_| with_own(blank, &whole(root))),
        15 => {
            comm.all_to_all(&x, &mut y, stream).map(|_| ranks.flat_map(|r| part(r, rank)).collect())
        }
        16 => {
            let count = |from: u32, to: u32| n * ((from + 2 * to) % 3) as usize / 2;
            let sent: Vec<_> = ranks.clone().map(|to| count(rank, to)).collect();
            let received: Vec<_> = ranks.clone().map(|from| count(from, rank)).collect();
            let parts = |from, to| part(from, to).take(count(from, to));
            let x = at.upload(&ranks.clone().flat_map(|to| parts(rank, to)).collect::<Vec<_>>());
            y = at.memory.alloc(received.iter().sum(), &at.stream)?;
            comm.all_to_all_uneven(&x, &sent, &mut y, &received, stream)?;
            Ok(ranks.flat_map(|from| parts(from, rank)).collect())
        }
        _ => {
            let mut group = Group::new();
            group.send(comm, &x, next, stream)?.receive(comm, &mut y, previous, &at.stream)?;
            group.submit().map(|_| whole(previous))
        }
    };
    Ok((y, expected?))
}

fn every_operation(at: &Rank) -> Outcome {
    let other = at.device.stream()?;
    // The two use NCCL's two modes.
    for (name, uniform) in [("uniform", true), ("plain", false)] {
        let comm = options().name(name).uniform(uniform).join(&at.rendezvous, &at.device)?;
        assert_eq!((comm.rank(), comm.size(), comm.device()), (at.rank, 4, &at.device));
        for which in 0..CASES {
            let (result, expected) = case(at, &comm, (which, 1001, which % 4), &other)?;
            comm.synchronize()?;
            assert!(at.download(&result) == expected, "{name}: case {which}");
        }
        assert!(other.may_block());
        // Alone, a send and a receive pair up the ranks.
        let mut x = at.upload(&[at.rank]);
        match at.rank % 2 {
            0 => pollster::block_on(comm.send(&x, at.rank + 1, &other)?.into_future())?,
            _ => {
                comm.receive(&mut x, at.rank - 1, &at.device.per_thread_stream())?.synchronize()?
            }
        }
        assert_eq!(at.download(&x), [at.rank / 2 * 2]);
        comm.shutdown()?;
    }
    Ok(())
}

/// The values are small enough for every type to hold each step exactly.
fn reductions<T: Element + PartialEq + Debug>(
    at: &Rank,
    comm: &Communicator,
    of: fn(f64) -> T,
) -> Outcome {
    let value = |rank: u32, i: u32| f64::from(1 + (i >> rank & 1));
    let factor = |rank: u32| f64::from(rank % 2 * 2);
    let x = at.upload(&Vec::from_iter((0..16).map(|i| of(value(at.rank, i)))));
    let mut results = Vec::new();
    use Reduction::*;
    for how in [Sum, Product, Min, Max, Average, ScaledSum(of(factor(at.rank)))] {
        let mut y = at.memory.alloc(16, &at.stream)?;
        comm.all_reduce(&x, &mut y, how, &at.stream)?;
        results.push((how, y));
    }
    comm.synchronize()?;
    for (how, y) in results {
        let reference = |i| {
            let values = (0..4).map(|rank| value(rank, i));
            of(match how {
                Sum => values.sum(),
                Product => values.product(),
                Min => values.fold(f64::MAX, f64::min),
                Max => values.fold(0.0, f64::max),
                Average => values.sum::<f64>() / 4.0,
                _ => values.zip(0..).map(|(value, rank)| value * factor(rank)).sum(),
            })
        };
        assert_eq!(
            at.download(&y),
            Vec::from_iter((0..16).map(reference)),
            "{how:?} of {:?}",
            T::TYPE
        );
    }
    Ok(())
}

fn every_type_and_reduction(at: &Rank) -> Outcome {
    let comm = at.join()?;
    macro_rules! primitives {
        ($($type:ty)*) => { $(reductions(at, &comm, |x| x as $type)?;)* };
    }
    primitives!(i8 u8 i32 u32 i64 u64 f32);
    reductions(at, &comm, |x| x)?;
    #[cfg(feature = "half")]
    {
        reductions(at, &comm, half::f16::from_f64)?;
        reductions(at, &comm, half::bf16::from_f64)?;
    }
    #[cfg(feature = "float8")]
    if at.device.properties().compute_capability >= (9, 0).into() {
        reductions(at, &comm, float8::F8E4M3::from_f64)?;
        reductions(at, &comm, float8::F8E5M2::from_f64)?;
    }
    Ok(())
}

/// Nothing here waits for a collective but the fences, and buffers are dropped while in flight.
#[test]
fn random_programs_are_right_and_free_of_races() {
    for seed in 0..12 {
        let schedule = if seed % 3 == 0 { Schedule::Background } else { Schedule::Seeded(seed) };
        let sim = Sim::builder().devices(1 + seed as u32 % 5).call_sites(false).schedule(schedule);
        let program = |at: &Rank| {
            let comm = options().uniform(seed % 2 == 0).join(&at.rendezvous, &at.device)?;
            let streams = [at.stream.clone(), at.device.stream()?, at.device.stream()?];
            let mut common = fastrand::Rng::with_seed(seed);
            let mut own = fastrand::Rng::with_seed(seed << 8 | u64::from(at.rank));
            let mut results = Vec::new();
            for _ in 0..25 {
                let choice = (common.u32(..CASES), common.usize(..6), common.u32(..at.size));
                let (result, expected) = case(at, &comm, choice, &streams[own.usize(..3)])?;
                results.extend(own.bool().then_some((choice, result, expected)));
            }
            for (choice, result, expected) in results {
                assert_eq!(at.download(&result), expected, "seed {seed}: {choice:?}");
            }
            Ok(comm.shutdown()?)
        };
        Rig::on_sim(sim, |rig| threads(rig, program));
    }
}

#[test]
fn one_thread_drives_every_local_rank_through_a_group() {
    Rig::on_sim(Sim::builder().devices(3), local_group);
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_two_gpus() {
    Rig::on_cuda(2, local_group);
}

fn local_group(rig: &Rig) -> Outcome {
    let (comms, folder) = (options().local(rig.devices())?, tempfile::tempdir()?);
    let size = comms.len() as u32;
    let ranks: Vec<_> =
        comms.iter().map(|c| Rank::new(c.rank(), size, c.device(), folder.path())).collect();
    let mut buffers: Vec<_> = ranks.iter().map(|at| at.upload(&[at.rank + 1])).collect();
    let mut group = Group::new();
    for ((comm, at), buffer) in comms.iter().zip(&ranks).zip(&mut buffers) {
        group.all_reduce_in_place(comm, buffer, Reduction::Sum, &at.stream)?;
    }
    group.submit()?.synchronize()?;
    for (at, buffer) in ranks.iter().zip(&buffers) {
        assert_eq!(at.download(buffer), [size * (size + 1) / 2]);
    }
    Ok(())
}
