//! Hiding the functions of our library that the machine's driver lacks.
//!
//! A program asks `dlsym` for a new function to learn whether the driver has it. So our copy of the
//! library may export only what the driver does. The loader passes over a symbol that is local.
#![forbid(unsafe_code)]

use std::ffi::CStr;

const SECTION: usize = 64;
const SYMBOL: usize = 24;
const SHT_DYNSYM: usize = 11;
/// The symbol's type and binding, for a function that is global and for one that is local.
const GLOBAL_FUNCTION: u8 = 0x12;
const LOCAL_FUNCTION: u8 = 0x02;

/// `library`, a 64-bit little-endian ELF file, with only the exports that `is_wanted`.
pub(crate) fn keep(library: &[u8], is_wanted: impl Fn(&str) -> bool) -> Option<Vec<u8>> {
    let field = |offset: usize, len: usize| {
        let bytes = library.get(offset..offset + len)?;
        Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    };
    let (sections, count) = (field(40, 8)?, field(60, 2)?);
    let section = |index: usize| sections + index * SECTION;
    let table = (0..count).map(section).find(|table| field(table + 4, 4) == Some(SHT_DYNSYM))?;
    let (start, len) = (field(table + 24, 8)?, field(table + 32, 8)?);
    let names = field(section(field(table + 40, 4)?) + 24, 8)?;

    let mut copy = library.to_vec();
    for symbol in (start..start + len).step_by(SYMBOL) {
        let name = CStr::from_bytes_until_nul(library.get(names + field(symbol, 4)?..)?).ok()?;
        let (is_defined, kind) = (field(symbol + 6, 2)? != 0, copy.get_mut(symbol + 4)?);
        if is_defined && *kind == GLOBAL_FUNCTION && !is_wanted(name.to_str().ok()?) {
            *kind = LOCAL_FUNCTION;
        }
    }
    Some(copy)
}
