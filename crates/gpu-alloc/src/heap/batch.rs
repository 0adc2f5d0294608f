//! Free memory on its way from one stream to the others.
//!
//! A sweep makes a *batch*, and an event is then recorded behind it. Once that has completed the
//! batch is spare. Until then its own stream can take it back, and another can have it behind a
//! fence.

use std::sync::Arc;

use gpu_core::sys::Status;
use gpu_core::{Error, GraphError, Result, Stream};
use gpu_event::Event;

use super::depot::Depot;
use super::lane::Lanes;
use crate::placement::Extent;

pub(super) struct Batch {
    /// The lane whose stream was the last to use it; none if that is not one known stream.
    pub(super) origin: Option<usize>,
    pub(super) extents: Vec<Extent>,
    /// None until an event has been recorded behind it.
    pub(super) mark: Option<Mark>,
}

#[derive(Clone)]
pub(super) struct Mark {
    pub(super) event: Arc<Event>,
    pub(super) behind: Behind,
}

/// What an event waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Behind {
    Stream,
    /// A stream that may be waiting for another process.
    BlockingStream,
    /// Every stream, of which some may be such.
    Device,
}

impl Depot {
    /// Records an event behind each batch that can have one, and lets go of the streams that are
    /// then of no more use. With `may_block`, a driver too old for device-wide events synchronizes.
    pub(super) fn mark(&mut self, lanes: &Lanes, may_block: bool) -> Result<()> {
        let mut device_wide = None;
        for position in 0..self.pending.len() {
            if self.pending[position].mark.is_some() {
                continue;
            }
            let origin = self.pending[position].origin.and_then(|lane| self.binding(lane));
            self.pending[position].mark = match origin.filter(|binding| !binding.transient) {
                Some(binding) => self.mark_stream(&binding.stream.upgrade())?,
                None if device_wide.is_some() => device_wide.clone().flatten(),
                None => device_wide.insert(self.mark_device(may_block)?).clone(),
            };
        }
        self.unbind_unused(lanes);
        Ok(())
    }

    /// Makes spare the batches whose events have completed.
    pub(super) fn collect(&mut self) -> Result<()> {
        // Events behind one stream complete in order, so one "no" answers for the later ones.
        let mut unfinished = Vec::new();
        let mut position = 0;
        while let Some(Batch { origin, mark, .. }) = self.pending.get(position) {
            let source = mark
                .as_ref()
                .map(|mark| (origin.filter(|_| mark.behind != Behind::Device), mark.behind));
            match mark {
                Some(mark) if !unfinished.contains(&source) => {
                    if mark.event.is_complete()? {
                        self.pending
                            .remove(position)
                            .extents
                            .into_iter()
                            .for_each(|extent| self.spare.insert(extent));
                        continue;
                    }
                    unfinished.extend((source != Some((None, Behind::Stream))).then_some(source));
                }
                _ => {}
            }
            position += 1;
        }
        Ok(())
    }

    /// Events that together come after all work queued so far on the heap's memory, if every one
    /// can be recorded now.
    pub(super) fn barrier(&mut self, lanes: &Lanes) -> Result<Option<Vec<Arc<Event>>>> {
        self.mark(lanes, false)?;
        let mut marks: Vec<_> = self.pending.iter().map(|batch| batch.mark.clone()).collect();
        for binding in self.bindings.iter().filter(|binding| !binding.transient) {
            marks.push(self.mark_stream(&binding.stream.upgrade())?);
        }
        if self.bindings.iter().any(|binding| binding.transient) {
            marks.push(self.mark_device(false)?);
        }
        Ok(marks.into_iter().map(|mark| Some(mark?.event)).collect())
    }

    fn mark_stream(&self, stream: &Stream) -> Result<Option<Mark>> {
        // An event recorded during a capture belongs to the graph, and says nothing of the present.
        if stream.is_capturing()? {
            return Ok(None);
        }
        let mut event =
            if *stream.device() == self.device { self.events.get() } else { Event::new() };
        event.record(stream)?;
        let behind = if stream.may_block() { Behind::BlockingStream } else { Behind::Stream };
        Ok(Some(Mark { event: Arc::new(event), behind }))
    }

    fn mark_device(&self, may_block: bool) -> Result<Option<Mark>> {
        let mut event = self.events.get();
        match event.record_device(&self.device) {
            Err(Error::Driver(error)) if error.status == Status::NOT_SUPPORTED => {
                if !may_block {
                    return Ok(None);
                }
                // The event stays unrecorded, which is complete.
                self.device.synchronize()?;
            }
            // It would spoil a capture, so the memory waits for a later miss.
            Err(Error::Graph(GraphError::DeviceCapturing { .. })) => return Ok(None),
            result => result?,
        }
        Ok(Some(Mark { event: Arc::new(event), behind: Behind::Device }))
    }
}
