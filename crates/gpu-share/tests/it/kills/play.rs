//! What the two sides do until one of them is killed: share weights, and bounce a block for ever.

use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use gpu_share::{Block, Channel, Endpoint, Error, Layout, Result, Stream, Tensors};
use gpu_testkit::Rig;

use crate::world::{fill, read};

const WEIGHT: u8 = 0x5A;
const POLL: Duration = Duration::from_millis(1);

/// How far the survivors got.
#[derive(Debug, Default)]
pub(super) struct Tally {
    /// Rounds that ended before there was a channel.
    pub(super) early: usize,
    pub(super) arrived: usize,
    /// Receives whose stream had to be let go.
    pub(super) lost: usize,
}

pub(super) struct Side<'a> {
    pub(super) rig: &'a Rig,
    pub(super) stream: &'a Stream,
    pub(super) folder: &'a Path,
    pub(super) timeout: Duration,
    /// The size of the weights, and of the channel's memory.
    pub(super) bytes: usize,
    /// Set once the other side has been killed or stopped, since a listener cannot know.
    pub(super) alone: &'a AtomicBool,
}

impl Side<'_> {
    /// Gives the error that ended it. The weights must be right even after that.
    pub(super) fn play(&self, owns: bool, tally: &mut Tally) -> Error {
        tally.early += 1;
        let Err(error) = if owns { self.own(tally) } else { self.attach(tally) };
        error
    }

    fn own(&self, tally: &mut Tally) -> Result<Infallible> {
        let (mut listener, device) = (self.endpoint("blocks")?.listen()?, self.stream.device());
        let mut draft = Layout::new().add::<u8>("weight", &[self.bytes])?.allocate(device)?;
        draft.view_mut::<u8>("weight")?.fill_bytes(WEIGHT, self.stream)?;
        let published = draft.publish(self.endpoint("weights")?.listen()?)?;
        let layout = Layout::new().add_blocks::<u8>("kv", 128, &[self.bytes / 128])?.clone();
        let accept = || unsafe { listener.accept(&layout, device, POLL) }?.ok_or(Error::PeerGone);
        let ended = self.retry(accept).and_then(|channel| {
            self.pass(&channel, &mut channel.take("kv", 1)?, 1)?;
            self.bounce(&channel, tally)
        });
        self.check(&published).and(ended)
    }

    fn attach(&self, tally: &mut Tally) -> Result<Infallible> {
        let devices = [self.stream.device().clone()];
        let attached = self.retry(|| unsafe { self.endpoint("weights")?.attach(&devices) })?;
        let channel = unsafe { self.endpoint("blocks")?.connect(&devices) };
        let ended = channel.and_then(|channel| self.bounce(&channel, tally));
        self.check(&attached).and(ended)
    }

    fn bounce(&self, channel: &Channel, tally: &mut Tally) -> Result<Infallible> {
        tally.early -= 1;
        loop {
            let Some(mut delivery) = channel.receive(self.stream, POLL)? else {
                // A simulated process learns of its own death only from a driver call.
                self.stream.is_idle()?;
                continue;
            };
            let found = read(&delivery.blocks[0], self.stream)?;
            delivery.arrival.synchronize().inspect_err(|_| tally.lost += 1)?;
            assert!(found == vec![delivery.tag as u8; found.len()], "wrong bytes have arrived");
            tally.arrived += 1;
            self.pass(channel, &mut delivery.blocks, delivery.tag + 1)?;
        }
    }

    /// The delay makes a kill likely to fall between a send and the work before it.
    fn pass(&self, channel: &Channel, blocks: &mut Vec<Block>, tag: u64) -> Result<()> {
        self.rig.delay_for(self.stream, POLL);
        fill(blocks, tag as u8, self.stream)?;
        channel.send(blocks, tag, self.stream)
    }

    fn check(&self, weights: &Tensors) -> Result<()> {
        let found = gpu_copy::to_vec(&weights.bytes("weight")?, self.stream);
        let found = found.map_err(gpu_share::CoreError::from)?;
        assert!(found.chunks(4096).all(|part| part == [WEIGHT; 4096]), "the weights are wrong");
        Ok(())
    }

    fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        loop {
            match attempt() {
                Err(_) if !self.alone.load(SeqCst) => std::thread::sleep(POLL / 4),
                outcome => return outcome,
            }
        }
    }

    fn endpoint(&self, name: &str) -> Result<Endpoint> {
        Ok(Endpoint::new(self.folder.join(name))?.timeout(self.timeout))
    }
}
