use gpu_alloc::{Contents, Region};
use gpu_context::*;
use gpu_testkit::{Rig, Sim, on_both};

use crate::words::*;

#[track_caller]
fn cause<T>(outcome: Result<T, impl Into<Error>>) -> KernelError {
    match outcome.map_err(Into::into) {
        Err(Error::Core(CoreError::Kernel(error))) => *error,
        other => panic!("not a kernel's error: {:?}", other.map(drop)),
    }
}

on_both! {
    fn a_launch_covers_any_length(rig) {
        let (context, axpy) = setup(rig)?;
        assert_eq!(axpy.of(&context, 3, &context.alloc(0)?, &context.alloc(0)?)?.len(), 0);
        for len in [1, 255, 257, 300_001] {
            let (x, y) = (random(1, len), random(2, len));
            let out = axpy.of(&context, 3, &upload(&context, &x)?, &upload(&context, &y)?)?;
            assert!(download(&context, &out)? == expected(3, &x, &y), "{len}");
        }
    }

    fn arguments_order_streams_by_how_they_are_borrowed(rig) {
        let ((first, axpy), (second, _also)) = (setup(rig)?, setup(rig)?);
        let (mut x, one) = (upload(&first, &[1; 64])?, upload(&first, &[1; 64])?);
        let mut read = second.alloc(64)?;
        let shape = first.shape_for(64);
        let stall = rig.stall(first.stream());
        unsafe {
            first.launch(&axpy.0, shape, (&mut x, 4u32, &one, &one, 64usize))?;
            second.launch(&axpy.0, shape, (&mut read, 1u32, &x, &x, 64usize))?;
            first.launch(&axpy.0, shape, (&mut x, 8u32, &one, Some(&one), ByValue([64u32, 0])))?;
        }
        assert!(!second.stream().is_idle()?);
        drop(stall);
        assert_eq!((download(&second, &read)?, download(&second, &x)?), (vec![10u32; 64], vec![9; 64]));
    }

    fn a_region_cannot_sleep_between_the_binding_of_a_buffer_and_the_launch(rig) {
        /// An argument that is bound after the buffers.
        struct Sleeps<'a>(&'a Region, usize);

        impl gpu_core::Argument for Sleeps<'_> {
            type Value = usize;

            fn bind(self, _: &Stream) -> Result<usize, CoreError> {
                assert!(matches!(self.0.sleep(Contents::Discard), Err(CoreError::RegionInUse { .. })));
                Ok(self.1)
            }
        }

        let ((context, axpy), region) = (setup(rig)?, Region::new(rig.device(), "model")?);
        let (mut out, x) = (region.alloc::<u32>(8, context.stream())?, upload(&context, &[2u32; 8])?);
        unsafe { context.launch(&axpy.0, context.shape_for(8), (&mut out, 3u32, &x, &x, Sleeps(&region, 8))) }?;
        region.sleep(Contents::Keep)?;
        assert!(matches!(axpy.to(&context, &mut out, 1, &x, &x), Err(Error::Core(CoreError::Asleep { .. }))));
        region.wake()?;
        assert_eq!(download(&context, &out)?, [8u32; 8]);
    }

    fn bad_code_and_names_are_errors_that_say_why(rig) {
        let (context, axpy) = setup(rig)?;
        let cut = Module::from_ptx(context.device(), PTX.trim_end().trim_end_matches('}'));
        assert!(matches!(cause(cut), KernelError::Compile { log } if log.contains("error")));
        for binary in ["\x7fELF\x02", ".version 7.0\0"] {
            assert!(matches!(cause(Module::from_ptx(context.device(), binary)), KernelError::Compile { .. }));
        }
        for name in ["axp", "axpy\0"] {
            assert_eq!(cause(axpy.0.module().kernel(name)), KernelError::NotFound { name: name.into() });
        }
    }

    fn a_refused_shape_names_the_limit(rig) {
        let (context, axpy) = setup(rig)?;
        let launch = |shape| unsafe { context.launch(&axpy.0, shape, (0u64, 0u32, 0u64, 0u64, 0usize)) };
        let roomy = LaunchShape::new([1; 3], [1; 3]).with_shared_bytes(60 << 10);
        for (shape, limit) in [
            (LaunchShape::new([1; 3], [64, 32, 1]), "1 to 1024 threads"),
            (LaunchShape::new([1; 3], [1, 1, 65]), "[1024, 1024, 64]"),
            (LaunchShape::new([1, 65536, 1], [1; 3]), "65535"),
            (roomy, "49152"),
        ] {
            let text = cause(launch(shape)).to_string();
            assert!(text.contains(limit) && text.contains("axpy"), "{text}");
        }
        axpy.0.allow_shared_bytes(60 << 10)?;
        launch(roomy)?;
    }

    fn code_stays_loaded_until_its_launches_have_run(rig) {
        let (context, axpy) = setup(rig)?;
        let x = upload(&context, &[2; 8])?;
        let stall = rig.stall(context.stream());
        let out = axpy.of(&context, 2, &x, &x)?;
        let unloader = std::thread::spawn(move || drop(axpy));
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(!unloader.is_finished());
        drop(stall);
        unloader.join().unwrap();
        assert_eq!(download(&context, &out)?, [6; 8]);
    }
}

