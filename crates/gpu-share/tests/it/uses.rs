//! Shared memory in kernels and collectives.

use gpu_alloc::Heap;
use gpu_copy::to_vec;
use gpu_core::{Kernel, LaunchShape, Module, Result, Stream};
use gpu_nccl::{Communicator, Reduction};
use gpu_sim::{Access, Launch, Plan};

use crate::world::{WEIGHT, World, receive};

/// Each thread of one block stores twice its element of `from` in `to`.
const PTX: &str = "
.version 7.0
.target sm_52
.address_size 64
.visible .entry twice(.param .u64 from, .param .u64 to) {
    .reg .f32 %f<1>;
    .reg .b32 %r<1>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd0, [from];
    ld.param.u64 %rd1, [to];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd0, %r0, 4, %rd0;
    mad.wide.u32 %rd1, %r0, 4, %rd1;
    ld.f32 %f0, [%rd0];
    add.f32 %f0, %f0, %f0;
    st.f32 [%rd1], %f0;
    ret;
}";
const SHAPE: LaunchShape = LaunchShape::new([1, 1, 1], [WEIGHT.len() as u32, 1, 1]);

fn twice(world: &World<'_>, stream: &Stream) -> Result<Kernel> {
    let plan = |launch: &Launch<'_>| {
        let bytes = size_of_val(&WEIGHT);
        let ends =
            [Access::read(launch.address(0), bytes), Access::write(launch.address(1), bytes)];
        Plan::new(ends, |kernel| {
            let from =
                kernel.bytes(0).chunks(4).map(|word| f32::from_ne_bytes(word.try_into().unwrap()));
            let doubled = Vec::from_iter(from.flat_map(|x| (x + x).to_ne_bytes()));
            kernel.bytes_mut(1).copy_from_slice(&doubled);
        })
    };
    world.rig.sim().inspect(|sim| unsafe { sim.define_kernel("twice", plan) });
    Module::from_ptx(stream.device(), PTX)?.kernel("twice")
}

on_both! {
    fn kernels_and_collectives_read_attached_tensors(world) {
        let (_published, attached, stream) = (world.publish()?, world.attach()?, &world.second);
        let (weight, mut out) = (attached.view::<f32>("weight")?, Heap::new(stream.device())?.zeroed::<f32>(6, stream)?);
        unsafe { twice(world, stream)?.launch(stream, SHAPE, (weight, &mut out)) }?;
        assert_eq!(to_vec(&out, stream)?, WEIGHT.map(|x| 2.0 * x));
        let comm = Communicator::builder().local(&[stream.device().clone()])?.remove(0);
        comm.all_reduce(&weight, &mut out, Reduction::Sum, stream)?.synchronize()?;
        assert_eq!(to_vec(&out, stream)?, WEIGHT);
        comm.shutdown()?;
    }

    /// Neither host waits until the end, so only the signals keep the forty kernels in order.
    fn kernels_of_two_sides_take_turns_on_a_buffer(world) {
        let (ours, theirs) = world.channel()?;
        let side = |end, stream| twice(world, stream).map(|kernel| (end, stream, kernel));
        let (sides, mut blocks) = ([side(&ours, &world.first)?, side(&theirs, &world.second)?], ours.take("whole", 1)?);
        gpu_copy::copy(&WEIGHT, &mut blocks[0].view_mut::<f32>()?, &world.first)?;
        world.rig.delay(&world.first);
        for turn in 0..40 {
            let ((from, stream, kernel), (to, next, _)) = (&sides[turn % 2], &sides[1 - turn % 2]);
            let data = blocks[0].view_mut::<f32>()?;
            unsafe { kernel.launch(stream, SHAPE, (data.address(), data)) }?;
            from.send(&mut blocks, 0, stream)?;
            blocks = receive(to, next)?.blocks;
        }
        assert_eq!(to_vec(&blocks[0].view::<f32>()?, &world.first)?, WEIGHT.map(|x| x * 2f32.powi(40)));
    }
}
