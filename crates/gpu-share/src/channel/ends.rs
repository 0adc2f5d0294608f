//! Sending and receiving.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use gpu_core::internal::{AfterCaptures, lock, not_forked};

use super::block::Stock;
use super::link::{Link, TICK};
use super::opening::Session;
use super::queue::{self, Cursor, Message};
use super::{Arrival, Block};
use crate::{Address, Device, Error, Layout, Process, Result, Stream};

/// One end of a channel, on which two processes pass blocks of the same GPU memory back and forth.
/// Any number of threads may send and receive at once.
///
/// When the other process ends, stops or stalls, the channel fails for good and no stream stays waiting.
/// The drop blocks until the streams that have sent or received are idle, so that all sends arrive.
///
/// ```
/// use gpu_share::{Channel, Result, Stream};
/// use std::time::Duration;
///
/// fn prefill(channel: &Channel, request: u64, stream: &Stream) -> Result<()> {
///     let mut blocks = channel.take("kv", 4)?;
///     for block in &mut blocks {
///         block.view_mut::<f32>()?.fill_bytes(1, stream)?;
///     }
///     channel.send(&mut blocks, request, stream)
/// }
///
/// fn decode(channel: &Channel, stream: &Stream) -> Result<()> {
///     while let Some(mut delivery) = channel.receive(stream, Duration::from_secs(1))? {
///         let keys = gpu_copy::to_vec(&delivery.blocks[0].view::<f32>()?, stream);
///         delivery.arrival.synchronize()?; // only now may `keys` be believed
///         channel.send(&mut delivery.blocks, delivery.tag, stream)?;
///     }
///     Ok(())
/// }
/// ```
pub struct Channel {
    link: Arc<Link>,
    stock: Arc<Stock>,
    peer: Process,
    sent: Mutex<Cursor>,
    received: Mutex<Cursor>,
    /// Last, so that the buffers of the free blocks have been ordered before it waits for their streams.
    _session: AfterCaptures<Session>,
}

/// What one send brought.
#[derive(Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The blocks, in the sender's order. Work on them, on any stream, runs after the sender's.
    pub blocks: Vec<Block>,
    /// The sender's number for them.
    pub tag: u64,
    /// Whether the sender's work has really run.
    pub arrival: Arrival,
}

impl Channel {
    pub(super) fn new(session: Session, stock: Arc<Stock>, peer: Process) -> Self {
        let (sent, received) = (Mutex::new(Cursor::new()), Mutex::new(Cursor::new()));
        let (link, _session) =
            (session.link.clone(), AfterCaptures::new(stock.segment.device(), session));
        Self { link, stock, peer, sent, received, _session }
    }

    /// Its tensors.
    pub fn layout(&self) -> &Layout {
        &self.stock.layout
    }

    /// The device that holds them.
    pub fn device(&self) -> &Device {
        self.stock.segment.device()
    }

    /// The process at the other end.
    pub fn peer(&self) -> &Process {
        &self.peer
    }

    /// Where the tensor called `name` starts in this process, for a kernel that finds blocks by their
    /// [indices](Block::index). This orders nothing and keeps nothing alive. So declare the use of each such
    /// block too, or receive, launch and send on one stream while the channel lives.
    pub fn address(&self, name: &str) -> Result<Address> {
        Ok(self.stock.segment.address() + self.layout().entry(name)?.offset as Address)
    }

    /// Gives the channel's failure, if it has had one. Success also shows that the other process's streams have
    /// touched no block before the work that a send put ahead of them.
    pub fn check(&self) -> Result<()> {
        self.link.check_now()
    }

    /// How many blocks of the tensor called `name` could be taken now.
    pub fn free_blocks(&self, name: &str) -> Result<usize> {
        not_forked()?;
        self.stock.free(name)
    }

    /// Takes `count` of this side's free blocks of the tensor called `name`: those that it began with, and
    /// those that it has received and dropped. They hold what was last written to them.
    pub fn take(&self, name: &str, count: usize) -> Result<Vec<Block>> {
        self.link.check()?;
        self.stock.take(name, count)
    }