on_both! {
    two_gpus:
    fn a_kernel_runs_only_on_its_own_device(rig) {
        let (_, axpy) = setup(rig)?;
        let other = Context::new(&rig.devices()[1])?;
        let x = other.zeroed(4)?;
        let refused = axpy.of(&other, 1, &x, &x);
        assert!(matches!(refused, Err(Error::Core(CoreError::WrongDevice { what: "kernel", .. }))));
    }
}

#[test]
fn shapes_cover_their_extent_within_the_devices_limits() {
    Rig::on_sim(Sim::builder(), |rig| {
        let (device, mut random) = (rig.device().properties(), fastrand::Rng::with_seed(6));
        for _ in 0..2000 {
            let extent = [(); 3].map(|()| random.usize(..70_000) >> random.u32(..17));
            let Some(LaunchShape { grid, block, .. }) = LaunchShape::covering(extent, device)
            else {
                assert!(extent[1].max(extent[2]) > 65535, "{extent:?}");
                continue;
            };
            assert!(block.iter().product::<u32>() <= 256 && block[2] <= device.max_block[2]);
            for axis in 0..3 {
                assert_eq!(grid[axis] as usize, extent[axis].div_ceil(block[axis] as usize));
                assert!(grid[axis] <= device.max_grid[axis]);
            }
        }
        assert_eq!(LaunchShape::covering([usize::MAX, 1, 1], device), None);
        let most = LaunchShape::striding(usize::MAX, device);
        assert_eq!(u64::from(most.grid[0] * most.block[0]), device.total_threads());
        Ok(())
    });
}

#[cfg(feature = "nvrtc")]
mod nvrtc {
    use super::*;

    const SOURCE: &str = r#"extern "C" __global__ void axpy(
            unsigned* out, unsigned a, const unsigned* x, const unsigned* y, size_t n) {
        for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
            out[i] = SCALE * a * x[i] + y[i];
    }"#;

    #[test]
    #[ignore = "needs a GPU"]
    fn cuda_compiles_source_and_errors_carry_the_log() {
        Rig::on_cuda(1, |rig| {
            let (context, x, y) = (Context::new(rig.device())?, random(1, 5000), random(2, 5000));
            let inputs = (upload(&context, &x)?, upload(&context, &y)?);
            for options in [&["-DSCALE=5"][..], &["-DSCALE=5", "--gpu-architecture=compute_75"]] {
                let axpy = Axpy(Module::compile(rig.device(), SOURCE, options)?.kernel("axpy")?);
                let out = axpy.of(&context, 3, &inputs.0, &inputs.1)?;
                assert!(download(&context, &out)? == expected(15, &x, &y));
            }
            let log = cause(Module::compile(rig.device(), SOURCE, &[])).to_string();
            assert!(log.contains("source.cu(4)") && log.contains("SCALE"), "{log}");
            let log = cause(Module::compile(rig.device(), SOURCE, &["--no-such"])).to_string();
            assert!(log.contains("--no-such"), "{log}");
            Ok(())
        });
    }
}

#[cfg(feature = "half")]
on_both! {
    fn half_precision_numbers_are_arguments_of_two_bytes(rig) {
        const PTX: &str = ".version 7.0
            .target sm_52
            .address_size 64
            .visible .entry pair(.param .u64 out, .param .u16 first, .param .u16 second) {
                .reg .b64 %out;
                .reg .b16 %first, %second;
                ld.param.u64 %out, [out];
                ld.param.u16 %first, [first];
                ld.param.u16 %second, [second];
                st.u16 [%out], %first;
                st.u16 [%out+2], %second;
                ret;
            }";
        let plan = |launch: &gpu_sim::Launch<'_>| {
            let bytes = [launch.parameter::<2>(1), launch.parameter(2)].concat();
            let accesses = [gpu_sim::Access::write(launch.address(0), 4)];
            gpu_sim::Plan::new(accesses, move |kernel| kernel.bytes_mut(0).copy_from_slice(&bytes))
        };
        rig.sim().into_iter().for_each(|sim| unsafe { sim.define_kernel("pair", plan) });
        let context = Context::new(rig.device())?;
        let (pair, mut out) = (Module::from_ptx(rig.device(), PTX)?.kernel("pair")?, context.alloc::<u16>(2)?);
        let arguments = (&mut out, half::f16::ONE, half::bf16::ONE);
        unsafe { context.launch(&pair, LaunchShape::new([1; 3], [1; 3]), arguments) }?;
        assert_eq!(download(&context, &out)?, [0x3c00, 0x3f80]);
    }
}

#[test]
fn the_simulator_says_how_to_define_a_kernel() -> Result<()> {
    let module = Module::from_ptx(&Device::with_driver(Sim::new(), 0)?, PTX)?;
    let error = cause(module.kernel("axpy"));
    assert_eq!(error, KernelError::NotFound { name: "axpy".into() });
    assert!(error.to_string().contains(r#"`Sim::define_kernel("axpy", plan)`"#), "{error}");
    Ok(())
}
