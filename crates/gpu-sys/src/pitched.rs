//! The geometry of a two-dimensional copy.

use crate::Address;

/// One end of a two-dimensional copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pitched {
    /// Where the first row starts.
    pub address: Address,
    /// The bytes from the start of one row to the start of the next.
    pub pitch: usize,
}
