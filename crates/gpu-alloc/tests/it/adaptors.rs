use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpu_alloc::{Buffered, Direct, Error, Heap};
use gpu_testkit::on_both;

use crate::MIB;

on_both! {
    fn a_limit_says_what_it_is_and_how_to_raise_it(rig) {
        let (memory, [stream]) = (Heap::new(rig.device())?.limit(8 * MIB).limit(64 * MIB), rig.streams());
        let live = memory.alloc::<u8>(5 * MIB, &stream)?;
        let message = memory.alloc::<u8>(3 * MIB + 1, &stream).unwrap_err().to_string();
        let start = "out of device memory on device 0: 3.00 MiB requested, 5.00 MiB live, 1.00 MiB cached, 0 B pending, ";
        let end = " free on the device; the limit of 8.00 MiB is the cause: raise the size given to `limit`";
        assert!(message.starts_with(start) && message.ends_with(end), "{message}");
        drop((memory.alloc::<u8>(3 * MIB, &stream)?, live));
        memory.alloc::<u8>(8 * MIB, &stream)?;
    }

    fn a_limit_bounds_what_a_cache_holds_and_may_be_under_a_page(rig) {
        let [stream] = rig.streams();
        let memory = Buffered::new(&*Direct::device(rig.device())?).limit(4 * MIB);
        for bytes in [3 * MIB, MIB, MIB / 4, 4 * MIB] {
            memory.alloc::<u8>(bytes, &stream)?;
            assert!(memory.usage()?.held <= 4 * MIB);
        }
        let tiny = Heap::new(rig.device())?.limit(1000);
        let _all = tiny.alloc::<u8>(1000, &stream)?;
        assert!(tiny.alloc::<u8>(1, &stream).unwrap_err().is_out_of_memory());
    }

    fn statistics_keep_peaks(rig) {
        let (memory, [stream]) = (Heap::new(rig.device())?.limit(16 * MIB).counted(), rig.streams());
        let _kept = memory.alloc::<u8>(MIB, &stream)?;
        drop(memory.alloc::<u8>(8 * MIB, &stream)?);
        assert!(memory.alloc::<u8>(16 * MIB, &stream).is_err());
        memory.trim()?;
        let all = memory.statistics()?;
        assert_eq!((all.live, all.peak_live, all.peak_held), (MIB, 9 * MIB, 10 * MIB));
        assert_eq!((all.allocations, all.frees, all.failures, all.held), (2, 1, 1, 2 * MIB));
        memory.reset_peaks()?;
        assert_eq!((memory.statistics()?.peak_live, memory.statistics()?.peak_held), (MIB, 2 * MIB));
    }

    fn a_callback_makes_room(rig) {
        let (limited, [stream]) = (Heap::new(rig.device())?.limit(4 * MIB), rig.streams());
        let cache = Arc::new(Mutex::new(Vec::from_iter((0..4).map(|_| limited.alloc::<u8>(MIB, &stream).unwrap()))));
        let evictable = cache.clone();
        let memory = limited.retry_with(Duration::from_secs(60), move |_| evictable.lock().unwrap().pop().is_some());
        let _three = memory.alloc::<u8>(3 * MIB, &stream)?;
        assert_eq!(cache.lock().unwrap().len(), 1);
        assert!(memory.alloc::<u8>(2 * MIB, &stream).unwrap_err().is_out_of_memory());
    }

    fn a_retry_ends_at_its_deadline_or_at_another_threads_free(rig) {
        let (limited, [stream]) = (Heap::new(rig.device())?.limit(MIB), rig.streams());
        let (all, start, timeout) = (limited.alloc::<u8>(MIB, &stream)?, Instant::now(), Duration::from_millis(20));
        assert!(limited.retry(timeout).alloc::<u8>(1, &stream).unwrap_err().is_out_of_memory());
        assert!(start.elapsed() >= timeout);

        let (failed, failure) = channel();
        let freeing = std::thread::spawn(move || failure.recv().map(|()| drop(all)));
        limited.retry_with(Duration::MAX, move |_| (failed.send(()), true).1).alloc::<u8>(1, &stream)?;
        freeing.join().unwrap()?;
    }

    fn a_log_is_in_rmms_format(rig) {
        let (file, [stream]) = (tempfile::NamedTempFile::new()?, rig.streams());
        let memory = Heap::new(rig.device())?.limit(MIB).logged(file.path())?;
        let address = memory.alloc::<u32>(25, &stream)?.address();
        assert!(memory.alloc::<u8>(2 * MIB, &stream).is_err());
        memory.flush()?;
        let (text, raw) = (std::fs::read_to_string(file.path())?, stream.raw().0);
        let rows: Vec<Vec<_>> = text.lines().map(|line| line.splitn(3, ',').collect()).collect();
        assert_eq!(rows[0], ["Thread", "Time", "Action,Pointer,Size,Stream"]);
        let expected = [
            format!("allocate,{address:#x},100,{raw:#x}"),
            format!("free,{address:#x},100,{raw:#x}"),
            format!("allocate failure,(nil),2097152,{raw:#x}"),
        ];
        assert_eq!(Vec::from_iter(rows[1..].iter().map(|row| row[2])), expected);
        assert_eq!(rows[1][1].replace(|c: char| c.is_ascii_digit(), "0"), "00:00:00.000000");
        assert!(matches!(memory.logged(file.path().join("below")), Err(Error::Io { .. })));
    }

    fn leaks_are_listed_with_their_call_sites(rig) {
        let (memory, [stream]) = (Heap::new(rig.device())?.tracked(), rig.streams());
        drop(memory.alloc::<u8>(1, &stream)?);
        let kept = memory.zeroed::<u8>(2048, &stream)?;
        let [leak] = memory.live_blocks()?[..] else { panic!("one block is live") };
        assert_eq!((leak.address, leak.bytes), (kept.address(), 2048));
        assert!(leak.to_string().starts_with("2.00 KiB at 0x") && leak.site.file() == file!());
    }
}

#[test]
fn a_log_of_threads_never_reuses_an_address_before_its_free() {
    gpu_testkit::Rig::on_sim(gpu_testkit::Sim::builder().call_sites(false), |rig| {
        let ([stream], file) = (rig.streams(), tempfile::NamedTempFile::new()?);
        let logged = Heap::new(rig.device())?.logged(file.path())?;
        let churn = || (0..2000).for_each(|_| drop(logged.alloc::<u8>(256, &stream).unwrap()));
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(churn)));
        logged.flush()?;
        let (text, mut live) =
            (std::fs::read_to_string(file.path())?, std::collections::HashSet::new());
        for row in text.lines().skip(1).map(|line| Vec::from_iter(line.split(','))) {
            assert!(
                if row[2] == "free" { live.remove(row[3]) } else { live.insert(row[3]) },
                "{row:?}"
            );
        }
        assert_eq!((live.len(), text.lines().count()), (0, 16_001));
        Ok(())
    });
}
