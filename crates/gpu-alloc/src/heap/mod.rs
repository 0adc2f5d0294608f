//! The default allocator.
//!
//! Each stream has a *lane*: an arena of its own under a lock of its own, where a warm allocation
//! and free begin and end. A request that its lane cannot serve is a *miss*. It takes the heap's
//! central lock, and gets memory from the *depot*, which moves free memory between lanes, or from
//! the *backing*, which gets more from the driver.
//!
//! Each part imports only from the parts before it:
//!
//! | Part | Job |
//! |---|---|
//! | `statistics`, `settings`, `slack` | The figures, the fixed choices, and how much more than it needs the heap may hold |
//! | `backing` | Growing and shrinking, by pages or by slabs. It deals in extents, never in lanes |
//! | `lane` | One stream's memory, and the warm path |
//! | `depot` | The streams, and free memory on its way from one to another |
//! | `ledger` | The accounts of limits, counters and budgets |
//! | `state` | All of these behind their locks |
//! | `trim`, `reclaim`, `miss`, `charge` | Giving memory back; serving what a lane could not, and counting it |
//! | `sleep` | What a region asks of its heap |
//! | `handle`, `account` | The `Allocator`s, and how long a heap lives |
//! | `public`, `builder`, `raw` | The interfaces, by buffer and by address |
//!
//! The central lock comes before any lane's, no two lanes are locked together, and no driver call is
//! made with a lane locked. Calls that map or release memory are made with neither.

mod account;
mod backing;
mod builder;
mod charge;
mod depot;
mod handle;
mod lane;
mod ledger;
mod miss;
mod public;
mod raw;
mod reclaim;
mod settings;
mod slack;
mod sleep;
mod state;
mod statistics;
mod trim;

pub(crate) use account::Account;
pub(crate) use backing::is_refusal;
pub use builder::HeapBuilder;
pub(crate) use handle::{HeapHandle, HeapRef};
pub(crate) use ledger::{Figures, Terms};
pub use public::Heap;
pub use raw::{RawCapture, RawHeap, RawHoldings, RawSpan, SpanState};
pub use statistics::HeapStatistics;
