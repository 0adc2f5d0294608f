//! Widening what a device can reach: other devices' memory, and the program's own.

use gpu_sys::{Address, RawPool, Status};

use super::{Region, Source, on_host};
use crate::ledger::Resource;
use crate::state::{Outcome, State, require};
use crate::{Capability, ReportKind};

impl State {
    pub(crate) fn peer_possible(&self, device: u32, peer: u32) -> Outcome<bool> {
        require((peer as usize) < self.devices.len(), Status::INVALID_DEVICE)?;
        Ok(device != peer && self.options.has(Capability::PeerAccess))
    }

    pub(crate) fn peer_enable(&mut self, device: u32, peer: u32) -> Outcome<()> {
        require(self.peer_possible(device, peer)?, Status::PEER_ACCESS_UNSUPPORTED)?;
        self.devices[peer as usize].active = true;
        require(self.memory.peers.insert((device, peer)), Status::PEER_ACCESS_ALREADY_ENABLED)
    }

    pub(crate) fn pool_grant(&mut self, device: u32, pool: RawPool) -> Outcome<()> {
        let owner = self.pool_device(pool)?;
        require(owner == device || self.peer_possible(device, owner)?, Status::INVALID_DEVICE)?;
        self.memory.pool_peers.insert((device, pool));
        Ok(())
    }

    pub(crate) fn host_register(
        &mut self,
        device: u32,
        address: Address,
        bytes: u64,
    ) -> Outcome<()> {
        require(self.properties(device).maps_host_memory, Status::NOT_SUPPORTED)?;
        let end = address.saturating_add(bytes);
        require(address > 0 && bytes > 0 && on_host(end), Status::INVALID_VALUE)?;
        if let Some((start, other)) = self.memory.regions.range(..end).next_back()
            && start + other.bytes > address
        {
            let registered = matches!(other.source, Source::Registered);
            require(!registered, Status::HOST_MEMORY_ALREADY_REGISTERED)?;
            return Err(Status::INVALID_VALUE);
        }
        self.memory.host.take(bytes, self.memory.limit)?;
        let source = Source::Registered;
        self.add_allocation(Region { bytes, physical: address, device, source, freed: None });
        Ok(())
    }

    pub(crate) fn host_unregister(&mut self, address: Address) -> Outcome<()> {
        let region = self.memory.regions.get(&address);
        if !region.is_some_and(|region| matches!(region.source, Source::Registered)) {
            let status = Status::HOST_MEMORY_NOT_REGISTERED;
            return Err(self.not_live("registered range", address, status));
        }
        let actor = self.actor("host_unregister", None);
        if let Some(checker) = &mut self.checker {
            let (kind, clock) = (ReportKind::FreeInFlight, Default::default());
            self.reports.add(checker.region_ends(address, kind, &actor, &clock));
        }
        self.words.forget(address);
        self.memory.host.used -= self.memory.regions.remove(&address).map_or(0, |gone| gone.bytes);
        self.ledger.close(Resource::Memory(address));
        Ok(())
    }
}
