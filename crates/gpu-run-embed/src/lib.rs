//! The macro by which `gpu-run` carries its shared library. It is of no use to other crates.
//!
//! `cargo install` keeps only programs, so the library has to be inside one. Cargo builds it as a
//! dependency, but stable Cargo tells nobody except the compiler where it has put it. A macro runs
//! inside the compiler, and can read that from its command line.

use std::{env, fs};

use proc_macro::TokenStream;

/// The bytes of the `cdylib` of the named dependency, as a `&[u8]`. They are empty if there is none,
/// as under `cargo check` or on a target without shared libraries.
#[doc(hidden)]
#[proc_macro]
pub fn shared_library_of(name: TokenStream) -> TokenStream {
    let prefix = format!("{name}=");
    // A long command line comes in a file, one argument to a line.
    let mut arguments =
        env::args_os().filter_map(|it| it.into_string().ok()).flat_map(|argument| {
            match argument.strip_prefix('@').and_then(|file| fs::read_to_string(file).ok()) {
                Some(lines) => lines.lines().map(str::to_owned).collect(),
                None => vec![argument],
            }
        });
    let library = arguments.find_map(|argument| {
        let library = format!("{}.so", argument.strip_prefix(&prefix)?.strip_suffix(".rlib")?);
        fs::canonicalize(library).ok()?.into_os_string().into_string().ok()
    });
    let bytes =
        library.map_or("&[]".to_owned(), |path| format!("::core::include_bytes!({path:?})"));
    bytes.parse().unwrap_or_default()
}
