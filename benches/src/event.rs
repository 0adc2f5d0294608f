//! `Event` against the raw calls, on the same event and streams.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};
use gpu_core::sys::{RawEvent, RawStream, Status};
use gpu_event::{Device, Event};

use crate::harness::{Group, Rows};
use crate::micro::{batch, compare};
use crate::raw::{function, in_context};

pub(crate) const GROUP: Group = Group { prefixes: &["event/"], run };

fn run(rows: &mut Rows) -> Result<()> {
    type Record = unsafe extern "C" fn(RawEvent, RawStream) -> Status;
    type Wait = unsafe extern "C" fn(RawStream, RawEvent, u32) -> Status;
    // SAFETY: the types are those of cuda.h.
    let (record, wait): (Record, Wait) =
        unsafe { (function("cuEventRecord")?, function("cuStreamWaitEvent")?) };

    let device = Device::open(0)?;
    let (source, waiter) = (device.stream()?, device.stream()?);
    let mut event = Event::new();
    event.record(&source)?;
    let raw = (event.raw().context("a recorded event has a handle")?, source.raw(), waiter.raw());
    let event = RefCell::new(event);

    // Raw calls need a current context. Ours are measured with one and without.
    let mut pair = |name: &str, ours: &dyn Fn() -> Result<Duration>, raw: &dyn Fn() -> _| {
        let idle_then = |work: &dyn Fn() -> Result<Duration>| {
            device.synchronize()?;
            work()
        };
        let current = |work| in_context(&device, || idle_then(work));
        compare(rows, name, || current(ours), || current(raw))?;
        compare(rows, &format!("{name}-no-context"), || idle_then(ours), || current(raw))
    };
    pair(
        "event/record",
        &|| {
            let mut event = event.borrow_mut();
            batch(|| event.record(&source))
        },
        // SAFETY: the event and the stream are live, and of one device.
        &|| batch(|| unsafe { record(raw.0, raw.1) }.check("cuEventRecord")),
    )?;
    let event = event.borrow();
    pair(
        "event/wait",
        &|| batch(|| event.make_wait(&waiter)),
        // SAFETY: the event and the stream are live.
        &|| batch(|| unsafe { wait(raw.2, raw.0, 0) }.check("cuStreamWaitEvent")),
    )
}
