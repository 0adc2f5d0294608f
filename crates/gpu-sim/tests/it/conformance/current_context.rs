//! Calls leave the thread's current context as it was. Only CUDA has such a thing.

use std::sync::Arc;

use gpu_sys::{Cuda, Driver, EventFlags, MemoryKind, RawStream};

use crate::rig::{MIB, Outcome, Rig, status};

type GetCurrent = unsafe extern "C" fn(*mut usize) -> u32;
type Create = unsafe extern "C" fn(*mut usize, u32, i32) -> u32;
type Destroy = unsafe extern "C" fn(usize) -> u32;

fn current(cuda: &Cuda) -> usize {
    let get: GetCurrent = unsafe { cuda.library().function("cuCtxGetCurrent") }.unwrap();
    let mut context = 0;
    assert_eq!(unsafe { get(&mut context) }, 0);
    context
}

/// Makes calls of every family, on created and default streams, and checks the context between.
fn exercise(cuda: &Arc<Cuda>, expected: usize) -> Outcome {
    let check = |after: &str| assert_eq!(current(cuda), expected, "after {after}");
    check("nothing");
    let rig = Rig::new(cuda.clone());
    rig.properties(0)?;
    assert_ne!(rig.context(0)?.0, expected);
    rig.memory_info(0)?;
    check("device queries");
    let (memory, event) = (rig.memory(MemoryKind::Device, 16), rig.event(EventFlags::TIMING));
    rig.memory(MemoryKind::Pinned, 16);
    rig.window(&[rig.page(2 * MIB)], 2 * MIB);
    check("allocations");
    for stream in [rig.stream(), RawStream::LEGACY, RawStream::PER_THREAD] {
        unsafe {
            rig.fill(0, memory, 4, 16, stream)?;
            rig.call(stream, || {});
            check("queuing work");
            // This fails if a default handle was taken to mean the other context's stream.
            rig.event_record(0, event, stream)?;
            rig.stream_wait(0, stream, event)?;
            rig.event_synchronize(0, event)?;
            assert!(rig.event_query(0, event)?);
            check("events");
            assert_eq!(rig.read(memory, 16, stream), [4; 16]);
            assert!(rig.stream_query(0, stream)? && !rig.stream_is_capturing(0, stream)?);
            rig.stream_id(0, stream)?;
            check("stream queries");
        }
    }
    assert_ne!(status(rig.allocate(0, MemoryKind::Device, 0)).0, 0);
    check("a failure");
    rig.clean_up(&**cuda, 1);
    check("frees");
    Ok(())
}

/// Each case also makes one call fail.
mod rejects_a_call_and_keeps {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn cuda_no_context() {
        let cuda = Cuda::load().unwrap();
        std::thread::spawn(move || exercise(&cuda, 0).unwrap()).join().unwrap();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn cuda_another_context() {
        let cuda = Cuda::load().unwrap();
        let create: Create = unsafe { cuda.library().function("cuCtxCreate_v2") }.unwrap();
        let destroy: Destroy = unsafe { cuda.library().function("cuCtxDestroy_v2") }.unwrap();
        let on_a_new_thread = move || {
            let mut other = 0;
            assert_eq!(unsafe { create(&mut other, 0, 0) }, 0);
            exercise(&cuda, other).unwrap();
            assert_eq!(unsafe { destroy(other) }, 0);
        };
        std::thread::spawn(on_a_new_thread).join().unwrap();
    }
}
