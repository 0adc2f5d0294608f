//! Makes each block of Rust in the manual and the READMEs a doctest.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
