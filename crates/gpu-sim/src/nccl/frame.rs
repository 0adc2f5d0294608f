//! What surrounds every NCCL call: faults, checks of its arguments, and the launch of a group.

use gpu_sys::nccl::{self, NcclError, NcclResult, NcclStatus, Progress, RawComm};
use gpu_sys::{Status, Version};

use super::exchange::other_rank;
use super::fabric::Answer;
use crate::Sim;
use crate::call::Call;
use crate::engine::Locked;
use crate::state::State;

pub(super) fn require(condition: bool, otherwise: NcclStatus) -> Answer<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}

pub(super) fn cuda_error(_: Status) -> NcclStatus {
    NcclStatus::CUDA_ERROR
}

impl Sim {
    /// Takes a rank away, as if its process had been killed. Operations that need it never finish.
    /// The rank after it sees a remote error while it waits; the others only once their own
    /// neighbour has aborted. Above 16 ranks, it spreads along a tree too. To stop a rank silently, [`hold`](Self::hold) its stream.
    pub fn lose_rank(&self, comm: RawComm) {
        let fabric = &mut self.engine.lock().fabric;
        fabric.lost.extend(fabric.ranks.get(&comm).map(|rank| rank.family));
    }

    /// Lets a communicator form without its other ranks, which are in other processes. It can then
    /// run no collective. This is for trying a rendezvous where there is no GPU.
    #[doc(hidden)]
    pub fn assume_ranks_elsewhere(&self) {
        self.engine.lock().fabric.is_partial = true;
    }

    /// The frame around a call. `excuse` runs if it is an injected failure.
    pub(super) fn nccl<'a, T>(
        &'a self,
        call: Call,
        device: u32,
        excuse: impl FnOnce(&mut State),
        body: impl FnOnce(Locked<'a>) -> Answer<T>,
    ) -> NcclResult<T> {
        let answer = self.engine.enter(call, device, excuse).map_err(cuda_error).and_then(body);
        if !call.only_asks() {
            self.engine.advance(&mut self.engine.lock());
        }
        answer.map_err(|status| NcclError::Failed { call: call.cuda(), status, detail: "".into() })
    }

    pub(super) fn plain<T>(
        &self,
        call: Call,
        device: u32,
        body: impl FnOnce(&mut State) -> Answer<T>,
    ) -> NcclResult<T> {
        self.nccl(call, device, |_| {}, |mut state| body(&mut state))
    }

    pub(super) fn require_version(&self, what: &'static str, minor: u32) -> NcclResult<()> {
        let (found, needed) = (self.options.nccl_version(), Version::new(2, minor));
        if found < needed { Err(NcclError::NeedsVersion { what, needed, found }) } else { Ok(()) }
    }
}

impl State {
    pub(super) fn check_call(&mut self, call: &nccl::Call, version: Version) -> Answer<()> {
        let rank = self.rank(call.comm)?;
        let (place, blocking) = (rank.place, rank.blocking);
        let in_range = other_rank(call.pattern).is_none_or(|other| other < place.size);
        require(in_range && call.data_type.since() <= version, NcclStatus::INVALID_ARGUMENT)?;
        let stream = self.stream(place.device, call.stream).map_err(cuda_error)?;
        self.check_registration(call, self.graphs.is_capturing(stream));
        let busy = !blocking && self.fabric.poll(call.comm) == Ok(Progress::InProgress);
        require(!busy, NcclStatus::INVALID_ARGUMENT)
    }

    /// As in NCCL, the calls run as one kernel on the first stream, and the others wait for it.
    pub(super) fn launch_group(
        &mut self,
        comm: RawComm,
        calls: Vec<nccl::Call>,
    ) -> Result<(), Status> {
        let device = self.fabric.ranks[&comm].place.device;
        let streams = calls.iter().map(|call| self.stream(device, call.stream));
        let mut others = streams.collect::<Result<Vec<_>, _>>()?;
        let first = others[0];
        others.retain(|&other| other != first);
        for &other in &others {
            self.graphs.forbid(first).and(self.graphs.forbid(other))?;
            self.wait(first, &self.marker(other));
        }
        let graphs = self.fabric.ranks[&comm].graphs.clone();
        let registered = self.registered_by_graph(&calls, self.graphs.is_capturing(first));
        self.run_or_capture(first, move |state, stream| {
            let _counted_while_captured = &graphs;
            state.check_not_stale(&registered);
            state.submit_group(stream, comm, &calls);
            Ok(())
        })?;
        others.into_iter().for_each(|other| self.wait(other, &self.marker(first)));
        Ok(())
    }
}
