use std::ffi::c_void;
use std::ptr::null_mut;

use super::*;
use crate::words::{download, upload};

const ONE: *const c_void = (&1f32 as *const f32).cast();
const ZERO: *const c_void = (&0f32 as *const f32).cast();

#[test]
#[ignore = "needs a GPU"]
fn cuda_cudnn_convolves_with_the_workspace_at_once_and_in_a_graph() {
    use cudarc::cudnn::sys::*;
    use cudnnConvolutionFwdAlgo_t::*;
    const ALGORITHMS: [cudnnConvolutionFwdAlgo_t; 3] = [
        CUDNN_CONVOLUTION_FWD_ALGO_FFT,
        CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD_NONFUSED,
        CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
    ];
    // Two images of three planes of 12 by 12, and four filters of 3 by 3.
    let (images, filters) = (floats(1, 2 * 3 * 144), floats(2, 4 * 3 * 9));
    let point = |at: usize| {
        let (image, filter, row, column) = (at / 400, at / 100 % 4, at / 10 % 10, at % 10);
        let pixel = |tap: usize| {
            images[(image * 3 + tap / 9) * 144 + (row + tap / 3 % 3) * 12 + column + tap % 3]
        };
        (0..27).map(|tap| f64::from(pixel(tap) * filters[filter * 27 + tap])).sum()
    };
    let expected: Vec<f64> = (0..800).map(point).collect();
    on_gpu(|context| {
        let (x, w) = (upload(context, &images)?, upload(context, &filters)?);
        let (format, float) =
            (cudnnTensorFormat_t::CUDNN_TENSOR_NCHW, cudnnDataType_t::CUDNN_DATA_FLOAT);
        let (mut input, mut output, mut filter, mut conv) =
            (null_mut(), null_mut(), null_mut(), null_mut());
        // cudarc can find the library once a handle has.
        drop(context.cudnn()?);
        ok!(cudnnCreateTensorDescriptor(&mut input));
        ok!(cudnnCreateTensorDescriptor(&mut output));
        ok!(cudnnCreateFilterDescriptor(&mut filter));
        ok!(cudnnCreateConvolutionDescriptor(&mut conv));
        ok!(cudnnSetTensor4dDescriptor(input, format, float, 2, 3, 12, 12));
        ok!(cudnnSetTensor4dDescriptor(output, format, float, 2, 4, 10, 10));
        ok!(cudnnSetFilter4dDescriptor(filter, float, format, 4, 3, 3, 3));
        ok!(cudnnSetConvolution2dDescriptor(
            conv,
            0,
            0,
            1,
            1,
            1,
            1,
            cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION,
            float
        ));
        let convolve = |context: &Context| {
            let (handle, mut out, mut bytes) = (context.cudnn()?, context.alloc::<f32>(800)?, 0);
            // Which algorithms need a workspace depends on the version.
            let needs_room = |&algorithm: &_| unsafe {
                let status = cudnnGetConvolutionForwardWorkspaceSize(
                    *handle, input, filter, conv, output, algorithm, &mut bytes,
                );
                status == cudnnStatus_t::CUDNN_STATUS_SUCCESS && bytes > 0
            };
            let algorithm = ALGORITHMS.into_iter().find(needs_room).unwrap();
            context.with_workspace(bytes, |mut scratch| {
                let (x, w) = (reads(context, &x), reads(context, &w));
                let (room, y) = (writes(context, &mut scratch), writes(context, &mut out));
                ok!(cudnnConvolutionForward(
                    *handle, ONE, input, x, filter, w, conv, algorithm, room, bytes, ZERO, output,
                    y
                ));
                Result::<_>::Ok(out)
            })
        };
        let (now, (graph, replayed)) = (convolve(context)?, context.capture(convolve)?);
        graph.replay()?;
        for out in [now, replayed] {
            assert!(worst_error(&download(context, &out)?, &expected) < 2e-3);
        }
        ok!(cudnnDestroyTensorDescriptor(input));
        ok!(cudnnDestroyTensorDescriptor(output));
        ok!(cudnnDestroyFilterDescriptor(filter));
        ok!(cudnnDestroyConvolutionDescriptor(conv));
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_cusolver_finds_a_cholesky_factor() {
    use cudarc::cusolver::sys::*;
    const N: usize = 48;
    let mut factor = floats(1, N * N);
    for (at, entry) in factor.iter_mut().enumerate() {
        *entry = if at % N == at / N {
            4.0
        } else if at % N > at / N {
            *entry
        } else {
            0.0
        };
    }
    let entry = |at: usize| (0..N).map(|k| factor[k * N + at % N] * factor[k * N + at / N]).sum();
    let matrix: Vec<f32> =
        (0..N * N).map(|at| if at % N >= at / N { entry(at) } else { 0.0 }).collect();
    on_gpu(|context| {
        let (mut a, mut info) = (upload(context, &matrix)?, upload(context, &[-1i32])?);
        let (handle, lower, n, mut len) =
            (context.cusolver()?, cublasFillMode_t::CUBLAS_FILL_MODE_LOWER, N as i32, 0);
        ok!(cusolverDnSpotrf_bufferSize(*handle, lower, n, writes(context, &mut a), n, &mut len));
        let mut workspace = context.workspace()?;
        let room = writes(context, &mut workspace.reserve(4 * len as usize)?);
        ok!(cusolverDnSpotrf(
            *handle,
            lower,
            n,
            writes(context, &mut a),
            n,
            room,
            len,
            writes(context, &mut info)
        ));
        let expected: Vec<_> = factor.iter().map(|&entry| f64::from(entry)).collect();
        assert_eq!(download(context, &info)?, [0]);
        assert!(worst_error(&download(context, &a)?, &expected) < 1e-4);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_cusparse_multiplies_a_vector() {
    use cudarc::cusparse::sys::*;
    const N: usize = 500;
    let starts: Vec<_> = (0..=N as i32).map(|row| 3 * row).collect();
    let columns: Vec<_> = (0..3 * N).map(|at| (at / 3 % 100 + at % 3 * 150) as i32).collect();
    let (values, vector) = (floats(1, 3 * N), floats(2, N));
    let term = |at: usize| f64::from(values[at] * vector[columns[at] as usize]);
    let expected: Vec<f64> = (0..N).map(|row| (3 * row..3 * row + 3).map(term).sum()).collect();
    on_gpu(|context| {
        let (starts, columns) = (upload(context, &starts)?, upload(context, &columns)?);
        let (values, vector, mut out) =
            (upload(context, &values)?, upload(context, &vector)?, context.zeroed::<f32>(N)?);
        let (handle, n, float) = (context.cusparse()?, N as i64, cudaDataType::CUDA_R_32F);
        let (index, base) = (
            cusparseIndexType_t::CUSPARSE_INDEX_32I,
            cusparseIndexBase_t::CUSPARSE_INDEX_BASE_ZERO,
        );
        let (plain, algorithm) = (
            cusparseOperation_t::CUSPARSE_OPERATION_NON_TRANSPOSE,
            cusparseSpMVAlg_t::CUSPARSE_SPMV_ALG_DEFAULT,
        );
        let (mut a, mut x, mut y, mut bytes) = (null_mut(), null_mut(), null_mut(), 0);
        let parts = (reads(context, &starts), reads(context, &columns), reads(context, &values));
        ok!(cusparseCreateCsr(
            &mut a,
            n,
            n,
            3 * n,
            parts.0,
            parts.1,
            parts.2,
            index,
            index,
            base,
            float
        ));
        ok!(cusparseCreateDnVec(&mut x, n, reads(context, &vector), float));
        ok!(cusparseCreateDnVec(&mut y, n, writes(context, &mut out), float));
        ok!(cusparseSpMV_bufferSize(
            *handle, plain, ONE, a, x, ZERO, y, float, algorithm, &mut bytes
        ));
        let mut workspace = context.workspace()?;
        let room = writes(context, &mut workspace.reserve(bytes)?);
        ok!(cusparseSpMV(*handle, plain, ONE, a, x, ZERO, y, float, algorithm, room));
        ok!(cusparseDestroySpMat(a));
        ok!(cusparseDestroyDnVec(x));
        ok!(cusparseDestroyDnVec(y));
        assert!(worst_error(&download(context, &out)?, &expected) < 1e-5);
        Ok(())
    });
}
