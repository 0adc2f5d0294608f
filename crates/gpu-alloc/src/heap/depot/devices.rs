//! The other devices whose streams could be using a heap's memory.

use gpu_core::sys::Status;
use gpu_core::{Device, Result};

use super::Depot;

impl Depot {
    /// The other devices on which this process has a context. It makes none.
    pub(in crate::heap) fn other_devices(&mut self) -> Result<Vec<Device>> {
        for ordinal in 0..self.device.driver()?.device_count() {
            if ordinal == self.device.ordinal() {
                continue;
            }
            // Each is asked about again, since the program may have reset it.
            let active = match self.device.driver()?.context_is_active(ordinal) {
                Err(error) if error.status == Status::NOT_SUPPORTED => true,
                answer => answer?,
            };
            if !active {
                self.others.retain(|known| known.ordinal() != ordinal);
            } else if self.others.iter().all(|known| known.ordinal() != ordinal) {
                self.others.push(self.device.sibling(ordinal)?);
            }
        }
        Ok(self.others.clone())
    }
}
