//! Keeping buffers that NCCL would register wrongly out of a graph's calls.
//!
//! NCCL registers every buffer of a captured operation, unasked. Before 2.29 it cannot handle one that
//! lies on several mappings, as a heap's may. Up to 2.27 a peer gets only the first mapping, and runs
//! off its end. In 2.28 that rank skips a step in which the others then wait for it, past any abort.
//!
//! No version knows of a region's sleep or a growable buffer's release, after which its peers would go on
//! using the old pages.
//!
//! So the graph copies such a buffer to a plain allocation, runs the operation there, and copies the
//! result back. The allocation comes from the graph's pool, where later operations reuse it.

use gpu_alloc::{Buffer, Direct};
use gpu_core::Stream;
use gpu_sys::{Address, Version};

use super::plan::Sides;
use crate::Result;
use crate::state::{RankState, allocation_at, nccl};

/// An allocation that stands in for a buffer.
pub(super) struct Staged {
    stand_in: Buffer<u8>,
    /// Where the result belongs, if it is an output.
    result: Option<Address>,
}

/// Whether this NCCL registers captured buffers, and if so whether it handles one on several mappings.
fn registration(state: &RankState) -> Result<Option<bool>> {
    let nccl = nccl(&state.identity.device)?;
    let (version, is_off) = (nccl.nccl_version()?, |name| nccl.nccl_variable(name) == Some(0));
    let registers = version >= Version::new(2, 19) && !is_off("NCCL_GRAPH_REGISTER");
    let handles_several = version >= Version::new(2, 29) && !is_off("NCCL_MULTI_SEGMENT_REGISTER");
    Ok((registers && state.identity.membership.size > 1).then_some(handles_several))
}

/// Replaces each of the `sides` that needs it. `may_be_remapped` says which may get other pages. `stream` is a
/// capture's, and is ordered for them.
#[cold]
pub(super) fn stage(
    state: &RankState,
    sides: &mut Sides,
    may_be_remapped: [bool; 2],
    stream: &Stream,
) -> Result<Vec<Staged>> {
    let (device, mut staged) = (&state.identity.device, Vec::new());
    let Some(handles_several) = registration(state)? else { return Ok(staged) };
    for (side, is_output) in [(&mut sides.input, false), (&mut sides.output, true)] {
        let Some((address, bytes)) = side.as_mut().filter(|side| side.1 > 0) else { continue };
        let end = *address + *bytes as Address;
        let is_safe = !may_be_remapped[usize::from(is_output)]
            && (handles_several
                || allocation_at(device, *address)?
                    .is_none_or(|first| end <= first.start + first.bytes as Address));
        if is_safe {
            continue;
        }
        let plain = Direct::device(device)?;
        let mut stand_in = state.staging.get_or_init(|| plain).alloc::<u8>(*bytes, stream)?;
        let to = stand_in.write_on(stream)?.address();
        if !is_output || sides.in_place {
            // SAFETY: the stream is ordered for both buffers, and the graph keeps them alive.
            unsafe { copy(to, *address, *bytes, stream) }?;
        }
        staged.push(Staged { stand_in, result: is_output.then_some(*address) });
        *address = to;
    }
    Ok(staged)
}

impl Staged {
    /// Copies a result to where it belongs.
    ///
    /// # Safety
    ///
    /// `stream` must be the one that it was staged on, and the operation's borrows must still hold.
    #[cold]
    pub(super) unsafe fn deliver(&self, stream: &Stream) -> Result<()> {
        let (from, bytes) = (self.stand_in.address(), self.stand_in.bytes());
        // SAFETY: the stream is ordered for both buffers, and the graph keeps them alive.
        self.result.map_or(Ok(()), |to| unsafe { copy(to, from, bytes, stream) })
    }
}

/// # Safety
///
/// As for [`gpu_sys::Driver::copy`].
unsafe fn copy(to: Address, from: Address, bytes: usize, stream: &Stream) -> Result<()> {
    let device = stream.device();
    // SAFETY: the caller vouches for the memory.
    Ok(unsafe { device.driver()?.copy(device.ordinal(), to, from, bytes, stream.raw_internal()) }?)
}
