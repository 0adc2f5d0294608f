//! Ranks that the scripts in `tests/` start.

use std::path::PathBuf;
use std::{env, fs};

use gpu_nccl::{Device, Reduction, Rendezvous, UniqueId};

use crate::features::sum_of_ranks;
use crate::job::{Outcome, PATIENCE, Rank, options};

#[test]
#[ignore = "one rank of nccl-cupy.sh"]
fn beside_cupy() -> Outcome {
    let folder = PathBuf::from(env::var("GPURT_TEST_FOLDER")?);
    let at = Rank::new(0, 2, &Device::open(0)?, &folder);
    let id = UniqueId::from_bytes(&fs::read(folder.join("id"))?)?;
    let comm = options().with_id(&id, 0, 2, &at.device)?;
    let mut x = at.upload(&[1f32, 2.0, 3.0]);
    comm.all_reduce_in_place(&mut x, Reduction::Sum, &at.stream)?.synchronize()?;
    assert_eq!(at.download(&x), [11.0, 22.0, 33.0]);
    comm.send(&at.upload(&[7f32, 8.0, 9.0]), 1, &at.stream)?;
    Ok(comm.shutdown()?)
}

#[test]
#[ignore = "one rank of nccl-launchers.sh"]
fn regrouping() -> Outcome {
    let (rendezvous, folder) = (Rendezvous::from_env()?, tempfile::tempdir()?);
    assert_eq!(rendezvous.listener(), None);
    let at = Rank::new(rendezvous.rank(), 3, &rendezvous.device()?, folder.path());
    let comm = options().join(&rendezvous, &at.device)?.regroup(&rendezvous, PATIENCE)?;
    assert_eq!((comm.members(), sum_of_ranks(&at, &comm)?), (&[0, 1, 2][..], 3));
    Ok(())
}
