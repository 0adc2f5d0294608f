use std::sync::mpsc;

use gpu_copy::{Buffer, Error, Pinned, Transfer, Workers, copy, copy_host, to_vec, upload};
use gpu_testkit::on_both;

use crate::world::{World, assert_same, noise};

on_both! {
    fn every_job_is_posted_once_with_its_buffers(rig) {
        let (World { stream, memory, .. }, workers) = (&World::new(rig)?, Workers::<(u64, Buffer<u8>)>::new(rig.device(), 3, 2)?);
        for seed in 0..20 {
            let bytes = noise(9000 * seed as usize, seed);
            workers.submit((seed, memory.alloc(bytes.len(), stream)?), move |(_, to), stream| copy(&bytes, to, stream));
        }
        let mut seeds = Vec::new();
        for done in workers.shutdown() {
            let (seed, buffer) = done.result.map(|()| done.tag)?;
            assert_same(&to_vec(&buffer, stream)?, &noise(9000 * seed as usize, seed), seed);
            seeds.push(seed);
        }
        seeds.sort_unstable();
        assert_eq!(seeds, Vec::from_iter(0..20));
    }

    fn a_completion_is_posted_only_once_the_bytes_have_arrived(rig) {
        let World { stream, memory, pinned, .. } = &World::new(rig)?;
        let workers = Workers::<(Buffer<u8>, Buffer<u8, Pinned>)>::new(rig.device(), 1, 1)?;
        let tag = (upload(memory, &[3; 64], stream)?, pinned.zeroed(64, stream)?);
        let (stall, (queued, is_queued)) = (rig.stall(stream), mpsc::channel());
        workers.submit(tag, move |(from, to), stream| copy(from, to, stream).inspect(|_| queued.send(()).unwrap()));
        is_queued.recv()?;
        assert!(workers.completions().recv_timeout(std::time::Duration::from_millis(20)).is_err());
        drop(stall);
        assert_eq!(workers.completions().recv()?.tag.1.as_slice()?, [3; 64]);
    }
}

#[test]
fn a_full_queue_pushes_back_and_a_drop_loses_no_job() {
    let workers = Workers::on_host(1, 2).unwrap();
    let ((open, gate), (started, has_started)) = (mpsc::channel::<()>(), mpsc::channel());
    workers.submit(0, move |_, ()| {
        started.send(()).unwrap();
        gate.recv().unwrap_err();
        Ok(Transfer::done())
    });
    has_started.recv().unwrap();
    let offers = [1, 2, 3].map(|tag| workers.try_submit(tag, |_, ()| Ok(Transfer::done())));
    assert_eq!(offers, [Ok(()), Ok(()), Err(3)]);
    let completions = workers.completions().clone();
    drop((open, workers));
    assert_eq!(Vec::from_iter(completions.iter().map(|done| done.tag)), [0, 1, 2]);
}

#[test]
fn a_job_that_fails_or_panics_is_posted_and_the_worker_goes_on() {
    let workers = Workers::<Vec<u8>, ()>::on_host(0, 0).unwrap();
    workers.submit(vec![0], |to, ()| copy_host(&[1, 2], to));
    workers.submit(vec![0], |_, ()| panic!("on purpose"));
    workers.submit(vec![0], |to, ()| copy_host(&[1], to));
    let done = Vec::from_iter(workers.shutdown());
    assert!(matches!(done[0].result, Err(Error::LengthMismatch { from: 2, to: 1 })));
    assert_eq!(done[1].result.as_ref().unwrap_err().to_string(), "the job panicked: on purpose");
    assert!(done[2].result.is_ok() && done[2].tag == [1]);
}
