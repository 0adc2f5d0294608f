use std::fs::File;
use std::io::{Seek, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_copy::{Copier, Error, read_file};
use gpu_testkit::on_both;

use crate::world::{PLACES, Place, World, assert_same, copiers, noise, small_ring};

pub(crate) fn file_of(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

on_both! {
    fn a_range_reaches_every_kind_with_rising_progress(rig) {
        let (world, bytes) = (World::new(rig)?, noise(1_100_000, 1));
        let mut file = file_of(&bytes);
        // This many threads read straight into the ring.
        let many = Copier::builder().threads(12).ring_bytes(1 << 20).build();
        for (copier, place) in copiers().iter().chain([&many]).flat_map(|c| PLACES.map(|place| (c, place))) {
            for (offset, len) in [(1_100_000, 0), (1_099_999, 1), (13, 1_099_001)] {
                let (mut target, mut reports) = (world.holding(place, &vec![0; len])?, Vec::new());
                copier.read_file(&file, offset as u64, target.all(), &world.stream, |done| reports.push(done))?;
                assert_same(&world.read(&mut target)?, &bytes[offset..][..len], (place, len));
                assert!(reports.is_sorted_by(|a, b| a < b) && reports.last().unwrap_or(&0) == &len);
            }
        }
        assert_eq!(file.stream_position()?, 1_100_000);
    }

    fn a_short_file_is_refused_before_any_byte_moves(rig) {
        let (world, file) = (World::new(rig)?, file_of(&[1; 10]));
        let mut target = world.holding(Place::Device, &[0; 8])?;
        let mut refusal = |offset| read_file(&file, offset, target.all(), &world.stream, |_| panic!()).unwrap_err();
        assert_eq!(refusal(3).to_string(), "cannot read 8 bytes at offset 3 of a file of 10 bytes");
        assert!(matches!(refusal(u64::MAX), Error::ShortFile { .. }));
        assert_eq!(world.read(&mut target)?, [0; 8]);
    }

    fn a_file_that_fails_midway_leaves_the_copier_usable(rig) {
        let (world, bytes, copier) = (World::new(rig)?, noise(900_000, 2), small_ring());
        let (mut target, file, stream) = (world.holding(Place::Device, &bytes)?, file_of(&bytes), &world.stream);
        let gives_up = |done| assert!(done < 100_000, "on purpose");
        assert!(catch_unwind(AssertUnwindSafe(|| copier.read_file(&file, 0, target.all(), stream, gives_up))).is_err());
        let error = copier.read_file(&file, 0, target.all(), stream, |_| file.set_len(500_000).unwrap()).unwrap_err();
        assert!(matches!(error, Error::ShortFile { bytes: 900_000, file_bytes: 500_000, .. }), "{error}");

        let mut write_only = File::create(tempfile::tempdir()?.path().join("file"))?;
        write_only.write_all(&bytes)?;
        let error = copier.labelled("w.bin").read_file(&write_only, 0, target.all(), stream, |_| {}).unwrap_err();
        assert!(error.to_string().starts_with("w.bin: cannot read the file at offset"), "{error}");

        copier.copy(&noise(900_000, 3), target.all(), stream)?;
        assert_same(&world.read(&mut target)?, &noise(900_000, 3), "afterwards");
    }
}
