//! Who owns a handle, and what sharing one does.

use std::ptr::null_mut;

use super::blas::{N, gemm, product};
use super::*;
use crate::words::{download, upload};

fn make_all(context: &Context) -> Result<()> {
    let _all = (
        context.cublas()?,
        context.cublaslt()?,
        context.cudnn()?,
        context.cusolver()?,
        context.cusparse()?,
    );
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_two_hundred_contexts_with_handles_leave_free_memory_where_it_was() {
    Rig::on_cuda(1, |rig| {
        let once = || make_all(&Context::new(rig.device())?);
        (0..2).try_for_each(|_| once())?;
        let before = rig.device().memory_info()?.free;
        (0..200).try_for_each(|_| once())?;
        // The driver keeps memory of its own, a page at a time.
        let lost = before.saturating_sub(rig.device().memory_info()?.free);
        assert!(lost <= 2 << 20, "{lost} bytes");
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_borrowed_handles_work_after_the_context_has_gone() {
    use cudarc::{cublas::sys::*, cudnn::sys::*, cusolver::sys::*, cusparse::sys::*};
    on_gpu(|app| {
        let (a, b) = (floats(1, N * N), floats(2, N * N));
        let (expected, a, b) = (product(&a, &b), upload(app, &a)?, upload(app, &b)?);
        // The application's handles, which point at its own stream.
        let theirs =
            (app.cublas()?, app.cublaslt()?, app.cudnn()?, app.cusolver()?, app.cusparse()?);
        let streams = || {
            let mut found = (null_mut(), null_mut(), null_mut(), null_mut());
            ok!(cublasGetStream_v2(*theirs.0, &mut found.0));
            ok!(cudnnGetStream(*theirs.2, &mut found.1));
            ok!(cusolverDnGetStream(*theirs.3, &mut found.2));
            ok!(cusparseGetStream(*theirs.4, &mut found.3));
            [found.0.addr(), found.1.addr(), found.2.addr(), found.3.addr()]
        };
        let context = unsafe {
            let builder =
                Context::builder(app.device()).cublas(*theirs.0, ()).cublaslt(*theirs.1, ());
            builder.cudnn(*theirs.2, ()).cusolver(*theirs.3, ()).cusparse(*theirs.4, ()).build()?
        };
        let ours = (
            context.cublas_tensor_cores()?,
            context.cublaslt()?,
            context.cudnn()?,
            context.cusolver()?,
            context.cusparse()?,
        );
        assert_eq!(
            (*ours.0, *ours.1, streams()),
            (*theirs.0, *theirs.1, [context.stream().raw().0; 4])
        );
        assert!(worst_error(&download(app, &gemm(&context, *ours.0, &a, &b)?)?, &expected) < 1e-2);
        drop(ours);
        drop(context);
        assert_eq!(streams(), [app.stream().raw().0; 4]);
        assert!(worst_error(&download(app, &gemm(app, *theirs.0, &a, &b)?)?, &expected) < 2e-5);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_threads_share_a_handle_whatever_order_they_take_guards_in() {
    on_gpu(|context| {
        let (a, b) = (floats(1, N * N), floats(2, N * N));
        let (expected, a, b) = (product(&a, &b), upload(context, &a)?, upload(context, &b)?);
        let work = |thread: usize| -> Result<()> {
            let (out, bound) = match thread % 2 {
                0 => (
                    context.with_workspace(64, |_| {
                        gemm(context, *context.cublas_tensor_cores()?, &a, &b)
                    })?,
                    1e-2,
                ),
                _ => {
                    let handle = context.cublas()?;
                    (context.with_workspace(64, |_| gemm(context, *handle, &a, &b))?, 2e-5)
                }
            };
            assert!(worst_error(&download(context, &out)?, &expected) < bound);
            Ok(())
        };
        std::thread::scope(|scope| {
            (0..8).for_each(|thread| {
                _ = scope.spawn(move || (0..50).for_each(|_| work(thread).unwrap()))
            });
        });
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_handles_come_and_go_on_other_threads_during_a_capture() {
    on_gpu(|context| {
        let (graph, out) = context.capture(|inner| {
            let out = inner.zeroed::<u8>(4)?;
            let meanwhile = || make_all(&Context::new(context.device())?);
            std::thread::scope(|scope| scope.spawn(meanwhile).join().unwrap()).map(|()| out)
        })?;
        graph.replay()?;
        assert_eq!(download(context, &out)?, [0; 4]);
        Ok(())
    });
}
