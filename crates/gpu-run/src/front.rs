//! The *front*: a shared library with the driver's name, no code, and two dependencies.
//!
//! The loader looks for a symbol in a library and then in its dependencies, in order. With ours first
//! and the real driver second, a program gets our function where we have one and the driver's
//! otherwise, whether it was linked to the driver or calls `dlsym`. So nothing needs to hook `dlsym`.
//!
//! The front must name the driver by its full path, which is known only on the machine that runs it.
//! That may have no linker, so the few hundred bytes of ELF are written here.
#![forbid(unsafe_code)]

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const HEADER: usize = 64;
const SEGMENT: usize = 56;
const SEGMENTS: usize = 3;
const SYMBOL: usize = 24;
/// A hash table of one bucket and one chain, both empty.
const EMPTY_HASH: [u32; 4] = [1, 1, 0, 0];

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
/// Without it, the loader would make the stack executable.
const PT_GNU_STACK: u32 = 0x6474_e551;
const READ_AND_WRITE: u32 = 6;

const DT_NULL: usize = 0;
const DT_NEEDED: usize = 1;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_STRSZ: usize = 10;
const DT_SYMENT: usize = 11;
const DT_SONAME: usize = 14;
const DT_FLAGS_1: usize = 0x6fff_fffb;
/// After a `dlclose` of the front, the driver's name would lead to the driver itself.
const DF_1_NODELETE: usize = 8;

/// The ELF header of `library`, if that is a 64-bit little-endian one.
pub(crate) fn header_of(library: &[u8]) -> Option<[u8; HEADER]> {
    library.first_chunk().copied().filter(|header| header.starts_with(b"\x7fELF\x02\x01"))
}

/// A library called `name` that needs `files`, for the same machine as `header`.
pub(crate) fn library(mut header: [u8; HEADER], name: &str, files: &[&Path]) -> Vec<u8> {
    let mut strings = vec![0];
    let mut add_string = |text: &[u8]| {
        let offset = strings.len();
        strings.extend(text.iter().chain(&[0]));
        offset
    };
    let mut tags = vec![[DT_SONAME, add_string(name.as_bytes())], [DT_FLAGS_1, DF_1_NODELETE]];
    tags.extend(files.iter().map(|file| [DT_NEEDED, add_string(file.as_os_str().as_bytes())]));

    // The tables come in the order of these offsets, which are their addresses too.
    let symbols = HEADER + SEGMENTS * SEGMENT;
    let hash = symbols + SYMBOL;
    let text = hash + size_of_val(&EMPTY_HASH);
    let dynamic = (text + strings.len()).next_multiple_of(8);
    tags.extend([
        [DT_SYMTAB, symbols],
        [DT_SYMENT, SYMBOL],
        [DT_HASH, hash],
        [DT_STRTAB, text],
        [DT_STRSZ, strings.len()],
        [DT_NULL, 0],
    ]);
    let end = dynamic + 16 * tags.len();

    // No entry point, the segments right after the header, and no sections.
    header[24..48].copy_from_slice(&words(&[0, HEADER, 0]));
    header[56..].copy_from_slice(&(SEGMENTS as u64).to_le_bytes());
    let mut file = header.to_vec();
    let segments: [_; SEGMENTS] = [
        (PT_LOAD, 0, end, 1 << 16),
        (PT_DYNAMIC, dynamic, end - dynamic, 8),
        (PT_GNU_STACK, 0, 0, 16),
    ];
    for (kind, start, len, alignment) in segments {
        file.extend([kind, READ_AND_WRITE].into_iter().flat_map(u32::to_le_bytes));
        file.extend(words(&[start, start, start, len, len, alignment]));
    }
    file.resize(hash, 0);
    file.extend(EMPTY_HASH.into_iter().flat_map(u32::to_le_bytes).chain(strings));
    file.resize(dynamic, 0);
    file.extend(words(tags.as_flattened()));
    file
}

fn words(values: &[usize]) -> Vec<u8> {
    values.iter().flat_map(|&value| (value as u64).to_le_bytes()).collect()
}
