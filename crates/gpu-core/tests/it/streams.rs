use std::sync::Arc;

use gpu_core::internal::PassiveStream;
use gpu_core::{Device, Error, RawStream, Stream};
use gpu_testkit::{Sim, on_both};

on_both! {
    fn priorities_are_kept_and_clamped(rig) {
        let range = rig.device().stream_priorities()?;
        assert!(range.start() < range.end());
        assert_eq!(rig.device().stream()?.priority()?, 0);
        assert_eq!(rig.device().stream_with_priority(-1)?.priority()?, -1);
        assert_eq!(rig.device().stream_with_priority(-1000)?.priority()?, *range.start());
    }

    fn a_fence_orders_streams_without_blocking(rig) {
        let [first, second] = rig.streams();
        let stall = rig.stall(&first);
        second.wait_for(&first)?;
        assert!(!second.is_idle()?);
        drop(stall);
        second.synchronize()?;
        assert!(second.is_idle()?);
    }

    fn a_borrowed_stream_survives_and_its_owner_is_let_go(rig) {
        let [owned] = rig.streams();
        let owner = Arc::new(());
        // SAFETY: `owned` outlives the borrowed handle.
        let borrowed = unsafe { Stream::from_raw(rig.device(), owned.raw(), owner.clone()) };
        assert!(borrowed.is_borrowed() && !owned.is_borrowed() && borrowed != owned);
        owned.wait_for(&borrowed)?;
        drop(borrowed);
        assert_eq!(Arc::strong_count(&owner), 1);
        owned.synchronize()?;
    }

    fn a_per_thread_stream_keeps_its_order_on_another_thread(rig) {
        let (mine, [follower]) = (rig.device().per_thread_stream(), rig.streams());
        assert_eq!(mine.raw(), RawStream::PER_THREAD);
        let stall = rig.stall(&mine);
        std::thread::scope(|scope| scope.spawn(|| follower.wait_for(&mine)).join().unwrap())?;
        assert!(!follower.is_idle()?);
        drop(stall);
        follower.synchronize()?;
    }

    fn passive_handles_know_when_only_they_are_left(rig) {
        let [stream] = rig.streams();
        let passive = [PassiveStream::new(&stream), PassiveStream::new(&stream)];
        assert!(!passive[0].is_abandoned());
        drop(stream);
        assert!(passive[0].is_abandoned() && passive[1].upgrade().is_idle()?);
    }
}

on_both! { two_gpus:
    fn a_fence_crosses_devices(rig) {
        let (first, second) = (rig.devices()[0].stream()?, rig.devices()[1].stream()?);
        let stall = rig.stall(&first);
        second.wait_for(&first)?;
        assert!(!second.is_idle()?);
        drop(stall);
        second.synchronize()?;
    }
}

#[test]
fn streams_of_two_drivers_do_not_mix() {
    let [first, second] =
        [(); 2].map(|()| Device::with_driver(Sim::new(), 0).unwrap().stream().unwrap());
    assert!(matches!(first.wait_for(&second), Err(Error::WrongDriver { .. })));
}

#[test]
fn a_stream_in_use_never_seems_abandoned_while_passive_handles_come_and_go() {
    let stream = Device::with_driver(Sim::new(), 0).unwrap().stream().unwrap();
    let passive = PassiveStream::new(&stream);
    let churn = || (0..20_000).for_each(|_| drop([(); 32].map(|()| PassiveStream::new(&stream))));
    std::thread::scope(|scope| {
        let churning = scope.spawn(churn);
        while !churning.is_finished() {
            assert!(!passive.is_abandoned());
        }
    });
}
