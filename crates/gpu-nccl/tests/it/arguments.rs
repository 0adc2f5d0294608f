//! Bad arguments are refused before NCCL sees them, and leave the communicator sound.

use gpu_nccl::{DataType, Device, Element, Error, Group, Reduction::Sum, UniqueId};
use gpu_testkit::{Capability, Rig, Sim};

use crate::features::sum_of_ranks;
use crate::job::{on_sim, options, threads};

#[track_caller]
pub(crate) fn refused<T>(result: gpu_nccl::Result<T>, message: &str) {
    assert_eq!(result.err().map(|error| error.to_string()).as_deref(), Some(message));
}

#[test]
fn lengths_ranks_and_devices_are_checked() {
    on_sim(2, |at| {
        let (comm, s) = (at.join()?, &at.stream);
        let (three, mut four, mut five) =
            (at.upload(&[0; 3]), at.upload(&[0; 4]), at.upload(&[0; 5]));
        let length = |operation, what, found, expected| {
            format!("{operation}: the length of {what} is {found}, and must be {expected}")
        };
        refused(
            comm.all_reduce(&three, &mut four, Sum, s),
            &length("all_reduce", "the output", 4, 3),
        );
        refused(comm.all_gather(&three, &mut four, s), &length("all_gather", "the output", 4, 6));
        let expected = length("reduce_scatter", "the input", 3, 8);
        refused(comm.reduce_scatter(&three, &mut four, Sum, s), &expected);
        let expected = "scatter: 5 elements do not divide among 2 ranks";
        refused(comm.scatter_in_place(&mut five, 0, s), expected);
        refused(comm.broadcast_in_place(&mut four, 2, s), "there is no rank 2 among 2");
        refused(comm.send(&four, u32::MAX, s), "there is no rank 4294967295 among 2");
        refused(comm.gather(&three, None, at.rank, s), "the root must give both buffers");
        let expected = "a rank's send to itself needs its receive in the same group";
        refused(comm.send(&three, at.rank, s), expected);

        let mut uneven = |to: &[usize], from: &[usize], what, found, expected| {
            let expected = length("all_to_all_uneven", what, found, expected);
            refused(comm.all_to_all_uneven(&three, to, &mut five, from, s), &expected);
        };
        uneven(&[3], &[2, 3], "send_counts", 1, 2);
        uneven(&[usize::MAX, 4], &[2, 3], "the input", 3, usize::MAX);
        uneven(&[1, 2], &[2, 2], "the output", 5, 4);
        uneven(
            &[1, 2],
            &[2, 3],
            "the part from itself",
            2 + at.rank as usize,
            1 + at.rank as usize,
        );

        let (here, there) = (at.rank, 1 - at.rank);
        let elsewhere = Device::with_driver(at.sim.clone().unwrap(), there)?;
        let far_stream = elsewhere.stream()?;
        let far = gpu_nccl::Heap::new(&elsewhere)?.zeroed::<i32>(4, &far_stream)?;
        let expected =
            format!("the communicator belongs to device {here}, and was used on device {there}");
        refused(comm.barrier(&far_stream), &expected);
        let expected =
            format!("the buffer belongs to device {there}, and was used on device {here}");
        refused(comm.all_reduce(&far, &mut four, Sum, s), &expected);
        refused(comm.register(far), &expected);

        let mut dropped = Group::new();
        dropped.all_reduce_in_place(&comm, &mut four, Sum, s)?;
        drop(dropped);
        assert!(Group::new().submit()?.is_complete()?);
        assert!(comm.dump()?.operations.is_empty());
        assert_eq!(sum_of_ranks(at, &comm)?, 1);
        Ok(())
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
struct Fp8(u8);

// SAFETY: it is one byte, of any value.
unsafe impl bytemuck::Zeroable for Fp8 {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Fp8 {}

impl Element for Fp8 {
    const TYPE: DataType = DataType::F8E4M3;
}

#[test]
fn an_old_library_names_the_version_needed() {
    Rig::on_sim(Sim::builder().devices(2).without(Capability::NewerSymbols), |rig| {
        threads(rig, |at| {
            let (comm, mut x) = (at.join()?, at.upload(&[Fp8(at.rank as u8)]));
            let expected = "reducing fp8 needs NCCL 2.24 or later, and 2.18 is loaded";
            refused(comm.all_reduce_in_place(&mut x, Sum, &at.stream), expected);
            comm.broadcast_in_place(&mut x, 1, &at.stream)?.synchronize()?;
            assert_eq!(at.download(&x), [Fp8(1)]);
            let expected = "buffer registration needs NCCL 2.19 or later, and 2.18 is loaded";
            refused(comm.register(x), expected);
            Ok(())
        })
    });
}

#[test]
fn ids_and_memberships_are_checked() {
    on_sim(1, |at| {
        let id = UniqueId::new(&at.device)?;
        assert_eq!(id.to_string().parse::<UniqueId>()?, id);
        assert_eq!(UniqueId::from_bytes(id.as_bytes())?, id);
        assert_eq!(serde_json::from_value::<UniqueId>(serde_json::to_value(id)?)?, id);
        refused(UniqueId::from_bytes(&[0; 127]), "a unique id is 128 bytes");
        refused("é".repeat(128).parse::<UniqueId>(), "a unique id is 256 hexadecimal digits");

        refused(options().with_id(&id, 0, 0, &at.device), "there is no rank 0 among 0");
        assert!(matches!(
            options().with_id(&id, 0, u32::MAX, &at.device),
            Err(Error::Invalid { .. })
        ));
        refused(options().local(&[]), "there are no devices");
        let twice = [at.device.clone(), at.device.clone()];
        refused(options().local(&twice), "a device can be only one local rank");
        let members = |members| options().join_members(&at.rendezvous, members, &at.device);
        refused(members(&[]), "this rank is not among the members");
        refused(members(&[0, 0]), "a rank is among the members twice");
        refused(members(&[0, 1]), "there is no rank 1 among 1");
        assert_eq!(options().with_id(&id, 0, 1, &at.device)?.id(), Some(id));
        Ok(())
    });
}
