//! Random programs of copies on two devices, against plain vectors.

use gpu_copy::{Rows, enable_peer_access};
use gpu_testkit::{Rig, Schedule};

use crate::batch::{apply, scattered};
use crate::file::file_of;
use crate::world::{PLACES, Place, World, assert_same, noise, quick, with_part};

const LEN: usize = 100_000;

#[test]
fn random_programs_match_the_model() {
    for seed in 0..12 {
        Rig::on_sim(quick().devices(2).schedule(Schedule::Seeded(seed)), |rig| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let worlds = [World::new(rig)?, World::on(&rig.devices()[1])?];
            let streams =
                [0, 1].map(|at| [worlds[at].stream.clone(), rig.devices()[at].stream().unwrap()]);
            let plain = gpu_copy::Copier::builder()
                .threads(rng.usize(1..4))
                .ring_bytes(rng.usize(..200_000))
                .build();
            let (copiers, file) = ([plain.in_stream_order(), plain], file_of(&noise(LEN, seed)));
            let mut ends = Vec::new();
            for (at, place) in (0..8).map(|index| (index / 4, PLACES[index % 4])) {
                let model = noise(LEN, rng.u64(..));
                let device = matches!(place, Place::Managed | Place::Device).then_some(at);
                ends.push((worlds[at].holding(place, &model)?, model, device));
            }
            for step in 0..60 {
                if step == 40 {
                    assert!(
                        enable_peer_access(rig.devices(), (0, 0))
                            .iter()
                            .all(|link| link.result.is_ok())
                    );
                }
                let first = rng.usize(..8);
                let [(source, bytes, a), (target, model, b)] =
                    ends.get_disjoint_mut([first, (first + rng.usize(1..8)) % 8])?;
                let (copier, lane) = (&copiers[rng.usize(..2)], rng.usize(..2));
                let either =
                    &streams[if rng.bool() { a.or(*b) } else { b.or(*a) }.unwrap_or(lane)][lane];
                let own = &streams[b.unwrap_or(0)][lane];
                let len = rng.usize(..=LEN) >> (rng.u32(..2) * rng.u32(..16));
                let (from, to) = (rng.usize(..=LEN - len), rng.usize(..=LEN - len));
                match rng.u32(..5) {
                    0 => {
                        with_part!(source, from..from + len, |source| with_part!(
                            target,
                            to..to + len,
                            |target| copier.copy(source, target, either)
                        ))?;
                        model[to..][..len].copy_from_slice(&bytes[from..][..len]);
                    }
                    1 => {
                        let parts = scattered(&mut rng, len, len / 8 + 2);
                        copier.copy_batch(source.all(), target.all(), &parts, either)?;
                        apply(&parts, bytes, model);
                    }
                    2 => {
                        let (count, width) = (rng.usize(..10), rng.usize(..9000));
                        let (from, to) = (width + rng.usize(..3), width + rng.usize(..3));
                        let rows = Rows::new(count, width).source_pitch(from).destination_pitch(to);
                        copier.copy_2d(source.all(), target.all(), rows, either)?;
                        (0..count).for_each(|row| {
                            model[row * to..][..width]
                                .copy_from_slice(&bytes[row * from..][..width])
                        });
                    }
                    3 => {
                        with_part!(target, to..to + len, |target| copier.fill(target, step, own))?;
                        model[to..][..len].fill(step);
                    }
                    _ => {
                        with_part!(target, to..to + len, |target| copier.read_file(
                            &file,
                            from as u64,
                            target,
                            own,
                            |_| {}
                        ))?;
                        model[to..][..len].copy_from_slice(&noise(LEN, seed)[from..][..len]);
                    }
                }
            }
            for (index, (end, model, _)) in ends.iter_mut().enumerate() {
                assert_same(&worlds[index / 4].read(end)?, model, (seed, index));
            }
            Ok(())
        });
    }
}
