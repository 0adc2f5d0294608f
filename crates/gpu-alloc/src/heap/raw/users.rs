//! Raw blocks that streams other than their own have used.

use std::hash::BuildHasher;

use gpu_core::sys::{Address, RawStream};
use gpu_core::{Device, Error, Result, Stream};

use super::{RawHeap, canonical};
use crate::heap::depot::{Depot, Mark, Users};
use crate::heap::lane::User;

impl RawHeap {
    /// Says that `stream`, of any device, uses the block too, so that after its free it is not reused
    /// until the work queued by then has run.
    ///
    /// If `stream` is attached or a default stream, the block waits for that stream alone. Any other
    /// may have been destroyed by then, so the block waits for every device that the process uses.
    pub fn record_stream(&self, address: Address, stream: RawStream) -> Result<()> {
        self.record(address, User { stream: canonical(stream), device: None })
    }

    /// As [`record_stream`](Self::record_stream), and the block waits for `stream` alone, as with
    /// PyTorch's allocator.
    ///
    /// # Safety
    ///
    /// `stream` must be a stream of some device's primary context, and live until the block is freed.
    pub unsafe fn record_live_stream(&self, address: Address, stream: RawStream) -> Result<()> {
        let (stream, own) = (canonical(stream), &self.heap.device);
        let device = match self.among_others {
            // SAFETY: the caller vouches for the stream.
            true => unsafe { own.driver()?.stream_device(own.ordinal(), stream) }.ok(),
            false => Some(own.ordinal()),
        };
        self.record(address, User { stream, device })
    }

    fn record(&self, address: Address, user: User) -> Result<()> {
        if self.record_for_graph(address)? {
            return Ok(());
        }
        let ambiguous = user.stream == RawStream::PER_THREAD
            || user.stream == RawStream::LEGACY && self.among_others;
        let depot = &self.heap.lock()?.depot;
        let found = depot.lanes().find_map(|index| {
            self.heap.lanes.with(index, |lane| {
                let other = ambiguous || lane.raw.stream.0 != user.stream;
                lane.raw.get_mut(address)?.shared |= other;
                if other {
                    let users = lane.raw.users.entry(address).or_default();
                    users.extend((!users.contains(&user)).then_some(user));
                }
                Some(())
            })
        });
        found.ok_or(Error::WrongAllocator { address })
    }
}

/// What must be waited for before a block may be used again, and a key for that set of streams.
///
/// An event is recorded on each user that is sure to be live. For any other, and after any failure,
/// the block waits for an event of every device in use.
pub(super) fn mark(depot: &mut Depot, device: &Device, mut streams: Vec<User>) -> (Users, u64) {
    streams.sort_unstable();
    let mut users = Users::default();
    for &user in &streams {
        match marks_of(depot, device, user) {
            Ok(Some(marks)) => users.marks.extend(marks),
            Ok(None) | Err(_) => users.unknown = true,
        }
    }
    let key = foldhash::fast::FixedState::default().hash_one((&streams, users.unknown));
    (users, key)
}

fn marks_of(depot: &mut Depot, device: &Device, user: User) -> Result<Option<Vec<Mark>>> {
    let streams = match user {
        // A default handle does not say which device's it is. The legacy stream waits for every
        // thread's own default stream.
        User { stream: RawStream::LEGACY | RawStream::PER_THREAD, .. } => {
            depot.other_devices()?.iter().chain([device]).map(Device::default_stream).collect()
        }
        User { stream, device: Some(ordinal) } => {
            let others =
                if ordinal == device.ordinal() { Vec::new() } else { depot.other_devices()? };
            let Some(owner) =
                others.iter().chain([device]).find(|owner| owner.ordinal() == ordinal)
            else {
                return Ok(None);
            };
            // SAFETY: the caller of `record_live_stream` promised that it lives until this free.
            vec![unsafe { Stream::from_raw(owner, stream, ()) }]
        }
        User { stream, device: None } => match depot.attached(stream) {
            Some(stream) => vec![stream],
            None => return Ok(None),
        },
    };
    // Nothing says what another library has queued there, and it is often a collective.
    streams.iter().filter(|_| user.device.is_some()).for_each(Stream::set_may_block);
    streams.iter().map(|stream| depot.mark_stream(stream)).collect()
}
