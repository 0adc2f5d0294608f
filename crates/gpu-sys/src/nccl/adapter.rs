//! [`Collectives`] on NCCL.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each block is one call whose out-pointers are locals, and whose handles and \
              addresses the caller vouches for under `Collectives`' contract"
)]

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicUsize;

use super::{
    Api, Call, Collectives, Membership, NcclError, NcclResult, Pattern, Progress, RawComm,
    RawRegistration, RawUniqueId, Reduction, bindings as c,
};
use crate::{Address, Cuda, Version};

macro_rules! call {
    ($api:expr, $name:ident $arguments:tt) => {
        $api.check(stringify!($name), unsafe { ($api.$name) $arguments })
    };
}

/// `NCCL_CONFIG_INITIALIZER`, with two choices made. It is stamped with the version of its layout,
/// whichever library reads it.
fn config(blocking: bool, share: bool) -> c::ncclConfig_t {
    const UNSET: c_int = c_int::MIN;
    c::ncclConfig_t {
        size: size_of::<c::ncclConfig_t>(),
        magic: 0xcafe_beef,
        version: c::NCCL_VERSION_CODE,
        blocking: blocking.into(),
        splitShare: share.into(),
        netName: null(),
        commName: null(),
        cgaClusterSize: UNSET,
        minCTAs: UNSET,
        maxCTAs: UNSET,
        trafficClass: UNSET,
        collnetEnable: UNSET,
        CTAPolicy: UNSET,
        shrinkShare: UNSET,
        nvlsCTAs: UNSET,
        nChannelsPerNetPeer: UNSET,
        nvlinkCentricSched: UNSET,
    }
}

impl Api {
    fn registering<F>(&self, function: Option<F>) -> NcclResult<F> {
        let (what, needed) = ("buffer registration", Version::new(2, 19));
        function.ok_or(NcclError::NeedsVersion { what, needed, found: self.version })
    }

    #[inline]
    unsafe fn issue(&self, call: &Call) -> NcclResult<Progress> {
        let reduction = match call.pattern.reduction() {
            None | Some(Reduction::Sum) => c::ncclSum,
            Some(Reduction::Product) => c::ncclProd,
            Some(Reduction::Min) => c::ncclMin,
            Some(Reduction::Max) => c::ncclMax,
            Some(Reduction::Average) => c::ncclAvg,
            Some(Reduction::ScaledSum(factor)) => return unsafe { self.scaled(call, factor) },
        };
        unsafe { self.issue_with(call, reduction) }
    }

    /// Inside a group, so that the reduction is destroyed before another thread can be at work.
    unsafe fn scaled(&self, call: &Call, factor: [u8; 8]) -> NcclResult<Progress> {
        let (comm, data_type) = (call.comm.0 as _, call.data_type.code());
        let (mut made, mut factor) = (0, u64::from_ne_bytes(factor));
        let (factor, place) = ((&raw mut factor).cast(), c::ncclScalarHostImmediate);
        self.grouped(|| {
            let _ =
                call!(self, ncclRedOpCreatePreMulSum(&mut made, factor, data_type, place, comm))?;
            let issued = unsafe { self.issue_with(call, made) };
            issued.and(call!(self, ncclRedOpDestroy(made, comm))).map(drop)
        })
    }

    #[inline]
    unsafe fn issue_with(&self, call: &Call, how: c::ncclRedOp_t) -> NcclResult<Progress> {
        let (from, to, n) = (call.input as _, call.output as _, call.count);
        let (of, comm, on) = (call.data_type.code(), call.comm.0 as _, call.stream.0 as _);
        match call.pattern {
            Pattern::AllReduce(_) => call!(self, ncclAllReduce(from, to, n, of, how, comm, on)),
            Pattern::Reduce(_, root) => {
                call!(self, ncclReduce(from, to, n, of, how, root as _, comm, on))
            }
            Pattern::ReduceScatter(_) => {
                call!(self, ncclReduceScatter(from, to, n, of, how, comm, on))
            }
            Pattern::Broadcast(root) => {
                call!(self, ncclBroadcast(from, to, n, of, root as _, comm, on))
            }
            Pattern::AllGather => call!(self, ncclAllGather(from, to, n, of, comm, on)),
            Pattern::Send(peer) => call!(self, ncclSend(from, n, of, peer as _, comm, on)),
            Pattern::Receive(peer) => call!(self, ncclRecv(to, n, of, peer as _, comm, on)),
        }
    }

