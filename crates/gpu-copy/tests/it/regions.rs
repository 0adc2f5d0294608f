//! Copies of memory that can sleep.

use std::io::Write;

use gpu_alloc::{Contents, Region};
use gpu_copy::{Batch, copy, fill, read_file, to_vec, upload};
use gpu_core::Error::{Asleep, RegionInUse};
use gpu_testkit::{Rig, on_both};

use crate::world::{assert_same, noise, quick};

on_both! {
    fn every_byte_outlasts_a_sleep_and_no_copy_starts_during_one(rig) {
        let (region, [stream]) = (Region::new(rig.device(), "weights")?, rig.streams());
        let bytes = noise((18 << 20) + 77, 1);
        let mut buffer = upload(&region, &bytes, &stream)?;
        region.sleep(Contents::Keep)?;
        let refusals = [
            copy(&bytes, &mut buffer, &stream).unwrap_err(),
            fill(&mut buffer, 0, &stream).unwrap_err(),
            to_vec(&buffer, &stream).unwrap_err(),
        ];
        assert!(refusals.into_iter().all(|error| matches!(error.into(), Asleep { .. })));
        region.wake()?;
        assert_same(&to_vec(&buffer, &stream)?, &bytes, "after the wake");
    }
}

#[test]
fn a_batch_keeps_its_region_awake_until_it_has_run() {
    Rig::on_sim(quick(), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "cache")?, rig.streams());
        let (mut buffer, mut batch) = (region.alloc::<u8>(2, &stream)?, Batch::new(&stream));
        batch.add(&[1, 2], &mut buffer)?;
        assert!(matches!(region.sleep(Contents::Keep), Err(RegionInUse { uses: 1, .. })));
        batch.run()?;
        region.sleep(Contents::Keep).and_then(|()| region.wake())?;
        assert_eq!(to_vec(&buffer, &stream)?, [1, 2]);
        Ok(())
    });
}

#[test]
fn a_copy_keeps_its_region_awake_until_it_returns() {
    Rig::on_sim(quick(), |rig| {
        let (region, [stream]) = (Region::new(rig.device(), "weights")?, rig.streams());
        let (mut buffer, mut file) = (region.alloc::<u8>(3, &stream)?, tempfile::tempfile()?);
        file.write_all(&[1, 2, 3])?;
        let mut refusal = None;
        read_file(&file, 0, &mut buffer, &stream, |_| {
            refusal.get_or_insert_with(|| region.sleep(Contents::Discard));
        })?;
        assert!(matches!(refusal, Some(Err(RegionInUse { .. }))));
        assert_eq!(to_vec(&buffer, &stream)?, [1, 2, 3]);
        Ok(())
    });
}
