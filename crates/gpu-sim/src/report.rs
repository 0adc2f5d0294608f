//! What the simulator found.

use std::fmt;

use crate::site::Site;

/// One bug in a loop would otherwise fill the memory with copies of its report.
const MOST_REPORTS: usize = 1000;

/// The kind of bug in a [`Report`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReportKind {
    /// Two operations touch the same bytes, one writes, and nothing orders them.
    Race,
    /// Memory is used after it was freed.
    UseAfterFree,
    /// A block is handed out again while its last user may still be running.
    EarlyReuse,
    /// Memory is freed without being ordered after all its uses.
    FreeInFlight,
    /// An access leaves its block or allocation, or is to memory that is unmapped or out of reach.
    OutOfBounds,
    /// Bytes are read that nothing has written.
    UninitializedRead,
    /// Two live blocks share bytes, perhaps through different mappings.
    Overlap,
    /// The host touches memory that queued work may still be using.
    HostAccessInFlight,
    /// A range is unmapped while queued work may still be using it.
    UnmapInFlight,
    /// A host function or a kernel calls the driver.
    CallInHostFunction,
    /// A call or annotation names a handle or block that is not live, as in a double free.
    InvalidHandle,
    /// A kernel's closure panicked.
    KernelPanic,
    /// A synchronize waits for a stream that stays held.
    Deadlock,
    /// Ranks called collectives that differ, or a send and its receive do.
    CollectiveMismatch,
    /// A resource is still live at [`Sim::finish`](crate::Sim::finish).
    Leak,
    /// A kernel's table names a block that the launch was not given.
    NotHeld,
}

impl fmt::Display for ReportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Race => "race",
            Self::UseAfterFree => "use after free",
            Self::EarlyReuse => "early reuse",
            Self::FreeInFlight => "free in flight",
            Self::OutOfBounds => "out of bounds",
            Self::UninitializedRead => "uninitialised read",
            Self::Overlap => "overlap",
            Self::HostAccessInFlight => "host access in flight",
            Self::UnmapInFlight => "unmap in flight",
            Self::CallInHostFunction => "driver call in a host function",
            Self::InvalidHandle => "invalid handle",
            Self::KernelPanic => "kernel panic",
            Self::Deadlock => "deadlock",
            Self::CollectiveMismatch => "collective mismatch",
            Self::Leak => "leak",
            Self::NotHeld => "block not held",
        })
    }
}

/// One bug. Its text names the operations involved, their streams and the user's call sites.
#[derive(Clone)]
pub struct Report {
    kind: ReportKind,
    summary: String,
    parties: Vec<(String, Site)>,
}

impl Report {
    pub(crate) fn new(kind: ReportKind, summary: impl Into<String>) -> Self {
        Self { kind, summary: summary.into(), parties: Vec::new() }
    }

    /// Adds an operation that took part.
    pub(crate) fn with(mut self, what: impl fmt::Display, site: &Site) -> Self {
        self.parties.push((what.to_string(), site.clone()));
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ReportKind {
        self.kind
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.summary)?;
        for (what, site) in &self.parties {
            write!(f, "\n  {what}")?;
            site.frames().iter().try_for_each(|frame| write!(f, "\n      at {frame}"))?;
        }
        Ok(())
    }
}

/// The same as `Display`, so that a failed assertion on a list of reports can be read.
impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[derive(Default)]
pub(crate) struct Reports(Vec<Report>);

impl Reports {
    pub(crate) fn to_vec(&self) -> Vec<Report> {
        self.0.clone()
    }

    /// Keeps `report`, which may be an `Option`.
    pub(crate) fn add(&mut self, report: impl Into<Option<Report>>) {
        if self.0.len() < MOST_REPORTS {
            self.0.extend(report.into());
        }
    }
}
