//! One operation with its arguments checked, and the NCCL calls that it comes to.

use gpu_alloc::{Access, View, ViewMut};
use gpu_core::Stream;
use gpu_sys::nccl::{Call, DataType, Membership, NcclError, Pattern, Reduction};
use gpu_sys::{Address, RawStream};

use super::{Element, SmallList};
use crate::OperationKind::{self, *};
use crate::ranks::check_rank;
use crate::state::nccl;
use crate::{Communicator, CoreError, Error, Operation, OperationState, Result};

/// It borrows its buffers, and declares their use only when it is submitted.
pub(super) struct Plan<'a> {
    kind: OperationKind,
    membership: Membership,
    data_type: DataType,
    /// The elements of one rank's part.
    count: usize,
    reduction: Option<Reduction<[u8; 8]>>,
    peer: Option<u32>,
    input: Option<View<'a, u8>>,
    output: Option<ViewMut<'a, u8>>,
    /// Whether the output holds the input too.
    in_place: bool,
    /// The communicator's own memory, in place of an output.
    control: Address,
    /// For an uneven all-to-all, the elements for each rank and from each.
    pub(super) counts: Option<[&'a [usize]; 2]>,
}

/// The memory of an operation: for each side that it has, the address and the bytes.
pub(super) struct Sides {
    pub(super) input: Option<(Address, usize)>,
    pub(super) output: Option<(Address, usize)>,
    /// Whether the output holds the input too.
    pub(super) in_place: bool,
}

impl<'a> Plan<'a> {
    #[inline]
    pub(super) fn new<T: Element>(
        kind: OperationKind,
        membership: Membership,
        count: usize,
    ) -> Self {
        const {
            let size = T::TYPE.size();
            assert!(size_of::<T>() == size && align_of::<T>() == size, "not laid out as its TYPE");
        }
        Self {
            kind,
            membership,
            data_type: T::TYPE,
            count,
            reduction: None,
            peer: None,
            input: None,
            output: None,
            in_place: false,
            control: 0,
            counts: None,
        }
    }

    /// For an operation whose buffer of `len` elements holds a part for each rank.
    pub(super) fn divided<T: Element>(
        kind: OperationKind,
        membership: Membership,
        len: usize,
    ) -> Result<Self> {
        if !len.is_multiple_of(membership.size as usize) {
            return Err(Error::Indivisible { operation: kind, len, size: membership.size });
        }
        Ok(Self::new::<T>(kind, membership, len / membership.size as usize))
    }

