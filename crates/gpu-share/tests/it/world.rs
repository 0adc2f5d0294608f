//! Two sides with a name between them.

use std::thread;
use std::time::{Duration, Instant};

use gpu_share::{
    Attached, Block, Channel, Delivery, Device, Endpoint, Layout, Published, Result, Stream,
};
use gpu_testkit::{Builder, Outcome, Rig, Sim};
use tempfile::TempDir;

/// Long enough for a loaded machine. It only keeps a failing test from hanging.
pub(crate) const LONG: Duration = Duration::from_secs(20);
pub(crate) const BLOCKS: usize = 8;
pub(crate) const BLOCK: usize = 1000;
pub(crate) const WEIGHT: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

/// Makes `NAME::sim`, with two simulated processes, and the ignored `NAME::cuda`.
macro_rules! on_both {
    ($($(#[$meta:meta])* fn $name:ident($world:ident) $body:block)*) => {$(
        $(#[$meta])*
        fn $name($world: &$crate::world::World<'_>) -> gpu_testkit::Outcome {
            $body
            Ok(())
        }

        mod $name {
            #[test]
            fn sim() {
                $crate::world::on_sim(super::$name);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn cuda() {
                gpu_testkit::Rig::on_cuda(1, |rig| super::$name(&$crate::world::World::new(rig)));
            }
        }
    )*};
}

pub(crate) fn two_processes() -> Builder<'static> {
    Sim::builder().processes(2).call_sites(false).patience(2 * LONG)
}

/// Afterwards, a process that has not been killed must find all of the device's memory free.
#[track_caller]
pub(crate) fn on_sim(test: impl FnOnce(&World<'_>) -> Outcome) {
    Rig::on_sim(two_processes(), |rig| {
        test(&World::new(rig))?;
        until(|| rig.devices().iter().flat_map(Device::memory_info).all(|it| it.free == it.total));
        Ok(())
    });
}

pub(crate) struct World<'a> {
    pub(crate) rig: &'a Rig,
    pub(crate) folder: TempDir,
    pub(crate) endpoint: Endpoint,
    /// A stream of the side that listens, and one of the side that calls.
    pub(crate) first: Stream,
    pub(crate) second: Stream,
}

impl<'a> World<'a> {
    pub(crate) fn new(rig: &'a Rig) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let endpoint = Endpoint::new(folder.path().join("name")).unwrap().timeout(LONG);
        let second = if rig.sim().is_some() { rig.devices().last().unwrap() } else { rig.device() };
        let [first, second] = [rig.device(), second].map(|device| device.stream().unwrap());
        Self { rig, folder, endpoint, first, second }
    }

    /// Publishes [`WEIGHT`] as "weight", and four zeros as "bias".
    pub(crate) fn publish_on(
        &self,
        endpoint: &Endpoint,
    ) -> Result<Published, gpu_share::CoreError> {
        let mut layout = Layout::new();
        layout.add::<f32>("weight", &[2, 3])?.add::<i64>("bias", &[4])?;
        let mut draft = layout.allocate(self.first.device())?;
        gpu_copy::copy(&WEIGHT, &mut draft.view_mut::<f32>("weight")?, &self.first)?;
        Ok(draft.publish(endpoint.listen()?)?)
    }

    pub(crate) fn publish(&self) -> Result<Published, gpu_share::CoreError> {
        self.publish_on(&self.endpoint)
    }

    pub(crate) fn attach(&self) -> Result<Attached> {
        unsafe { self.endpoint.attach(&[self.second.device().clone()]) }
    }

    pub(crate) fn channel(&self) -> Result<(Channel, Channel)> {
        self.channel_with(LONG, LONG)
    }

    /// A channel of the blocks "kv" and the buffer "whole", with each side's timeout.
    pub(crate) fn channel_with(
        &self,
        first: Duration,
        second: Duration,
    ) -> Result<(Channel, Channel)> {
        let mut layout = Layout::new();
        layout.add_blocks::<u8>("kv", BLOCKS, &[BLOCK])?.add::<f32>("whole", &[6])?;
        let mut listener = self.endpoint.clone().timeout(first).listen()?;
        let (caller, devices) =
            (self.endpoint.clone().timeout(second), [self.second.device().clone()]);
        thread::scope(|scope| {
            let calling = scope.spawn(|| unsafe { caller.connect(&devices) });
            let mut accepted = Ok(None);
            while matches!(accepted, Ok(None)) && !calling.is_finished() {
                accepted = unsafe { listener.accept(&layout, self.first.device(), LONG / 200) };
            }
            let (accepted, called) = (accepted?, calling.join().unwrap()?);
            Ok((accepted.unwrap(), called))
        })
    }
}

/// Sends `count` blocks that are full of `value`, with that as the tag.
pub(crate) fn send(channel: &Channel, count: usize, value: u8, stream: &Stream) -> Result<()> {
    let mut blocks = channel.take("kv", count)?;
    fill(&mut blocks, value, stream)?;
    channel.send(&mut blocks, value.into(), stream)
}

pub(crate) fn fill(blocks: &mut [Block], value: u8, stream: &Stream) -> Result<()> {
    blocks.iter_mut().try_for_each(|block| Ok(block.bytes_mut()?.fill_bytes(value, stream)?))
}

pub(crate) fn receive(channel: &Channel, stream: &Stream) -> Result<Delivery> {
    channel.receive(stream, LONG).map(Option::unwrap)
}

pub(crate) fn read(block: &Block, stream: &Stream) -> Result<Vec<u8>, gpu_share::CoreError> {
    Ok(gpu_copy::to_vec(&block.bytes()?, stream)?)
}

#[track_caller]
pub(crate) fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "it did not come true");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Fails unless the result is an error of this pattern.
macro_rules! fails {
    ($result:expr, $pattern:pat) => {
        match $result {
            Err($pattern) => {}
            other => panic!("{other:?}"),
        }
    };
}
