//! Carrying out one task.

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use gpu_sys::{HostFunction, Status};

use crate::check::Clock;
use crate::engine::{Engine, Locked};
use crate::memory::{Extent, UNWRITTEN};
use crate::queue::StreamId;
use crate::site::Site;
use crate::state::State;
use crate::{Kernel, Report, ReportKind};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a host function or a kernel.
pub(crate) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

fn as_callback<T>(body: impl FnOnce() -> T) -> T {
    let outer = IN_CALLBACK.replace(true);
    let result = body();
    IN_CALLBACK.set(outer);
    result
}

pub(crate) type Body = Box<dyn FnOnce(&mut Kernel) + Send>;

pub(crate) struct HostCall {
    pub(crate) function: HostFunction,
    pub(crate) data: *mut c_void,
}

// SAFETY: whoever enqueues a host function agrees to its being called on another thread.
unsafe impl Send for HostCall {}

pub(crate) enum Action {
    /// From the first extent of each pair to the second.
    Copy,
    Fill(u8),
    Pattern([u8; 4]),
    /// A store that the host or another stream may be watching for.
    Word(u32),
    Host(HostCall, Clock),
    Kernel(Body, String, Site),
    /// Collectives, which finish when the other ranks have come.
    Exchange(crate::nccl::CallGroup),
    /// Takes its turn and changes no byte.
    Nothing,
}

/// What becomes of a task when its turn comes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Run,
    /// Invalid in a way that a real device would not notice.
    Skip,
    /// Invalid in a way that breaks a real context.
    Fault,
}

pub(crate) struct Task {
    pub(crate) action: Action,
    pub(crate) extents: Vec<Extent>,
    pub(crate) verdict: Verdict,
}

impl State {
    /// Whether work of `device` may touch `extents` now. Breaks the context if they have gone.
    pub(crate) fn may_touch(&mut self, device: u32, extents: &[Extent]) -> bool {
        if self.health(device).is_ok() && !extents.iter().all(|e| self.memory.still_holds(e)) {
            self.poison(device, Status::ILLEGAL_ADDRESS);
        }
        self.health(device).is_ok()
    }
}

impl Engine {
    /// Runs the next task of `stream` if there is one that can. The caller must `advance` after.
    ///
    /// Bytes move only under the lock, so racing work gives wrong results but no data race.
    pub(crate) fn run<'a>(
        self: &'a Arc<Self>,
        mut state: Locked<'a>,
        stream: StreamId,
    ) -> (Locked<'a>, bool) {
        let Some(task) = state.queues.start(stream) else { return (state, false) };
        let Task { action, extents, verdict } = task;
        if verdict == Verdict::Fault {
            state.poison(stream.device, Status::ILLEGAL_ADDRESS);
        }
        let valid = verdict == Verdict::Run && state.may_touch(stream.device, &extents);
        match action {
            Action::Copy if valid => {
                extents.chunks(2).for_each(|pair| state.memory.contents.copy(&pair[0], &pair[1]));
            }
            // The program will take a pageable destination for initialised.
            Action::Copy if verdict == Verdict::Skip && state.health(stream.device).is_ok() => {
                let pageable = |to: &&Extent| to.access.writes && to.regions().next().is_none();
                let targets = extents.iter().filter(pageable);
                targets.for_each(|to| state.memory.contents.fill(to, UNWRITTEN));
            }
            Action::Pattern(word) if valid => {
                let bytes = extents[0].access.bytes as usize;
                state.memory.contents.write(&extents[0], &word.repeat(bytes.div_ceil(4)));
            }
            Action::Word(value) if valid => crate::word::store(&extents[0], value),
            Action::Fill(value) if valid => state.memory.contents.fill(&extents[0], value),
            Action::Host(call, clock) if valid => {
                // The function may tell other threads that the work before it is done.
                if let Some(checker) = &mut state.checker {
                    checker.order.observe(&clock);
                }
                // SAFETY: the caller of `host_function` vouched for the function and its data.
                let call = || unsafe { (call.function)(call.data) };
                state = self.unlocked(state, || as_callback(call)).0;
            }
            Action::Kernel(body, name, site) if valid => {
                let mut kernel = Kernel::new(Arc::clone(self), stream.device, extents);
                let call = || panic_message(|| body(&mut kernel));
                let panic;
                (state, panic) = self.unlocked(state, || as_callback(call));
                if let Some(report) = kernel.trespass.take() {
                    state.reports.add(report.with(format_args!("{name} on {stream}"), &site));
                }
                if let Some(message) = panic {
                    let report = Report::new(ReportKind::KernelPanic, message);
                    state.reports.add(report.with(format_args!("{name} on {stream}"), &site));
                    state.poison(stream.device, Status::LAUNCH_FAILED);
                }
                kernel.write_back(&mut state);
            }
            Action::Exchange(batch) if valid => {
                state.arrive(stream, batch, &extents);
                return (state, true);
            }
            Action::Kernel(body, ..) => {
                state = self.unlocked(state, || panic_message(|| drop(body))).0;
            }
            _ => {}
        }
        state.queues.pop(stream);
        (state, true)
    }

    /// Runs the user's code, first making sure that other streams go on should it block.
    fn unlocked<'a, T>(
        self: &'a Arc<Self>,
        mut state: Locked<'a>,
        code: impl FnOnce() -> T,
    ) -> (Locked<'a>, T) {
        self.advance(&mut state);
        drop(state);
        let result = code();
        (self.lock(), result)
    }
}

pub(crate) fn panic_message(code: impl FnOnce()) -> Option<String> {
    let panic = catch_unwind(AssertUnwindSafe(code)).err()?;
    let text = panic.downcast_ref::<String>().map(String::as_str);
    Some(text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message").to_owned())
}