    #[inline]
    pub(super) fn reducing<T: Element>(self, reduction: Reduction<T>) -> Self {
        let reduction = reduction.map(|factor| {
            let mut bytes = [0; 8];
            bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&factor));
            bytes
        });
        Self { reduction: Some(reduction), ..self }
    }

    pub(super) fn with_peer(self, rank: u32) -> Result<Self> {
        check_rank(rank, self.membership.size).map(|()| Self { peer: Some(rank), ..self })
    }

    /// Adds the input, which must be `parts` parts long.
    #[inline]
    pub(super) fn reading<T: Element>(self, input: View<'a, T>, parts: u32) -> Result<Self> {
        self.expect("the input", self.count.saturating_mul(parts as usize), input.len())?;
        Ok(Self { input: Some(input.cast()?), ..self })
    }

    /// Adds the output, which must be `parts` parts long.
    #[inline]
    pub(super) fn writing<T: Element>(self, output: ViewMut<'a, T>, parts: u32) -> Result<Self> {
        self.expect("the output", self.count.saturating_mul(parts as usize), output.len())?;
        Ok(Self { output: Some(output.cast()?), ..self })
    }

    /// Adds the buffer that is both, and that the count was taken from.
    #[inline]
    pub(super) fn updating<T: Element>(self, data: ViewMut<'a, T>) -> Result<Self> {
        Ok(Self { output: Some(data.cast()?), in_place: true, ..self })
    }

    pub(super) fn on_control_memory(self, control: Address) -> Self {
        Self { control, in_place: true, ..self }
    }

    /// Adds a buffer that the root must have, and that means nothing elsewhere.
    pub(super) fn at_root<V>(
        self,
        buffer: Option<V>,
        add: impl FnOnce(Self, V) -> Result<Self>,
    ) -> Result<Self> {
        match (self.peer == Some(self.membership.rank), buffer) {
            (false, _) => Ok(self),
            (true, Some(buffer)) => add(self, buffer),
            (true, None) => Err(Error::Invalid { reason: "the root must give both buffers" }),
        }
    }

    pub(super) fn uneven<T: Element>(
        self,
        [to, from]: [&'a [usize]; 2],
        output: ViewMut<'a, T>,
    ) -> Result<Self> {
        let Membership { rank, size, .. } = self.membership;
        let sum = |counts: &[usize]| counts.iter().fold(0, |sum: usize, &n| sum.saturating_add(n));
        self.expect("send_counts", size as usize, to.len())?;
        self.expect("receive_counts", size as usize, from.len())?;
        self.expect("the input", sum(to), self.count)?;
        self.expect("the output", sum(from), output.len())?;
        self.expect("the part from itself", to[rank as usize], from[rank as usize])?;
        Ok(Self { counts: Some([to, from]), output: Some(output.cast()?), ..self })
    }

    #[inline]
    fn expect(&self, what: &'static str, expected: usize, found: usize) -> Result<()> {
        if expected == found {
            return Ok(());
        }
        Err(Error::Length { operation: self.kind, what, expected, found })
    }

    /// Checks what depends on the device and the library.
    #[inline]
    pub(super) fn check(&self, comm: &Communicator, stream: &Stream) -> Result<()> {
        let device = comm.device();
        device.expect_same(stream.device(), "communicator")?;
        let buffers = self.input.iter().map(View::device);
        for home in buffers.chain(self.output.iter().map(ViewMut::device)) {
            home.expect_same(device, "buffer")?;
        }
        if self.is_fp8() && self.reduction.is_some() {
            let (needed, found) = (self.data_type.since(), nccl(device)?.nccl_version()?);
            if found < needed {
                return Err(NcclError::NeedsVersion { what: "reducing fp8", needed, found }.into());
            } else if device.properties().compute_capability < (9, 0).into() {
                let feature = "reducing fp8, which needs compute capability 9.0";
                return Err(CoreError::Unsupported { device: device.ordinal(), feature }.into());
            }
        }
        Ok(())
    }

    fn is_fp8(&self) -> bool {
        matches!(self.data_type, DataType::F8E4M3 | DataType::F8E5M2)
    }

    /// Its entry for the log, which gives it its number.
    #[inline]
    pub(super) fn operation(&self) -> Operation {
        Operation {
            number: 0,
            kind: self.kind,
            count: self.count,
            element: self.data_type.name().into(),
            reduction: self.reduction.map(|reduction| reduction.name().into()),
            peer: self.peer,
            state: OperationState::Queued,
        }
    }

    /// Orders `stream` for the buffers, and says where they are. They must be used while `self` lives.
    #[inline]
    pub(super) fn declare(&mut self, stream: &Stream) -> Result<Sides> {
        let input = self.input.as_ref().map(|view| view.read_on(stream)).transpose()?;
        let output = self.output.as_mut().map(|view| view.write_on(stream)).transpose()?;
        let place = |access: Access<'_>| (access.address(), access.bytes());
        Ok(Sides { input: input.map(place), output: output.map(place), in_place: self.in_place })
    }

    /// Whether the input and the output may get other pages.
    pub(super) fn may_be_remapped(&self) -> Result<[bool; 2]> {
        let input = self.input.as_ref().map_or(Ok(false), View::may_be_remapped)?;
        Ok([input, self.output.as_ref().map_or(Ok(false), ViewMut::may_be_remapped)?])
    }

    /// The first addresses of the input and the output, where it has them.
    pub(super) fn addresses(&self) -> [Option<Address>; 2] {
        [self.input.as_ref().map(View::address), self.output.as_ref().map(ViewMut::address)]
    }

    /// Adds the calls.
    #[inline]
    pub(super) fn add_calls(
        &self,
        comm: &Communicator,
        raw: RawStream,
        sides: &Sides,
        calls: &mut SmallList<Call>,
    ) {
        let (input, output) = (sides.input.map(|side| side.0), sides.output.map(|side| side.0));
        // Moving fp8 is moving bytes, which every version and device can do.
        let as_bytes = self.is_fp8() && self.reduction.is_none();
        let data_type = if as_bytes { DataType::U8 } else { self.data_type };
        // NCCL ignores the side that a rank lacks, and gets the other's address for it.
        let output = output.or(input).unwrap_or(self.control);
        self.expand(input.unwrap_or(output), output, |pattern, count, input, output| {
            if count > 0 {
                let comm = comm.raw();
                calls.push(Call { comm, stream: raw, pattern, data_type, count, input, output });
            }
        });
    }

    /// Gather, scatter and all-to-all are sends and receives, which every version has.
    #[inline]
    fn expand(
        &self,
        from: Address,
        to: Address,
        mut add: impl FnMut(Pattern, usize, Address, Address),
    ) {
        let (Membership { rank, size, .. }, count) = (self.membership, self.count);
        let (how, peer) = (self.reduction.unwrap_or(Reduction::Max), self.peer.unwrap_or(rank));
        let bytes = |count: usize| (count * self.data_type.size()) as Address;
        let part = |rank: u32| bytes(count) * Address::from(rank);
        let own = if self.in_place { part(rank) } else { 0 };
        // In place, the root's own part is where it belongs already.
        let moves = |other: &u32| !self.in_place || *other != peer;
        let at_root = (0..size).filter(|_| rank == peer).filter(moves);
        match self.kind {
            AllReduce | Barrier => add(Pattern::AllReduce(how), count, from, to),
            Broadcast => add(Pattern::Broadcast(peer), count, from, to),
            Reduce => add(Pattern::Reduce(how, peer), count, from, to),
            AllGather | Split => add(Pattern::AllGather, count, from + own, to),
            ReduceScatter => add(Pattern::ReduceScatter(how), count, from, to + own),
            Send => add(Pattern::Send(peer), count, from, 0),
            Receive => add(Pattern::Receive(peer), count, 0, to),
            Gather => {
                add(Pattern::Send(peer), count * usize::from(moves(&rank)), from + own, 0);
                at_root.for_each(|other| add(Pattern::Receive(other), count, 0, to + part(other)));
            }
            Scatter => {
                at_root.for_each(|other| add(Pattern::Send(other), count, from + part(other), 0));
                add(Pattern::Receive(peer), count * usize::from(moves(&rank)), 0, to + own);
            }
            AllToAll | AllToAllUneven => {
                let (mut from, mut to) = (from, to);
                for other in 0..size {
                    let counts = self.counts.map(|lists| lists.map(|list| list[other as usize]));
                    let [sent, received] = counts.unwrap_or([count; 2]);
                    add(Pattern::Send(other), sent, from, 0);
                    add(Pattern::Receive(other), received, 0, to);
                    (from, to) = (from + bytes(sent), to + bytes(received));
                }
            }
        }
    }
}