    /// The group is ended after a failure too: an open one would swallow this thread's later calls.
    fn grouped(&self, body: impl FnOnce() -> NcclResult<()>) -> NcclResult<Progress> {
        let _ = call!(self, ncclGroupStart())?;
        let issued = body();
        issued.and(call!(self, ncclGroupEnd()))
    }
}

impl Cuda {
    /// NCCL takes its device from the current context, and would make one on device 0 without.
    #[inline]
    fn on<T>(&self, device: u32, work: impl FnOnce(&Api) -> NcclResult<T>) -> NcclResult<T> {
        let api = self.nccl()?;
        self.within(device, || Ok(work(api)))?
    }
}

// SAFETY: the promises are NCCL's own.
unsafe impl Collectives for Cuda {
    fn nccl_version(&self) -> NcclResult<Version> {
        Ok(self.nccl()?.version)
    }

    fn unique_id(&self) -> NcclResult<RawUniqueId> {
        let (api, mut id) = (self.nccl()?, c::ncclUniqueId { internal: [0; 128] });
        call!(api, ncclGetUniqueId(&mut id)).map(|_| id.internal.map(|byte| byte as _))
    }

    fn comm_init(&self, id: &RawUniqueId, place: Membership) -> NcclResult<RawComm> {
        let id = c::ncclUniqueId { internal: id.map(|byte| byte as _) };
        let (mut comm, mut config) = (null_mut(), config(false, true));
        let (size, rank) = (place.size as _, place.rank as _);
        self.on(place.device, |api| {
            let started =
                call!(api, ncclCommInitRankConfig(&mut comm, size, id, rank, &mut config));
            if started.is_err() && !comm.is_null() {
                let _ = call!(api, ncclCommAbort(comm));
            }
            started.map(|_| RawComm(comm as usize))
        })
    }

    unsafe fn comm_duplicate(
        &self,
        parent: RawComm,
        place: Membership,
        child: &AtomicUsize,
    ) -> NcclResult<()> {
        let (child, mut config) = (child.as_ptr().cast(), config(true, false));
        self.on(place.device, |api| {
            call!(api, ncclCommSplit(parent.0 as _, 0, place.rank as _, child, &mut config))
                .map(drop)
        })
    }

    unsafe fn comm_poll(&self, comm: RawComm) -> NcclResult<Progress> {
        let (api, mut state) = (self.nccl()?, c::ncclSuccess);
        let _ = call!(api, ncclCommGetAsyncError(comm.0 as _, &mut state))?;
        api.check("NCCL's background work", state)
    }

    unsafe fn comm_membership(&self, comm: RawComm) -> NcclResult<Membership> {
        let (api, [mut rank, mut size, mut device]) = (self.nccl()?, [0; 3]);
        let _ = call!(api, ncclCommUserRank(comm.0 as _, &mut rank))?;
        let _ = call!(api, ncclCommCount(comm.0 as _, &mut size))?;
        let _ = call!(api, ncclCommCuDevice(comm.0 as _, &mut device))?;
        Ok(Membership { rank: rank as u32, size: size as u32, device: device as u32 })
    }

    unsafe fn comm_enqueue(&self, device: u32, calls: &[Call]) -> NcclResult<Progress> {
        self.on(device, |api| match calls {
            [call] => unsafe { api.issue(call) },
            _ => api.grouped(|| calls.iter().try_for_each(|c| unsafe { api.issue(c) }.map(drop))),
        })
    }

    unsafe fn comm_register(
        &self,
        device: u32,
        comm: RawComm,
        address: Address,
        bytes: usize,
    ) -> NcclResult<RawRegistration> {
        self.on(device, |api| {
            let (register, mut handle) = (api.registering(api.ncclCommRegister)?, null_mut());
            let code = unsafe { register(comm.0 as _, address as _, bytes, &mut handle) };
            api.check("ncclCommRegister", code).map(|_| RawRegistration(handle as usize))
        })
    }

    unsafe fn comm_deregister(
        &self,
        device: u32,
        comm: RawComm,
        registration: RawRegistration,
    ) -> NcclResult<()> {
        self.on(device, |api| {
            let deregister = api.registering(api.ncclCommDeregister)?;
            let code = unsafe { deregister(comm.0 as _, registration.0 as _) };
            api.check("ncclCommDeregister", code).map(drop)
        })
    }

    unsafe fn comm_destroy(&self, device: u32, comm: RawComm) -> NcclResult<()> {
        self.on(device, |api| call!(api, ncclCommDestroy(comm.0 as _)).map(drop))
    }

    unsafe fn comm_abort(&self, device: u32, comm: RawComm) -> NcclResult<()> {
        self.on(device, |api| call!(api, ncclCommAbort(comm.0 as _)).map(drop))
    }
}
