//! Virtual memory with no policy: addresses that stay while the pages under them come and go.
//!
//! CUDA separates physical memory (`cuMemCreate`) from addresses (`cuMemAddressReserve`), and joins
//! the two by a mapping (`cuMemMap`). This layer gives each of the three an owner:
//!
//! | Type | Owns |
//! |---|---|
//! | [`Page`] | Physical memory, released once no mapping or other handle is left |
//! | [`Reservation`] | Addresses, freed likewise |
//! | [`Space`] | The table of mappings, and the peer devices that each is opened to |
//! | [`Frozen`] | The sole right to change a space, with which its pages are vacated and restored |
//!
//! A page may be mapped at several addresses at once. What to map, where and when is for the layers
//! above to decide, and nothing here knows of them.

mod frozen;
mod host;
mod page;
mod reservation;
mod space;
mod table;

pub(crate) use frozen::{Frozen, MappedPage};
pub use host::memset_ranges;
pub(crate) use page::Page;
pub(crate) use reservation::Reservation;
pub(crate) use space::Space;
pub(crate) use table::Mapping;
