use std::sync::Arc;

use gpu_context::*;
use gpu_testkit::on_both;

use crate::words::*;

on_both! {
    fn contexts_of_one_device_share_a_heap_and_no_stream(rig) {
        let (first, second) = (Context::new(rig.device())?, Context::new(rig.device())?);
        let _x = first.alloc::<u8>(1000)?;
        assert_eq!(second.memory().usage()?.live, 1000);
        assert_ne!(first.stream(), second.stream());
    }

    fn two_hundred_contexts_leave_no_memory_behind(rig) {
        let once = || Context::new(rig.device())?.with_workspace(4 << 20, |_| Result::<()>::Ok(()));
        once()?;
        let before = rig.device().memory_info()?.free;
        (0..200).try_for_each(|_| once())?;
        // The driver keeps memory of its own, a page at a time.
        let lost = before.saturating_sub(rig.device().memory_info()?.free);
        assert!(lost <= 2 << 20, "{lost} bytes");
    }

    fn what_the_application_supplies_outlives_the_context(rig) {
        let (app, _) = setup(rig)?;
        let (owner, mut theirs) = (Arc::new(()), app.zeroed::<u8>(512)?);
        let address = theirs.write_on(app.stream())?.address();
        let stream = unsafe { Stream::from_raw(rig.device(), app.stream().raw(), owner.clone()) };
        let workspace = unsafe { Buffer::from_raw(address, 512, &stream, owner.clone()) }?;
        let memory = Heap::new(rig.device())?.counted();
        let context = Context::builder(rig.device()).stream(stream).memory(memory.clone());
        let context = context.pinned_memory(Heap::pinned(rig.device())?).workspace(workspace).build()?;

        let mut workspace = context.workspace()?;
        workspace.reserve(100)?.fill_bytes(7, context.stream())?;
        assert_ne!(workspace.reserve(513)?.address(), address);
        workspace.reset()?;
        assert_eq!((workspace.size(), workspace.reserve(512)?.address()), (512, address));
        drop(workspace);
        drop(context);
        assert_eq!(memory.statistics()?.allocations, 1);
        drop(memory);
        assert_eq!((Arc::strong_count(&owner), download(&app, &theirs)?), (1, vec![7; 512]));
    }

    fn overridden_properties_shape_launches_and_leave_the_device_alone(rig) {
        let (_, axpy) = setup(rig)?;
        let context = Context::builder(rig.device()).properties(|small| {
            (small.sm_count, small.max_threads_per_sm, small.max_threads_per_block) = (2, 64, 32);
        });
        let (context, x) = (context.build()?, random(1, 1000));
        assert_eq!(context.shape_for(1000), LaunchShape::new([4, 1, 1], [32, 1, 1]));
        assert!(context.device().properties().sm_count > 2);
        let input = upload(&context, &x)?;
        assert_eq!(download(&context, &axpy.of(&context, 2, &input, &input)?)?, expected(2, &x, &x));
    }

    fn a_context_waits_for_events_and_streams(rig) {
        let [source, by_event, by_stream] = [(); 3].map(|()| Context::new(rig.device()).unwrap());
        let (stall, mut event) = (rig.stall(source.stream()), Event::new());
        source.record(&mut event)?;
        by_event.wait(&event)?;
        by_stream.wait_for(source.stream())?;
        assert!(!by_event.stream().is_idle()? && !by_stream.stream().is_idle()?);
        drop(stall);
        by_event.synchronize()?;
        assert!(event.is_complete()?);
    }
}

on_both! {
    two_gpus:
    fn parts_of_another_device_are_refused(rig) {
        let (other, builder) = (Context::new(&rig.devices()[1])?, || Context::builder(rig.device()));
        for (builder, part) in [
            (builder().stream(other.stream().clone()), "stream"),
            (builder().memory(other.memory().clone()), "allocator"),
            (builder().workspace(other.alloc(1)?), "workspace"),
        ] {
            let built = builder.build();
            assert!(matches!(built, Err(Error::Core(CoreError::WrongDevice { what, .. })) if what == part));
        }
    }
}
