//! Memory that NCCL knows in advance, and the rules that it must meet.

use std::ops::Range;

use gpu_sys::Address;
use gpu_sys::nccl::{Call, NcclStatus, Pattern, RawComm, RawWindow};

use super::exchange::accesses;
use super::fabric::{Answer, Fabric};
use crate::ReportKind;
use crate::memory::{Extent, Reach};
use crate::state::State;

/// A window by its number among its communicator's, and a distance from its start.
type InWindow = (usize, u64);

impl Fabric {
    /// Whether an allocation of `ncclMemAlloc` starts at `address`.
    pub(crate) fn allocated(&self, address: Address) -> bool {
        self.allocations.contains(&address)
    }

    /// Whether a rank of `comm` has yet to register as many windows as it has.
    pub(super) fn awaits_window(&self, comm: RawComm) -> bool {
        let (team, last) = (self.team(comm), self.ranks[&comm].windows.len().checked_sub(1));
        last.is_some_and(|last| team.windows[last] < team.members.len())
    }

    /// Where the two sides of a call lie, if it runs as a symmetric kernel. Such a kernel finds the
    /// other ranks' buffers at its own offsets.
    pub(super) fn symmetric_place(&self, call: &Call) -> Option<[InWindow; 2]> {
        let find = |address| {
            self.ranks[&call.comm].windows.iter().enumerate().find_map(|(number, window)| {
                let range = window.as_ref().filter(|range| range.contains(&address))?;
                Some((number, address - range.start))
            })
        };
        match call.pattern {
            Pattern::AllReduce(_) => Some([find(call.input)?, find(call.output)?]),
            // In place, the short side is the rank's own part of the long one.
            Pattern::AllGather => find(call.input).and(find(call.output)).map(|long| [long; 2]),
            Pattern::ReduceScatter(_) => {
                find(call.output).and(find(call.input)).map(|long| [long; 2])
            }
            _ => None,
        }
    }
}

impl State {
    /// Reports a buffer that NCCL would register although it lies on several mappings. Up to 2.27
    /// a peer gets only the first mapping, and in 2.28 the ranks whose buffers lie on one wait for ever.
    pub(super) fn check_registration(&mut self, call: &Call, captured: bool) {
        let (options, rank) = (&self.options, &self.fabric.ranks[&call.comm]);
        let one_mapping_only = options.nccl_within(19, 28)
            || !options.nccl_within(18, 18)
                && options.nccl_turns_off("NCCL_MULTI_SEGMENT_REGISTER");
        if rank.place.size == 1 || !one_mapping_only {
            return;
        }
        let by_graph = captured && !options.nccl_turns_off("NCCL_GRAPH_REGISTER");
        let faulty = accesses(call, rank.place).into_iter().find(|access| {
            let registered = rank.registrations.values().any(|at| at.contains(&access.address));
            let end = self.allocation_at(access.address).map(|at| at.start + at.bytes as u64);
            (by_graph || registered) && end.is_some_and(|end| end - access.address < access.bytes)
        });
        if let Some(access) = faulty {
            let summary = format!(
                "NCCL {} registers the {} bytes at {:#x}, and reaches only their first mapping",
                options.nccl_version(),
                access.bytes,
                access.address
            );
            self.report(ReportKind::OutOfBounds, summary);
        }
    }

    /// The memory that NCCL registers for `calls` if they are `captured`.
    pub(super) fn registered_by_graph(&self, calls: &[Call], captured: bool) -> Vec<Extent> {
        let options = &self.options;
        if !captured || options.nccl_within(18, 18) || options.nccl_turns_off("NCCL_GRAPH_REGISTER")
        {
            return Vec::new();
        }
        let place = |call: &Call| self.fabric.ranks[&call.comm].place;
        let among_several = calls.iter().filter(|call| place(call).size > 1);
        let sides = among_several.flat_map(|call| accesses(call, place(call)));
        sides.filter_map(|side| self.memory.translate(side, Reach::Block).ok()).collect()
    }

    /// Reports a replay after other pages have been mapped under a registration. Peers keep the old ones.
    pub(super) fn check_not_stale(&mut self, registered: &[Extent]) {
        if let Some(stale) = registered.iter().find(|extent| !self.memory.still_holds(extent)) {
            let summary = format!(
                "NCCL registered the memory at {:#x} for a graph, and its pages have since gone",
                stale.access.address
            );
            self.report(ReportKind::UseAfterFree, summary);
        }
    }

    pub(super) fn add_window(&mut self, comm: RawComm, range: Range<Address>) -> Answer<RawWindow> {
        if !self.fabric.allocated(range.start) {
            return Err(NcclStatus::CUDA_ERROR);
        }
        let rank = self.rank(comm)?;
        rank.windows.push(Some(range));
        let (count, team) = (rank.windows.len(), rank.team);
        let team = &mut self.fabric.teams[team];
        team.windows.resize(team.windows.len().max(count), 0);
        team.windows[count - 1] += 1;
        if team.windows[count - 1] >= team.members.len() {
            team.changed.notify_all();
        }
        Ok(RawWindow(count))
    }

    /// Takes an allocation off NCCL's list, with a report if a live communicator still uses it.
    pub(super) fn forget_allocation(&mut self, address: Address) -> Answer<()> {
        let fabric = &self.fabric;
        let registered = fabric.live.iter().map(|comm| &fabric.ranks[comm]).any(|rank| {
            let mut ranges = rank.registrations.values().chain(rank.windows.iter().flatten());
            ranges.any(|range| range.contains(&address))
        });
        if registered {
            let summary = format!("{address:#x} is freed while a communicator has it registered");
            self.report(ReportKind::FreeInFlight, summary);
        }
        self.fabric.allocations.remove(&address).then_some(()).ok_or(NcclStatus::CUDA_ERROR)
    }

    /// A destroy keeps the memory of a window that is still registered, for good.
    pub(super) fn report_windows(&mut self, comm: RawComm) {
        if self.fabric.ranks[&comm].windows.iter().any(Option::is_some) {
            let summary = "a communicator is destroyed with a window still registered".to_owned();
            self.report(ReportKind::Leak, summary);
        }
    }
}
