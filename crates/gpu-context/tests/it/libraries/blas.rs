use std::ptr::{null, null_mut};

use gpu_context::cudarc::cublas::sys::{cublasOperation_t::CUBLAS_OP_N, *};
use gpu_context::cudarc::cublaslt::sys as lt;

use super::*;
use crate::words::{download, upload, write};

/// The side of every matrix.
pub(super) const N: usize = 192;

/// The product of two matrices that are stored by columns.
pub(super) fn product(a: &[f32], b: &[f32]) -> Vec<f64> {
    let entry = |at: usize| {
        (0..N).map(|k| f64::from(a[k * N + at % N]) * f64::from(b[at / N * N + k])).sum()
    };
    (0..N * N).map(entry).collect()
}

pub(super) fn gemm(
    context: &Context,
    handle: cublasHandle_t,
    a: &Buffer<f32>,
    b: &Buffer<f32>,
) -> Result<Buffer<f32>> {
    let (mut out, n) = (context.alloc(N * N)?, N as i32);
    let (a, b, c) = (reads(context, a), reads(context, b), writes(context, &mut out));
    ok!(cublasSgemm_v2(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &1.0, a, n, b, n, &0.0, c, n));
    Ok(out)
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_gemm_uses_tensor_cores_only_under_that_guard() {
    on_gpu(|context| {
        let (a, b) = (floats(1, N * N), floats(2, N * N));
        let (expected, a, b) = (product(&a, &b), upload(context, &a)?, upload(context, &b)?);
        let error = |context: &Context, handle: Handle<'_, cublasHandle_t>| -> Result<f64> {
            Ok(worst_error(&download(context, &gemm(context, *handle, &a, &b)?)?, &expected))
        };
        let exact = error(context, context.cublas()?)?;
        let rounded = error(context, context.cublas_tensor_cores()?)?;
        assert!(exact < 2e-5 && rounded < 1e-2, "{exact} {rounded}");
        assert!(rounded > 1e-4 || context.properties().compute_capability.major < 8, "{rounded}");
        assert_eq!(error(context, context.cublas()?)?, exact);

        let old = Context::builder(context.device())
            .properties(|old| old.compute_capability = (6, 1).into())
            .build()?;
        assert!(error(&old, old.cublas_tensor_cores()?)? < 2e-5);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_lt_matmul_uses_the_workspace() {
    on_gpu(|context| {
        let (a, b) = (floats(1, N * N), floats(2, N * N));
        let (expected, a, b) = (product(&a, &b), upload(context, &a)?, upload(context, &b)?);
        let (mut out, mut matmul, mut layout) =
            (context.alloc::<f32>(N * N)?, null_mut(), null_mut());
        let float = lt::cudaDataType::CUDA_R_32F;
        ok!(lt::cublasLtMatmulDescCreate(
            &mut matmul,
            lt::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            float
        ));
        ok!(lt::cublasLtMatrixLayoutCreate(&mut layout, float, N as u64, N as u64, N as i64));
        context.with_workspace(4 << 20, |mut scratch| {
            let (handle, stream) = (context.cublaslt()?, context.stream().raw().0 as _);
            let (a, b, c) = (reads(context, &a), reads(context, &b), writes(context, &mut out));
            let (room, bytes, scales) = (writes(context, &mut scratch), scratch.len(), [1f32, 0.0]);
            let [one, zero] = scales.each_ref().map(|scale| std::ptr::from_ref(scale).cast());
            ok!(lt::cublasLtMatmul(
                *handle,
                matmul,
                one,
                a,
                layout,
                b,
                layout,
                zero,
                c,
                layout,
                c,
                layout,
                null(),
                room,
                bytes,
                stream
            ));
            Result::<()>::Ok(())
        })?;
        ok!(lt::cublasLtMatrixLayoutDestroy(layout));
        ok!(lt::cublasLtMatmulDescDestroy(matmul));
        assert!(worst_error(&download(context, &out)?, &expected) < 2e-5);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_a_graph_of_gemms_outlives_the_context_whose_handle_it_made() {
    on_gpu(|context| {
        let owner = Context::builder(context.device()).stream(context.stream().clone()).build()?;
        let weights = floats(1, N * N);
        let (w, mut x) = (upload(context, &weights)?, context.alloc(N * N)?);
        let (graph, out) = owner.capture(|inner| {
            let hidden = gemm(inner, *inner.cublas()?, &w, &x)?;
            gemm(inner, *inner.cublas()?, &w, &hidden)
        })?;
        drop((owner, w));
        for seed in 2..5 {
            let input = floats(seed, N * N);
            write(context, &mut x, &input)?;
            graph.replay()?;
            let hidden: Vec<_> =
                product(&weights, &input).into_iter().map(|value| value as f32).collect();
            assert!(worst_error(&download(context, &out)?, &product(&weights, &hidden)) < 2e-4);
        }
        Ok(())
    });
}
