//! Events.

use std::collections::BTreeMap;

use gpu_sys::{EventFlags, RawEvent, RawStream, Status};

use crate::Capability;
use crate::graph::CapturedPoint;
use crate::ledger::Resource;
use crate::queue::{Role, StreamId, Timestamp, Work};
use crate::state::{Outcome, State, require};
use crate::stream::Marker;

#[derive(Clone)]
pub(crate) struct Event {
    device: u32,
    timing: bool,
    pub(crate) marker: Marker,
    /// Present once a timing event has been recorded.
    time: Option<Timestamp>,
    last: Record,
}

#[derive(Clone)]
enum Record {
    Never,
    Queued,
    Captured(CapturedPoint),
}

#[derive(Default)]
pub(crate) struct Events {
    live: BTreeMap<RawEvent, Event>,
    /// Handles are never reused, so that a stale one is always caught.
    count: usize,
}

impl State {
    pub(crate) fn event_create(&mut self, device: u32, flags: EventFlags) -> Outcome<RawEvent> {
        let timing = flags.contains(EventFlags::TIMING);
        require(!(timing && flags.contains(EventFlags::INTERPROCESS)), Status::INVALID_VALUE)?;
        self.events.count += 1;
        let handle = RawEvent(0x1000_0000 + 16 * self.events.count);
        let event =
            Event { device, timing, marker: Marker::default(), time: None, last: Record::Never };
        self.events.live.insert(handle, event);
        self.opened(Resource::Event(handle), device, 0);
        Ok(handle)
    }

    pub(crate) fn event_destroy(&mut self, handle: RawEvent) -> Outcome<()> {
        self.event(handle)?;
        self.events.live.remove(&handle);
        self.ledger.close(Resource::Event(handle));
        Ok(())
    }

    /// The event as it is now. A later record does not change the copy.
    pub(crate) fn event(&mut self, handle: RawEvent) -> Outcome<Event> {
        let event = self.events.live.get(&handle).cloned();
        event.ok_or_else(|| self.not_live("event", handle.0 as u64, Status::INVALID_HANDLE))
    }

    /// As [`event`](Self::event), for a call that asks whether it is complete.
    pub(crate) fn host_event(&mut self, handle: RawEvent) -> Outcome<Event> {
        let event = self.event(handle)?;
        match &event.last {
            Record::Captured(point) => Err(self.graphs.forbid_event(point)),
            _ => Ok(event),
        }
    }

    pub(crate) fn event_wait(&mut self, stream: StreamId, handle: RawEvent) -> Outcome<()> {
        let event = self.event(handle)?;
        match &event.last {
            Record::Never => Ok(()),
            Record::Queued => {
                self.graphs.isolate(stream).map(|()| self.wait(stream, &event.marker))
            }
            Record::Captured(point) => self.graphs.wait(stream, point),
        }
    }

    pub(crate) fn event_record(
        &mut self,
        device: u32,
        handle: RawEvent,
        stream: RawStream,
    ) -> Outcome<()> {
        let (mut event, stream) = (self.event(handle)?, self.stream(device, stream)?);
        require(event.device == device, Status::INVALID_HANDLE)?;
        event.last = self.graphs.record(stream)?.map_or(Record::Queued, Record::Captured);
        if matches!(event.last, Record::Captured(_)) {
            self.events.live.insert(handle, event);
            return Ok(());
        }
        self.order_defaults(stream);
        event.time = event.timing.then(Timestamp::default);
        if let Some(time) = &event.time {
            self.enqueue(stream, Work::Stamp(time.clone()), Vec::new());
        }
        event.marker = self.marker(stream);
        self.events.live.insert(handle, event);
        Ok(())
    }

    pub(crate) fn event_record_device(&mut self, device: u32, handle: RawEvent) -> Outcome<()> {
        require(self.options.has(Capability::NewerSymbols), Status::NOT_SUPPORTED)?;
        let mut event = self.event(handle)?;
        require(event.device == device, Status::INVALID_HANDLE)?;
        self.graphs.forbid_on_device(device)?;
        event.last = Record::Queued;
        event.marker = self.device_marker(device);
        event.time = event.timing.then(Timestamp::default);
        if let Some(time) = &event.time {
            let (aside, after) = (self.new_stream(device, Role::Created), event.marker.points);
            let stamp = self.queues.push(aside, after, Work::Stamp(time.clone()), Vec::new());
            event.marker.points = vec![stamp];
        }
        self.events.live.insert(handle, event);
        Ok(())
    }

    pub(crate) fn event_elapsed(&mut self, start: RawEvent, end: RawEvent) -> Outcome<f32> {
        let (start, end) = (self.host_event(start)?, self.host_event(end)?);
        require(start.device == end.device, Status::INVALID_HANDLE)?;
        let (from, to) = start.time.zip(end.time).ok_or(Status::INVALID_HANDLE)?;
        let (&from, &to) = from.get().zip(to.get()).ok_or(Status::NOT_READY)?;
        self.observe(&start.marker);
        self.observe(&end.marker);
        // One of the two differences is zero; CUDA too gives a negative time for swapped events.
        let (forward, back) = (to.duration_since(from), from.duration_since(to));
        Ok((forward.as_secs_f32() - back.as_secs_f32()) * 1000.0)
    }
}
