use gpu_context::*;
use gpu_testkit::on_both;

use crate::words::*;

on_both! {
    fn it_grows_without_waiting_and_never_shrinks_unasked(rig) {
        let (context, _) = setup(rig)?;
        drop(context.zeroed::<u8>(8 << 20)?);
        let (stall, mut workspace) = (rig.stall(context.stream()), context.workspace()?);
        for (asked, size) in [(0, 0), (1, 256), (3 << 20, 3 << 20), (1000, 3 << 20), (4 << 20, 4 << 20)] {
            let mut scratch = workspace.reserve(asked)?;
            scratch.fill_bytes(1, context.stream())?;
            assert_eq!((scratch.len(), scratch.address() % 256), (size, 0));
            assert_eq!((workspace.size(), context.memory().usage()?.live), (size, size));
        }
        workspace.reset()?;
        assert_eq!((workspace.size(), context.memory().usage()?.live), (0, 0));
        assert!(!context.stream().is_idle()?);
        drop(stall);
    }

    fn a_failed_growth_a_panic_and_re_entry_leave_it_usable(rig) {
        let memory = Heap::new(rig.device())?.limit(8 << 20);
        let context = Context::builder(rig.device()).memory(memory).build()?;
        let size = |bytes| context.with_workspace(bytes, |scratch| Result::<_>::Ok(scratch.len()));
        assert_eq!(size(6 << 20)?, 6 << 20);
        assert!(size(9 << 20).is_err_and(|error| error.is_out_of_memory()));
        assert!(matches!(size(usize::MAX), Err(Error::Core(CoreError::SizeOverflow { .. }))));
        assert!(matches!(context.with_workspace(1, |_| size(1)), Err(Error::Reentered { what: "workspace" })));
        let panics = || context.with_workspace::<(), Error>(1, |_| panic!("on purpose"));
        assert!(std::thread::scope(|scope| scope.spawn(panics).join()).is_err());
        assert_eq!(size(7 << 20)?, 7 << 20);
    }

    fn a_one_off_waits_and_gives_its_memory_back(rig) {
        let context = Context::builder(rig.device()).memory(Heap::new(rig.device())?).build()?;
        for (source, held) in [(OneOff::Direct, 0), (OneOff::Cached, 32 << 20)] {
            context.with_one_off_workspace(32 << 20, source, |mut scratch| {
                Result::<()>::Ok(scratch.fill_bytes(1, context.stream())?)
            })?;
            let usage = context.memory().usage()?;
            assert_eq!((context.stream().is_idle()?, usage.live, usage.held), (true, 0, held));
        }
        let failed = context.with_one_off_workspace::<(), _>(1, OneOff::Cached, |_| Err(Error::WrongPool));
        assert!(matches!(failed, Err(Error::WrongPool)));
        assert_eq!((context.workspace()?.size(), context.memory().usage()?.live), (0, 0));
    }

    fn eight_threads_growing_one_workspace_stay_correct(rig) {
        let (context, axpy) = setup(rig)?;
        let (rounds, step) = if rig.sim().is_some() { (6, 50) } else { (60, 1500) };
        let work = |thread: usize| -> Result<()> {
            let mut results = Vec::new();
            for round in 0..rounds {
                let x = random((thread * 100 + round) as u64, 1 + (round * 8 + thread) * step / 8);
                let (input, mut out) = (upload(&context, &x)?, context.alloc::<u32>(x.len())?);
                context.with_workspace(input.bytes(), |scratch| {
                    let mut scratch = scratch.cast::<u32>()?;
                    axpy.to(&context, &mut scratch, 2, &input, &input)?;
                    std::thread::yield_now();
                    axpy.to(&context, &mut out, 2, &scratch, &input)
                })?;
                results.push((out, expected(6, &x, &x)));
            }
            for (out, expected) in results {
                assert!(download(&context, &out)? == expected);
            }
            Ok(())
        };
        std::thread::scope(|scope| (0..8).for_each(|thread| _ = scope.spawn(move || work(thread).unwrap())));
    }
}
