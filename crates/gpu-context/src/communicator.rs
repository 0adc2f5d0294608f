//! The slot for collectives.

use gpu_nccl::Communicator;

use crate::{Builder, Context, Error, Result};

impl Builder {
    /// The communicator for operators that work across GPUs. The context holds a clone of it.
    pub fn communicator(mut self, communicator: Communicator) -> Self {
        self.communicator = Some(communicator);
        self
    }
}

impl Context {
    /// Its communicator, or [`Error::NoCommunicator`]. Pass [`stream`](Self::stream) to each operation.
    pub fn communicator(&self) -> Result<&Communicator> {
        self.communicator.as_ref().ok_or(Error::NoCommunicator)
    }

    /// Fills or empties the slot, as after a regroup, and gives what was in it. Graphs keep the
    /// communicator that they captured.
    pub fn replace_communicator(
        &mut self,
        communicator: Option<Communicator>,
    ) -> Result<Option<Communicator>> {
        if let Some(communicator) = &communicator {
            communicator.device().expect_same(self.device(), "communicator")?;
        }
        Ok(std::mem::replace(&mut self.communicator, communicator))
    }
}
