//! Rendezvous, in a folder and over TCP on loopback.

use std::time::Duration;
use std::{fs, thread};

use gpu_nccl::{Device, Error, Rendezvous, RendezvousError, UniqueId};
use gpu_testkit::Sim;

use crate::arguments::refused;
use crate::job::{PATIENCE, options};

const SHORT: Duration = Duration::from_millis(1500);

/// Joins from each of the places at once.
pub(crate) fn meet(places: &[Rendezvous], limit: Duration) -> Vec<gpu_nccl::Result<UniqueId>> {
    let sim = Sim::new();
    let device = Device::with_driver(sim.clone(), 0).unwrap();
    let join = |place| options().join_timeout(limit).join(place, &device).map(|c| c.id().unwrap());
    let outcomes = thread::scope(|scope| {
        let ranks: Vec<_> = places.iter().map(|place| scope.spawn(move || join(place))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    });
    assert_eq!(sim.finish().len(), 0);
    outcomes
}

#[track_caller]
pub(crate) fn one_id(places: &[Rendezvous]) -> UniqueId {
    let ids: Vec<_> = meet(places, PATIENCE).into_iter().map(Result::unwrap).collect();
    assert!(ids.iter().all(|id| *id == ids[0]));
    ids[0]
}

type Place<'a> = &'a dyn Fn(u32, u32) -> Rendezvous;

/// Runs `test` with a maker of places, by rank and size, for each kind of store.
fn each_store(size: u32, test: impl Fn(Place<'_>) + Sync) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let folder = tempfile::tempdir().unwrap();
            test(&|rank, size| Rendezvous::file(folder.path(), rank, size).unwrap());
        });
        let first = Rendezvous::tcp("127.0.0.1:0", "secret", 0, size).unwrap();
        let address = first.listener().unwrap().to_string();
        test(&|rank, size| match rank {
            0 => first.clone(),
            _ => Rendezvous::tcp(&address, "secret", rank, size).unwrap(),
        });
    });
}

#[track_caller]
fn all_miss(places: &[Rendezvous], expected: &[u32]) {
    for outcome in meet(places, SHORT) {
        let Err(Error::Rendezvous(RendezvousError::Missing { ranks, .. })) = &outcome else {
            panic!("{outcome:?}")
        };
        assert_eq!(ranks, expected);
    }
}

#[test]
fn what_an_earlier_run_left_is_never_taken_for_this_one() {
    each_store(3, |place| {
        let all = || [0, 1, 2].map(|rank| place(rank, 3));
        let first = one_id(&all());
        all_miss(&[place(0, 3), place(2, 3)], &[1]);
        all_miss(&[place(1, 3), place(2, 3)], &[0]);
        assert_ne!(one_id(&all()), first);
    });
}

#[test]
fn every_rank_names_all_that_never_came() {
    each_store(6, |place| {
        all_miss(&[place(1, 6), place(3, 6)], &[0, 2, 4, 5]);
        all_miss(&[place(0, 6), place(1, 6), place(3, 6)], &[2, 4, 5]);
    });
}

#[test]
fn a_duplicate_rank_is_caught() {
    each_store(3, |place| {
        let outcomes = meet(&[place(0, 3), place(1, 3), place(1, 3)], SHORT);
        let errors: Vec<_> = outcomes.into_iter().map(|o| o.unwrap_err().to_string()).collect();
        assert!(errors.contains(&"two processes both claim to be rank 1".into()), "{errors:?}");
    });
}

#[test]
fn world_sizes_that_disagree_are_caught() {
    each_store(2, |place| {
        for outcome in meet(&[place(0, 2), place(1, 3)], PATIENCE) {
            refused(outcome, "rank 1 has a world size of 3, and rank 0 one of 2");
        }
        // This one is beyond the leader's world.
        refused(
            meet(&[place(2, 3)], Duration::ZERO).remove(0),
            "rank 0 has a world size of 2, and rank 2 one of 3",
        );
    });
}

#[test]
fn damaged_files_are_ignored_and_an_unusable_folder_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let places = [0, 1].map(|rank| Rendezvous::file(folder.path(), rank, 2).unwrap());
    one_id(&places);
    let files: Vec<_> = fs::read_dir(folder.path()).unwrap().map(|f| f.unwrap().path()).collect();
    files.iter().for_each(|file| fs::write(file, b"{\"nonce\": \xff").unwrap());
    one_id(&places);
    let outcome = meet(&[Rendezvous::file(&files[0], 0, 1).unwrap()], PATIENCE).remove(0);
    assert!(matches!(outcome, Err(Error::Rendezvous(RendezvousError::Store { .. }))));
}

pub(crate) fn launched(variables: &str) -> gpu_nccl::Result<Rendezvous> {
    let pairs: Vec<_> = variables.split(' ').filter_map(|pair| pair.split_once('=')).collect();
    Rendezvous::from_variables(|name| Some(pairs.iter().find(|pair| pair.0 == name)?.1.to_owned()))
}

/// None of these is rank 0, and none connects before a join.
#[test]
fn each_launcher_is_understood() {
    let torch = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=::1 MASTER_PORT=29500";
    let mpi = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=3 PMIX_SERVER_TMPDIR=job";
    let slurm = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID=1 SLURM_JOB_ID=751 SLURM_STEP_ID=2 \
        SLURM_STEP_NODELIST=127.0.0.[1-2]";
    for (variables, place, local) in [
        (format!("{slurm} {mpi} {torch}"), "5 of 8 at [::1]:29500", 1),
        (format!("{torch} GPURT_RENDEZVOUS_FOLDER=shared"), "5 of 8 at shared", 1),
        (format!("{slurm} {mpi} OMPI_COMM_WORLD_LOCAL_SIZE=4"), "3 of 4 at job/gpurt", 3),
        (format!("{mpi} MASTER_ADDR=localhost MASTER_PORT=7"), "3 of 4 at localhost:7", 3),
        (slurm.to_owned(), "9 of 16 at 127.0.0.1:20018", 1),
    ] {
        let found = launched(&variables).unwrap();
        assert_eq!(
            (format!("{found:?}"), found.local_rank()),
            (format!("Rendezvous(rank {place})"), local)
        );
    }
    let in_a_batch_script = launched("SLURM_PROCID=0 SLURM_NTASKS=4");
    assert!(matches!(in_a_batch_script, Err(Error::Rendezvous(RendezvousError::NoLauncher))));
    refused(launched("RANK=-1"), "RANK is \"-1\", and must be a whole number");
    refused(launched(&format!("WORLD_SIZE=5 {torch}")), "there is no rank 5 among 5");
    refused(
        launched(&format!("MASTER_PORT=70000 {torch}")),
        "MASTER_PORT is \"70000\", and must be a port",
    );
    let expected = "MASTER_ADDR is not set, and must be the address of rank 0's machine";
    refused(launched(&format!("{mpi} OMPI_COMM_WORLD_LOCAL_SIZE=2")), expected);
}

#[test]
fn ranks_of_different_restarts_do_not_meet() {
    let folder = tempfile::tempdir().unwrap();
    let place = |rank, restart| {
        let folder = format!("GPURT_RENDEZVOUS_FOLDER={}", folder.path().display());
        launched(&format!("RANK={rank} WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT={restart} {folder}"))
            .unwrap()
    };
    assert!(
        meet(&[place(0, 0), place(1, 1)], Duration::from_millis(300)).iter().all(Result::is_err)
    );
    one_id(&[place(0, 1), place(1, 1)]);
}