    /// Gives `blocks` to the other process, whose work on them runs after all of their uses here, and
    /// after all that `stream` now holds. The host does not wait for either.
    ///
    /// On success `blocks` is empty, and otherwise unchanged. Neither a send nor a receive can be captured,
    /// and a block cannot be sent while a graph uses it.
    pub fn send(&self, blocks: &mut Vec<Block>, tag: u64, stream: &Stream) -> Result<()> {
        self.admit(stream, "a send")?;
        self.link.check()?;
        if blocks.is_empty() {
            return Err(Error::BadSend { why: "there are no blocks" });
        }
        for block in blocks.iter_mut() {
            let is_ours = std::ptr::eq(block.stock.as_ptr(), &*self.stock);
            let foreign = Error::BadSend { why: "a block is of another channel" };
            let buffer = block.buffer.as_mut().filter(|_| is_ours).ok_or(foreign)?;
            if buffer.is_held_by_a_graph()? {
                return Err(Error::InGraph { name: block.entry().name().to_owned() });
            }
            buffer.write_on(stream)?;
        }
        let (_user, device) = (self.stock.segment.used_on(stream), self.device());
        let (outlet, mut sent) = (self.link.ours(), lock(&self.sent));
        let backlog = Error::BadSend { why: "4,096 earlier sends have not run yet" };
        let (signal, count) = sent.free_signal(outlet).ok_or(backlog)?;
        let (raw, address) = (stream.raw_internal(), outlet.address(signal));
        // SAFETY: the signal is pinned, and the session keeps it so until `stream` is idle.
        unsafe { device.driver()?.stream_write_value32(device.ordinal(), raw, address, count) }?;

        let numbers = blocks.iter().map(|block| block.number).collect();
        let message = Message { signal, count, tag, blocks: numbers };
        // Before the post, since the blocks may come back at once.
        self.stock.give_up(&message.blocks);
        sent.post(outlet, &message);
        drop(sent);
        for buffer in blocks.drain(..).filter_map(|mut block| block.buffer.take()) {
            // SAFETY: no graph holds it, and its uses come before the signal, which the next owner waits
            // for. They also come before the end of `stream`, which the segment's drop waits for.
            unsafe { buffer.drop_unordered() };
        }
        Ok(())
    }

    /// Takes the next send, if the other process makes one within `wait`, and has `stream` wait for the
    /// sender's. The host waits only for the other host.
    ///
    /// After a failure it still gives the sends up to the first that had not arrived, and then the error. It
    /// gives none once the other process has given up waiting for this one.
    pub fn receive(&self, stream: &Stream, wait: Duration) -> Result<Option<Delivery>> {
        let start = Instant::now();
        loop {
            self.admit(stream, "a receive")?;
            let user = self.stock.segment.used_on(stream);
            // Asked first, so that a send just before the failure is not missed.
            let (health, mut received) = (self.link.check(), lock(&self.received));
            let next = received.peek(self.link.theirs()).map_err(|error| self.link.fail(error))?;
            if let Some(message) = next {
                let delivery = self.deliver(&message, &user)?;
                received.pass(&message);
                return Ok(Some(delivery));
            }
            let position = received.position;
            drop(received);
            health?;
            let Some(left) = wait.checked_sub(start.elapsed()) else { return Ok(None) };
            queue::wait_past(self.link.theirs(), position, left.min(TICK));
        }
    }

    fn deliver(&self, message: &Message, stream: &Arc<Stream>) -> Result<Delivery> {
        let (&Message { signal, count, tag, ref blocks }, device) = (message, self.device());
        self.stock.admit(blocks).map_err(|error| self.link.fail(error))?;
        let wait = || -> Result<Arrival> {
            let arrival = self.link.expect(signal, count)?;
            let (raw, address) = (stream.raw_internal(), self.link.theirs().address(signal));
            // SAFETY: the signal is pinned, and the session keeps it so until `stream` is idle. The
            // watchdog knows of the wait, and ends it if the sender does not.
            unsafe {
                device.driver()?.stream_wait_value64(device.ordinal(), raw, address, count.into())
            }?;
            Ok(arrival)
        };
        let arrival = wait().inspect_err(|_| self.stock.give_up(blocks))?;
        // SAFETY: the blocks were not held until now, and `stream` waits for the sender's uses.
        let block = |&number| unsafe { self.stock.block(number, None, stream) };
        Ok(Delivery { blocks: blocks.iter().map(block).collect::<Result<_>>()?, tag, arrival })
    }

    fn admit(&self, stream: &Stream, what: &'static str) -> Result<()> {
        not_forked()?;
        self.device().expect_same(stream.device(), "channel")?;
        stream.expect_not_capture(what)?;
        Ok(stream.admit_work(what)?)
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Channel(to {}, on device {})", self.peer, self.device().ordinal())
    }
}
