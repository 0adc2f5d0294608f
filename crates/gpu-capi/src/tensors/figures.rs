//! One device's statistics, in the shape that PyTorch reports them.

use gpu_alloc::{RawHoldings, RawSpan};

use crate::heaps::ALIGNMENT;

/// The heap keeps blocks up to this size on pages of their own.
const LARGEST_SMALL: usize = 2 << 20;

/// One quantity over time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpurtCounter {
    /// Its value now.
    pub current: i64,
    /// The most that it has been since the peaks were reset.
    pub peak: i64,
    /// The sum of its rises since the totals were reset.
    pub allocated: i64,
    /// The sum of its falls since then.
    pub freed: i64,
}

/// Statistics of one device's tensors. Each array holds the whole, the small blocks and the large ones.
/// Fields are only ever added at the end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpurtTensorStatistics {
    /// The number of live blocks.
    pub allocation: [GpurtCounter; 3],
    /// Those, and the freed ones that wait for a recorded stream.
    pub active: [GpurtCounter; 3],
    /// The bytes of the live blocks, after rounding.
    pub allocated_bytes: [GpurtCounter; 3],
    /// The bytes of the active blocks.
    pub active_bytes: [GpurtCounter; 3],
    /// The bytes of the live blocks, as requested.
    pub requested_bytes: [GpurtCounter; 3],
    /// The bytes taken from the driver.
    pub reserved_bytes: [GpurtCounter; 3],
    /// How often the heap has been seen to grow.
    pub growths: i64,
    /// How often it has been seen to shrink.
    pub releases: i64,
    /// The allocations that have found no room.
    pub refusals: i64,
}

/// A value for the whole, the small blocks and the large ones.
type Split = [i64; 3];

/// A number of blocks and their bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Amount {
    blocks: Split,
    bytes: Split,
}

#[derive(Default)]
pub(super) struct Figures {
    /// The heap's own, but for the peaks, which are those of the sum with `beside`.
    own: GpurtTensorStatistics,
    /// What the framework's own allocator last reported.
    beside: GpurtTensorStatistics,
    /// Freed and still active. Some may have finished since the heap was last asked.
    awaited: Amount,
    /// What the device's heap and its regions were last seen to hold.
    held: [RawHoldings; 2],
}

pub(super) fn rounded(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGNMENT)
}

impl Amount {
    fn of_block(requested: usize) -> Self {
        let bytes = rounded(requested);
        Self { blocks: split(bytes, 1), bytes: split(bytes, bytes) }
    }

    /// The amount of the blocks that have these sizes.
    pub(super) fn of_blocks(sizes: impl Iterator<Item = usize>) -> Self {
        sizes.map(Self::of_block).fold(Self::default(), Self::plus)
    }

    pub(super) fn of_spans(spans: &[RawSpan]) -> Self {
        Self::of_blocks(spans.iter().map(|span| span.bytes))
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self { blocks: add(self.blocks, other.blocks), bytes: add(self.bytes, other.bytes) }
    }
}

/// `value`, under the whole and under the class of a block of `bytes`.
fn split(bytes: usize, value: usize) -> Split {
    let value = value as i64;
    if bytes <= LARGEST_SMALL { [value, value, 0] } else { [value, 0, value] }
}

fn add(left: Split, right: Split) -> Split {
    std::array::from_fn(|class| left[class] + right[class])
}

fn current(counters: &[GpurtCounter; 3]) -> Split {
    counters.map(|counter| counter.current)
}

fn set(counters: &mut [GpurtCounter; 3], values: Split) {
    for (counter, value) in counters.iter_mut().zip(values) {
        let change = value - std::mem::replace(&mut counter.current, value);
        counter.allocated += change.max(0);
        counter.freed += (-change).max(0);
    }
}

fn shift(counters: &mut [GpurtCounter; 3], by: Split, sign: i64) {
    set(counters, add(current(counters), by.map(|value| sign * value)));
}

