//! Ending a capture, which takes three calls.

use std::ptr::null_mut;

use super::{Cuda, call};
use crate::{DriverResult, RawGraph, RawStream};

impl Cuda {
    /// # Safety
    ///
    /// As [`Driver::capture_end`](crate::Driver::capture_end).
    pub(super) unsafe fn instantiate_capture(
        &self,
        device: u32,
        stream: RawStream,
    ) -> DriverResult<RawGraph> {
        let (mut template, mut graph) = (null_mut(), null_mut());
        // SAFETY: the pointers are to locals, the caller vouches for the stream, and an executable
        // graph needs nothing of its template.
        self.within(device, || unsafe {
            call!(self.api, cuStreamEndCapture(stream.into(), &mut template))?;
            let made = call!(self.api, cuGraphInstantiateWithFlags(&mut graph, template, 0));
            // Reporting a failure here would lose the graph that has just been made.
            let _ = call!(self.api, cuGraphDestroy(template));
            made.map(|()| graph.into())
        })
    }
}
