//! Copies of many ranges at once, and fills with a pattern.

use gpu_sys::{Address, Pitched, Status};

use crate::execute::Action;
use crate::memory::Reach;
use crate::queue::{Role, StreamId};
use crate::state::{Outcome, State, require};
use crate::{Access, Capability};

/// `CU_DEVICE_ATTRIBUTE_MAX_PITCH`.
const LONGEST_PITCH: usize = i32::MAX as usize;

impl State {
    pub(crate) fn copy_2d(
        &mut self,
        stream: StreamId,
        to: Pitched,
        from: Pitched,
        width: usize,
        rows: usize,
    ) -> Outcome<()> {
        let fits = |end: Pitched| (width..=LONGEST_PITCH).contains(&end.pitch);
        require(fits(to) && fits(from), Status::INVALID_VALUE)?;
        let start = |end: Pitched, row: usize| {
            end.address.saturating_add(end.pitch.saturating_mul(row) as u64)
        };
        let row =
            |row| [Access::read(start(from, row), width), Access::write(start(to, row), width)];
        let accesses: Vec<_> = (0..rows).flat_map(row).collect();
        self.transfer(stream, "2D copy", &accesses, Reach::Copy, Action::Copy)
    }

    pub(crate) fn copy_batch(
        &mut self,
        stream: StreamId,
        to: &[Address],
        from: &[Address],
        bytes: &[usize],
    ) -> Outcome<()> {
        require(self.options.has(Capability::NewerSymbols), Status::NOT_SUPPORTED)?;
        let whole = to.len() == bytes.len() && from.len() == bytes.len() && !bytes.is_empty();
        require(
            whole && !bytes.contains(&0) && stream.role != Role::Legacy,
            Status::INVALID_VALUE,
        )?;
        let pair =
            |at: usize| [Access::read(from[at], bytes[at]), Access::write(to[at], bytes[at])];
        let accesses: Vec<_> = (0..bytes.len()).flat_map(pair).collect();
        self.transfer(stream, "batch of copies", &accesses, Reach::Copy, Action::Copy)
    }

    pub(crate) fn fill_pattern(
        &mut self,
        stream: StreamId,
        to: Address,
        pattern: &[u8],
        count: usize,
    ) -> Outcome<()> {
        let width = pattern.len();
        require(matches!(width, 2 | 4) && to.is_multiple_of(width as u64), Status::INVALID_VALUE)?;
        let access = Access::write(to, count.checked_mul(width).ok_or(Status::INVALID_VALUE)?);
        let word = std::array::from_fn(|at| pattern[at % width]);
        self.transfer(stream, "fill", &[access], Reach::Fill, Action::Pattern(word))
    }
}
