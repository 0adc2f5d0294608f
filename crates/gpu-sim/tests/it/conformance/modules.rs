use gpu_sim::{Access, Plan, Sim};
use gpu_sys::{LaunchShape, MemoryKind, RawModule, Status};

use crate::rig::{Outcome, Rig, status};

on_both!(
    a_kernel_gets_its_parameters_and_its_shape,
    rejects_bad_ptx_with_a_log,
    rejects_a_missing_kernel,
    rejects_shapes_beyond_the_device,
);

/// Each thread stores `value` in its own word of `out`.
const PTX: &str = "
.version 7.0
.target sm_52
.address_size 64
.visible .entry stamp(.param .u64 out, .param .u32 value) {
    .reg .b32 %r<5>;
    .reg .b64 %rd<3>;
    ld.param.u64 %rd0, [out];
    ld.param.u32 %r0, [value];
    mov.u32 %r1, %ctaid.x;
    mov.u32 %r2, %ntid.x;
    mov.u32 %r3, %tid.x;
    mad.lo.u32 %r4, %r1, %r2, %r3;
    mul.wide.u32 %rd1, %r4, 4;
    add.u64 %rd2, %rd0, %rd1;
    st.u32 [%rd2], %r0;
    ret;
}";

pub(super) fn define(sim: &Sim) {
    let plan = |launch: &gpu_sim::Launch<'_>| {
        let (shape, value) = (launch.shape(), launch.parameter::<4>(1));
        let bytes = 4 * (shape.grid[0] * shape.block[0]) as usize;
        Plan::new([Access::write(launch.address(0), bytes)], move |kernel| {
            kernel.bytes_mut(0).chunks_mut(4).for_each(|word| word.copy_from_slice(&value));
        })
    };
    // SAFETY: the plan touches what the real kernel does.
    unsafe { sim.define_kernel("stamp", plan) };
}

fn module(rig: &Rig) -> RawModule {
    let module = unsafe { rig.module_load(0, PTX.as_bytes(), &mut String::new()) }.unwrap();
    rig.at_end(move |driver| unsafe { driver.module_unload(0, module) });
    module
}

fn a_kernel_gets_its_parameters_and_its_shape(rig: &Rig) -> Outcome {
    let (stream, out) = (rig.stream(), rig.memory(MemoryKind::Device, 28));
    let shape = LaunchShape::new([2, 1, 1], [3, 1, 1]);
    unsafe {
        let stamp = rig.module_function(0, module(rig), c"stamp")?;
        rig.fill(0, out, 0, 28, stream)?;
        rig.launch_kernel(0, stamp, shape, &[&out.to_ne_bytes(), &[7; 4]], stream)?;
    }
    assert_eq!(rig.read(out, 28, stream), [[7; 24].as_slice(), &[0; 4]].concat());
    Ok(())
}

fn rejects_bad_ptx_with_a_log(rig: &Rig) -> Outcome {
    let mut log = String::new();
    let cut = PTX.trim_end_matches('}').as_bytes();
    assert_eq!(status(unsafe { rig.module_load(0, cut, &mut log) }), Status::INVALID_PTX);
    assert!(log.contains("error"), "{log}");
    Ok(())
}

fn rejects_a_missing_kernel(rig: &Rig) -> Outcome {
    assert_eq!(status(unsafe { rig.module_function(0, module(rig), c"stam") }), Status::NOT_FOUND);
    Ok(())
}

fn rejects_shapes_beyond_the_device(rig: &Rig) -> Outcome {
    let (stream, out) = (rig.stream(), rig.memory(MemoryKind::Device, 4));
    let stamp = unsafe { rig.module_function(0, module(rig), c"stamp") }?;
    let parameters: [&[u8]; 2] = [&out.to_ne_bytes(), &[7; 4]];
    let launch = |shape| status(unsafe { rig.launch_kernel(0, stamp, shape, &parameters, stream) });
    assert_eq!(launch(LaunchShape::new([0, 1, 1], [1, 1, 1])), Status::INVALID_VALUE);
    assert_eq!(launch(LaunchShape::new([1, 1, 1], [64, 32, 1])), Status::INVALID_VALUE);
    let roomy = LaunchShape::new([1; 3], [1; 3]).with_shared_bytes(60 << 10);
    assert_eq!(launch(roomy), Status::INVALID_VALUE);
    unsafe { rig.function_allow_shared(0, stamp, 60 << 10) }?;
    assert_eq!(launch(roomy), Status::SUCCESS);
    Ok(())
}
