//! The program's own code, run by an allocator, may call that allocator.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpu_alloc::{Buffer, Buffered, Direct, Error, Heap, Memory, Stream};
use gpu_testkit::{Outcome, Rig, Schedule};

use crate::MIB;

#[test]
fn a_retry_callback_under_a_heap_may_drop_that_heaps_buffers() {
    Rig::without_deadlock(Schedule::default(), |rig| {
        let [home, other] = rig.streams();
        let cache = Arc::new(Mutex::new(None::<Buffer<u8>>));
        let evicted = cache.clone();
        let evict = move |_: &_| evicted.lock().unwrap().take().is_some();
        let heap = Heap::over(
            &Direct::device(rig.device())?.limit(8 * MIB).retry_with(Duration::ZERO, evict),
        );
        let mut cached = heap.zeroed::<u8>(6 * MIB, &home)?;
        cached.fill_bytes(1, &other)?;
        *cache.lock().unwrap() = Some(cached);
        let next = heap.zeroed::<u8>(6 * MIB, &home)?;
        assert_eq!(heap.usage()?.live, next.bytes());
        Ok(())
    });
}

#[test]
fn a_retry_callback_that_would_grow_the_heap_above_it_gets_an_error() {
    Rig::without_deadlock(Schedule::default(), |rig| {
        let ([stream], above) = (rig.streams(), Arc::new(Mutex::new(None::<Heap>)));
        let (found, inner, (answer, inbox)) = (above.clone(), stream.clone(), channel());
        let allocate = move |_: &_| {
            let heap = found.lock().unwrap().take();
            heap.iter().for_each(|heap| answer.send(heap.alloc::<u8>(1, &inner).err()).unwrap());
            false
        };
        let upstream = Direct::device(rig.device())?.limit(8 * MIB);
        let heap = Heap::over(&upstream.retry_with(Duration::ZERO, allocate));
        *above.lock().unwrap() = Some(heap.clone());
        assert!(heap.alloc::<u8>(9 * MIB, &stream).unwrap_err().is_out_of_memory());
        assert!(matches!(inbox.try_recv()?, Some(Error::WouldDeadlock { .. })));
        assert_eq!(heap.alloc::<u8>(1, &stream)?.len(), 1);
        Ok(())
    });
}

#[test]
fn a_borrowed_streams_owner_may_hold_buffers() {
    fn scenario(rig: &Rig, memory: &Memory) -> Outcome {
        let [theirs, home, other] = rig.streams();
        let mut held = memory.zeroed::<u8>(64, &home)?;
        held.fill_bytes(1, &other)?;
        // SAFETY: the owner holds the stream.
        let borrowed = unsafe { Stream::from_raw(rig.device(), theirs.raw(), (held, theirs)) };
        memory.zeroed::<u8>(MIB, &borrowed)?;
        drop(borrowed);
        memory.zeroed::<u8>(MIB, &home)?;
        memory.trim()?;
        assert_eq!(memory.usage()?.live, 0);
        Ok(())
    }
    Rig::without_deadlock(Schedule::default(), |rig| scenario(rig, &*Heap::new(rig.device())?));
    Rig::without_deadlock(Schedule::default(), |rig| {
        scenario(rig, &Buffered::new(&*Direct::device(rig.device())?))
    });
}

#[test]
fn a_trim_may_make_the_upstream_drop_a_buffer_of_the_heap() {
    Rig::without_deadlock(Schedule::default(), |rig| {
        let [theirs, home, other] = rig.streams();
        let cache = Buffered::with_cap(&*Direct::device(rig.device())?, 8 * MIB);
        let heap = Heap::over(&cache);
        let mut held = heap.zeroed::<u8>(64, &home)?;
        held.fill_bytes(1, &other)?;
        heap.zeroed::<u8>(6 * MIB, &home)?;
        // SAFETY: the owner holds the stream.
        let borrowed = unsafe { Stream::from_raw(rig.device(), theirs.raw(), (held, theirs)) };
        cache.zeroed::<u8>(7 * MIB, &borrowed)?;
        drop(borrowed);
        heap.trim()?;
        assert_eq!(heap.usage()?.live, 0);
        Ok(())
    });
}

#[test]
fn a_logged_free_may_make_the_upstream_drop_a_logged_buffer() {
    Rig::without_deadlock(Schedule::default(), |rig| {
        let ([theirs, home], file) = (rig.streams(), tempfile::NamedTempFile::new()?);
        let cache = Buffered::with_cap(&*Direct::device(rig.device())?, 8 * MIB);
        let logged = cache.logged(file.path())?;
        let (held, last) = (logged.zeroed::<u8>(64, &home)?, logged.zeroed::<u8>(6 * MIB, &home)?);
        // SAFETY: the owner holds the stream.
        let borrowed = unsafe { Stream::from_raw(rig.device(), theirs.raw(), (held, theirs)) };
        cache.zeroed::<u8>(7 * MIB, &borrowed)?;
        drop((borrowed, last));
        logged.flush()?;
        assert_eq!(std::fs::read_to_string(file.path())?.matches(",free,").count(), 2);
        Ok(())
    });
}

#[test]
fn a_replay_may_drop_the_owner_of_a_buffer_that_it_uses() {
    Rig::without_deadlock(Schedule::default(), |rig| {
        let ([theirs, stream], heap) = (rig.streams(), Heap::new(rig.device())?);
        let (mut written, read) = (heap.zeroed::<u8>(8, &stream)?, heap.zeroed::<u8>(8, &stream)?);
        let (graph, ()) = stream.capture(|stream| {
            read.read_on(stream)?;
            written.fill_bytes(1, stream)
        })?;
        // SAFETY: the owner holds the stream.
        let borrowed = unsafe { Stream::from_raw(rig.device(), theirs.raw(), (read, theirs)) };
        written.read_on(&borrowed)?;
        drop(borrowed);
        // This ends the borrow, and leaves the stream among the readers for the replay to strike off.
        let (second, ()) = stream.capture(|stream| written.fill_bytes(0, stream))?;
        graph.replay()?;
        drop((graph, second, written));
        assert_eq!(heap.usage()?.live, 0);
        Ok(())
    });
}
