//! Who holds each block of a pool, for kernels that find their blocks in a table.
//!
//! Work is judged when it is enqueued, but a table can be read only when the kernel runs. So the launch
//! *claims* all that it may reach: whatever the holders among its arguments have at that moment. The claims
//! are checked for races like any access, and the blocks in the table are later checked against the claims.

use std::collections::HashMap;
use std::thread::{self, ThreadId};

use gpu_sys::Address;

use crate::Access;
use crate::range_map::{RangeMap, Span};

#[derive(Default)]
pub(crate) struct Holders {
    /// By address: the holder, and the count at which it got the range.
    held: RangeMap<(u64, u64)>,
    count: u64,
    arguments: HashMap<ThreadId, Arguments>,
}

/// The holders that one thread has bound for its next launch or replay.
#[derive(Default)]
struct Arguments {
    bound: Vec<Bound>,
    /// A launch has used them. They serve further launches until the thread binds another.
    launched: bool,
}

struct Bound {
    base: Address,
    holder: u64,
    writes: bool,
    /// What the holder gets later is not ordered before the launch, so it is not claimed.
    count: u64,
}

impl Holders {
    pub(super) fn hold(&mut self, span: Span, holder: Option<u64>) {
        self.count += 1;
        match holder {
            Some(holder) => self.held.set(span, (holder, self.count)),
            None => self.held.remove(span),
        }
    }

    pub(super) fn bind(&mut self, base: Address, holder: u64, writes: bool) {
        let arguments = self.arguments.entry(thread::current().id()).or_default();
        if std::mem::take(&mut arguments.launched) {
            arguments.bound.clear();
        }
        arguments.bound.push(Bound { base, holder, writes, count: self.count });
    }

    pub(crate) fn note_launch(&mut self) {
        if !self.arguments.is_empty()
            && let Some(arguments) = self.arguments.get_mut(&thread::current().id())
        {
            arguments.launched = true;
        }
    }

    /// What a kernel that this thread launches now may reach from `base`, in address order.
    pub(crate) fn claims(&self, base: Address) -> Vec<Access> {
        let mut claims = Vec::<Access>::new();
        let Some(arguments) = self.arguments.get(&thread::current().id()) else { return claims };
        for (span, &(holder, since)) in self.held.within(base..Address::MAX) {
            let covers = |bound: &&Bound| {
                (bound.base, bound.holder) == (base, holder) && since <= bound.count
            };
            let modes = arguments.bound.iter().filter(covers).map(|bound| bound.writes);
            let Some(writes) = modes.max() else { continue };
            match claims.last_mut() {
                Some(last) if (last.end(), last.writes) == (span.start, writes) => {
                    last.bytes += span.end - span.start;
                }
                _ => claims.push(Access::claim(span, writes)),
            }
        }
        claims
    }
}
