use gpu_copy::{Copier, Error, Rows, Side, copy_2d, to_vec, upload};
use gpu_testkit::on_both;

use crate::world::{Place, World, assert_same, noise, pairs, small_ring};

on_both! {
    fn rows_between_every_pair_of_kinds_leave_the_gaps(rig) {
        let world = World::new(rig)?;
        let shapes = [(1, 5, 9, 7), (7, 3, 3, 3), (40, 1, 2, 3), (37, 1001, 1001, 1024), (3, 40_001, 40_100, 40_001)];
        for copier in [Copier::new().in_stream_order(), small_ring()] {
            for ((from, to), (count, width, from_pitch, to_pitch)) in pairs().flat_map(|pair| shapes.map(|shape| (pair, shape))) {
                let bytes = noise((count - 1) * from_pitch + width, 1);
                let mut expected = noise((count - 1) * to_pitch + width + 1, 2);
                let (mut source, mut target) = (world.holding(from, &bytes)?, world.holding(to, &expected)?);
                let rows = Rows::new(count, width).source_pitch(from_pitch).destination_pitch(to_pitch);
                copier.copy_2d(source.all(), target.all(), rows, &world.stream)?;
                for row in 0..count {
                    expected[row * to_pitch..][..width].copy_from_slice(&bytes[row * from_pitch..][..width]);
                }
                assert_same(&world.read(&mut target)?, &expected, (from, to, rows));
            }
        }
    }

    fn many_narrow_rows_between_pinned_buffers_arrive(rig) {
        let (World { stream, pinned, .. }, bytes) = (&World::new(rig)?, noise(2 * 4099, 4));
        let (from, mut to) = (upload(pinned, &bytes, stream)?, pinned.alloc::<u8>(4099, stream)?);
        Copier::new().in_stream_order().copy_2d(&from, &mut to, Rows::new(4099, 1).source_pitch(2), stream)?;
        assert_same(to.as_slice()?, &Vec::from_iter(bytes.into_iter().step_by(2)), "narrow");
    }

    fn rows_cross_the_pages_of_a_heap(rig) {
        let World { stream, memory, .. } = &World::new(rig)?;
        let (bytes, pitch) = (noise(300 * 1001, 3), 300_007);
        let (mut wide, mut narrow) = (memory.alloc(300 * pitch, stream)?, memory.alloc(bytes.len(), stream)?);
        copy_2d(&bytes, &mut wide, Rows::new(300, 1001).destination_pitch(pitch), stream)?;
        copy_2d(&wide, &mut narrow, Rows::new(300, 1001).source_pitch(pitch), stream)?;
        assert_same(&to_vec(&narrow, stream)?, &bytes, pitch);
    }

    fn a_pitch_beyond_the_drivers_limit_works(rig) {
        let (World { stream, memory, .. }, pitch) = (&World::new(rig)?, (1 << 29) + 1);
        let mut wide = memory.alloc::<u32>(pitch + 2, stream)?;
        copy_2d(&upload(memory, &[1, 2, 3, 4], stream)?, &mut wide, Rows::new(2, 2).destination_pitch(pitch), stream)?;
        assert_eq!(to_vec(&wide.view(pitch..)?, stream)?, [3, 4]);
    }

    fn rows_that_do_not_fit_are_refused(rig) {
        let world = World::new(rig)?;
        let mut target = world.holding(Place::Device, &[0; 10])?;
        let mut attempt = |rows| copy_2d(&[1; 12], target.all(), rows, &world.stream);
        let error = attempt(Rows::new(2, 4).destination_pitch(3)).unwrap_err();
        assert_eq!(error.to_string(), "rows of 4 elements do not fit the destination's pitch of 3");
        let error = attempt(Rows::new(3, 3).destination_pitch(4)).unwrap_err();
        assert_eq!(error.to_string(), "the rows need 11 elements of a destination that has 10");
        let error = attempt(Rows::new(usize::MAX, 1).source_pitch(usize::MAX)).unwrap_err();
        assert!(matches!(error, Error::RowsOutOfBounds { side: Side::Source, .. }));
        assert!(!attempt(Rows::new(0, 99))?.is_queued() && !attempt(Rows::new(99, 0))?.is_queued());
        attempt(Rows::new(1, 1).source_pitch(usize::MAX))?;
        assert_eq!(world.read(&mut target)?, [1, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
    }
}