impl GpurtTensorStatistics {
    fn counters(&mut self) -> impl Iterator<Item = &mut GpurtCounter> {
        let Self { allocation, active, allocated_bytes, active_bytes, .. } = self;
        let (requested, reserved) = (&mut self.requested_bytes, &mut self.reserved_bytes);
        [allocation, active, allocated_bytes, active_bytes, requested, reserved]
            .into_iter()
            .flatten()
    }
}

impl Figures {
    pub(super) fn note_allocation(&mut self, requested: usize) {
        self.count(requested, 1);
    }

    pub(super) fn note_free(&mut self, requested: usize) {
        self.count(requested, -1);
    }

    /// Notes the free of a block that stays active for now.
    pub(super) fn note_awaited_free(&mut self, requested: usize) {
        self.awaited = self.awaited.plus(Amount::of_block(requested));
        self.count(requested, -1);
    }

    pub(super) fn note_refusal(&mut self) {
        self.own.refusals += 1;
    }

    pub(super) fn note_holdings(&mut self, of_heap: RawHoldings) {
        self.set_held([of_heap, self.held[1]]);
    }

    pub(super) fn note_regions(&mut self, of_regions: RawHoldings) {
        self.set_held([self.held[0], of_regions]);
    }

    fn set_held(&mut self, [heap, regions]: [RawHoldings; 2]) {
        self.held = [heap, regions];
        let (small, large) = (heap.small + regions.small, heap.large + regions.large);
        let (held, before) = ((small + large) as i64, self.own.reserved_bytes[0].current);
        self.own.growths += i64::from(held > before);
        self.own.releases += i64::from(held < before);
        set(&mut self.own.reserved_bytes, [held, small as i64, large as i64]);
        self.raise_peaks();
    }

    pub(super) fn note_beside(&mut self, beside: GpurtTensorStatistics) {
        self.beside = beside;
        self.raise_peaks();
    }

    pub(super) fn set_awaited(&mut self, awaited: Amount) {
        self.awaited = awaited;
        self.update_active();
    }

    pub(super) fn has_awaited(&self) -> bool {
        self.awaited != Amount::default()
    }

    /// Whether a new block would raise the peak of active bytes on the word of `awaited`, which may be stale.
    pub(super) fn peak_depends_on_awaited(&self, requested: usize) -> bool {
        let (own, beside) = (self.own.active_bytes[0], self.beside.active_bytes[0]);
        self.has_awaited() && own.current + beside.current + requested as i64 > own.peak
    }

    pub(super) fn reserved_beside(&self) -> usize {
        self.beside.reserved_bytes[0].current.max(0) as usize
    }

    /// The figures of both allocators together.
    pub(super) fn total(&self) -> GpurtTensorStatistics {
        let (mut total, mut beside) = (self.own, self.beside);
        for (total, beside) in total.counters().zip(beside.counters()) {
            total.current += beside.current;
            total.allocated += beside.allocated;
            total.freed += beside.freed;
        }
        total
    }

    pub(super) fn reset_peaks(&mut self) {
        self.own.counters().for_each(|counter| counter.peak = 0);
        self.raise_peaks();
    }

    pub(super) fn reset_totals(&mut self) {
        self.own.counters().for_each(|counter| (counter.allocated, counter.freed) = (0, 0));
        (self.own.growths, self.own.releases, self.own.refusals) = (0, 0, 0);
    }

    fn count(&mut self, requested: usize, sign: i64) {
        let Amount { blocks, bytes } = Amount::of_block(requested);
        shift(&mut self.own.allocation, blocks, sign);
        shift(&mut self.own.allocated_bytes, bytes, sign);
        shift(&mut self.own.requested_bytes, split(requested, requested), sign);
        self.update_active();
    }

    fn update_active(&mut self) {
        let own = &mut self.own;
        set(&mut own.active, add(current(&own.allocation), self.awaited.blocks));
        set(&mut own.active_bytes, add(current(&own.allocated_bytes), self.awaited.bytes));
    }

    fn raise_peaks(&mut self) {
        for (own, beside) in self.own.counters().zip(self.beside.counters()) {
            own.peak = own.peak.max(own.current + beside.current);
        }
    }
}
