//! Several processes on one machine. Each has its own ordinals for the same GPUs, and so its own contexts.

use gpu_sys::Status;

use crate::Sim;
use crate::state::State;

impl State {
    /// The GPU that an ordinal of any process stands for.
    pub(crate) fn gpu(&self, device: u32) -> u32 {
        device % (self.devices.len() as u32 / self.options.processes)
    }

    pub(crate) fn uuid(&self, device: u32) -> [u8; 16] {
        let mut uuid = *b"simulated gpu\0\0\0";
        uuid[13..].copy_from_slice(&self.gpu(device).to_be_bytes()[1..]);
        uuid
    }
}

impl Sim {
    /// Ends one of the [`processes`](crate::Builder::processes), as `SIGKILL` does. Its queued work never
    /// runs, its later calls fail with `DEINITIALIZED`, and its allocations and pages of device memory are
    /// freed, except for pages that another process or an open descriptor holds. Pools keep their memory.
    ///
    /// Its sockets and descriptors are real, so drop the values that own them afterwards. A process that
    /// does not exist is left alone.
    pub fn kill(&self, process: u32) {
        let gpus = self.device_count / self.options.processes;
        let mut state = self.engine.lock();
        for device in (0..self.device_count).filter(|device| device / gpus == process) {
            state.poison(device, Status::DEINITIALIZED);
            state.free_context(device);
        }
        self.engine.advance(&mut state);
    }
}
