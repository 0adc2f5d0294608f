//! Graphs, splits, registration and raw handles. `operations` runs these beside its own.

use std::sync::Arc;

use gpu_nccl::{AsViewMut, Communicator, Error, OperationKind, Reduction};

use crate::job::{Outcome, Rank, options};

pub(crate) fn graphs(at: &Rank) -> Outcome {
    for (name, uniform) in [("uniform", true), ("plain", false)] {
        let comm = options().name(name).uniform(uniform).join(&at.rendezvous, &at.device)?;
        let mut x = at.upload(&[0u8; 64]);
        // The communicator's first operation, so NCCL connects during the capture.
        let (graph, y) = at.stream.capture(|stream| {
            let mut y = at.memory.alloc::<u8>(64, stream)?;
            let work = comm.all_reduce(&x, &mut y, Reduction::Sum, stream)?;
            assert!(work.synchronize().unwrap_err().to_string().contains("cannot be captured"));
            comm.barrier(stream)?.make_wait(stream)?;
            Ok::<_, Error>(y)
        })?;
        assert_eq!(comm.dump()?.collectives, 0);
        for round in 0..5 {
            x.fill_bytes(round + at.rank as u8, &at.stream)?;
            graph.replay()?;
            comm.synchronize()?;
            assert_eq!(at.download(&y), [4 * round + 6; 64]);
        }
        let dump = comm.dump()?;
        assert_eq!((dump.collectives, dump.operations[9].kind), (10, OperationKind::Barrier));

        // The graph keeps the communicator.
        drop(comm);
        graph.replay()?;
        assert_eq!(at.download(&y), [22; 64]);
    }
    Ok(())
}

pub(crate) fn sum_of_ranks(at: &Rank, comm: &Communicator) -> gpu_nccl::Result<u32> {
    let mut x = at.upload(&[at.rank]);
    comm.all_reduce_in_place(&mut x, Reduction::Sum, &at.stream)?.synchronize()?;
    Ok(at.download(&x)[0])
}

pub(crate) fn splitting_registering_and_adopting(at: &Rank) -> Outcome {
    let comm = at.join()?;
    let color = [Some(7), None, Some(7), Some(2)][at.rank as usize];
    let part = comm.split(color, -i64::from(at.rank))?;
    assert_eq!(part.is_some(), color.is_some());
    if let Some(part) = part {
        let members: &[u32] = if color == Some(7) { &[2, 0] } else { &[3] };
        assert_eq!((part.members(), members[part.rank() as usize]), (members, at.rank));
        assert_eq!(sum_of_ranks(at, &part)?, members.iter().sum::<u32>());
        at.signal("summed");
        at.await_signal("summed", members.iter().copied());
        // Its parent lives on.
        part.abort();
        assert!(matches!(part.shutdown(), Err(Error::Failed(_))));
    }

    let mut registered = comm.register(at.upload(&[1u32; 1024]))?;
    comm.all_reduce_in_place(&mut registered, Reduction::Sum, &at.stream)?;
    comm.broadcast_in_place(&mut registered.as_view_mut().narrow(..8)?, 1, &at.stream)?
        .synchronize()?;
    assert_eq!(at.download(&registered), [4; 1024]);
    drop(registered);

    let owner = Arc::new(());
    // SAFETY: `comm` outlives the borrower, and is not used meanwhile.
    let borrowed = unsafe { options().borrow(comm.raw(), &at.device, owner.clone()) }?;
    assert_eq!((borrowed.rank(), borrowed.size(), borrowed.id()), (at.rank, 4, None));
    assert_eq!(sum_of_ranks(at, &borrowed)?, 6);
    drop(borrowed);
    assert_eq!((Arc::strong_count(&owner), sum_of_ranks(at, &comm)?), (1, 6));
    Ok(comm.shutdown()?)
}
