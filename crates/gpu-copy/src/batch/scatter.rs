//! Queueing many moves: by one kernel, by the driver's batch call, or one by one.

use std::borrow::Cow;

use gpu_core::sys::{RawStream, Status};

use crate::Result;
use crate::queue::{Move, Queue};
use crate::route::Crossing;

/// From here a move within a device is worth a call of its own.
const LARGE: usize = 4 << 20;

/// From here a move takes the link longer than it takes the host to give it to the driver. The copy engines are
/// then as quick as the kernel, and leave the multiprocessors alone.
const LARGE_ON_THE_LINK: usize = 128 << 10;

/// Fewer moves than this are quicker one by one.
const FEW: usize = 3;

impl Queue<'_> {
    /// Queues `moves` in the quickest way that spares other streams' work. `near` is their crossing, if a
    /// kernel could reach them.
    ///
    /// # Safety
    ///
    /// As [`Queue::copy`] for each, and none may be empty or write what another uses.
    pub(crate) unsafe fn scatter(&self, moves: &[Move], near: Option<Crossing>) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe {
            let Some(crossing) = near else { return self.by_driver(moves) };
            let limit = if crossing == Crossing::None { LARGE } else { LARGE_ON_THE_LINK };
            let is_small = |one: &&Move| one.len() < limit;
            let large = Vec::from_iter(moves.iter().filter(|one| !is_small(one)).copied());
            let small = match large.is_empty() {
                true => Cow::Borrowed(moves),
                false => moves.iter().filter(is_small).copied().collect(),
            };
            let launched = small.len() >= FEW && self.gather(&small, crossing)?;
            self.by_driver(if launched { &large } else { moves })
        }
    }

    /// # Safety
    ///
    /// As [`scatter`](Self::scatter).
    pub(super) unsafe fn by_driver(&self, moves: &[Move]) -> Result<()> {
        let (device, stream) = (self.device(), self.stream.raw_internal());
        // The batch call works neither in a capture nor on the legacy stream.
        if moves.len() >= FEW
            && !self.capturing
            && ![RawStream::NULL, RawStream::LEGACY].contains(&stream)
        {
            let (to, from): (Vec<_>, Vec<_>) = moves.iter().map(|one| (one.to, one.from)).unzip();
            let bytes: Vec<_> = moves.iter().map(|one| one.len()).collect();
            // SAFETY: as the caller promises.
            match unsafe {
                device.driver()?.copy_batch(device.ordinal(), &to, &from, &bytes, stream)
            } {
                Err(error) if error.status == Status::NOT_SUPPORTED => {}
                queued => return Ok(queued?),
            }
        }
        // SAFETY: as the caller promises.
        moves.iter().try_for_each(|&one| unsafe { self.copy(one) })
    }
}
