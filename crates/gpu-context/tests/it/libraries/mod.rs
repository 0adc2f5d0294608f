//! NVIDIA's libraries through a context's handles, each against a reference on the host.

mod blas;
mod lifetimes;
mod others;

use gpu_context::*;
use gpu_testkit::{Outcome, Rig, Sim};

/// Fails the test unless a library call succeeds.
macro_rules! ok {
    ($call:expr) => {
        assert_eq!(unsafe { $call } as u32, 0, "{}", stringify!($call))
    };
}
use ok;

fn on_gpu(test: impl FnOnce(&Context) -> Outcome) {
    Rig::on_cuda(1, |rig| test(&Context::new(rig.device())?));
}

fn floats(seed: u64, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.f32() - 0.5).collect()
}

fn reads<T: Pod, P>(context: &Context, buffer: &Buffer<T>) -> *mut P {
    buffer.read_on(context.stream()).unwrap().address() as _
}

fn writes<T: Pod, P>(context: &Context, buffer: &mut impl gpu_alloc::AsViewMut<T>) -> *mut P {
    buffer.as_view_mut().write_on(context.stream()).unwrap().address() as _
}

fn worst_error(found: &[f32], expected: &[f64]) -> f64 {
    assert!(found.len() == expected.len() && found.iter().all(|value| value.is_finite()));
    found.iter().zip(expected).map(|(&a, b)| (f64::from(a) - b).abs()).fold(0.0, f64::max)
}

#[test]
fn a_library_that_cannot_serve_is_an_error_at_first_use() {
    Rig::on_sim(Sim::builder(), |rig| {
        let context = Context::new(rig.device())?;
        for (outcome, package) in [
            (context.cublas().map(drop), "nvidia-cublas"),
            (context.cublas_tensor_cores().map(drop), "nvidia-cublas"),
            (context.cublaslt().map(drop), "nvidia-cublas"),
            (context.cudnn().map(drop), "nvidia-cudnn"),
            (context.cusolver().map(drop), "nvidia-cusolver"),
            (context.cusparse().map(drop), "nvidia-cusparse"),
        ] {
            // Where the library is installed, it is the simulator that it cannot serve.
            let text = outcome.unwrap_err().to_string();
            assert!(text.contains(package) || text.contains("need the real driver"), "{text}");
        }
        assert_eq!(context.zeroed::<u8>(4)?.len(), 4);
        Ok(())
    });
}
