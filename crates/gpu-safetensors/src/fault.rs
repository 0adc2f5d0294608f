//! What can be wrong with the contents of a file.

use std::fmt;

use crate::header::MOST_HEADER_BYTES;

/// What is wrong with a safetensors file or an index. Offsets count from the start of the file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are as the messages show them")]
pub enum Fault {
    /// The file ends within its header.
    CutHeader { needed: u64, file_bytes: u64 },
    /// A tensor ends past the end of the file.
    PastEnd { tensor: String, end: u64, file_bytes: u64 },
    /// The header or the index is longer than the format's limit of 100 MB.
    TooLarge { bytes: u64 },
    /// The file is the placeholder that Git LFS leaves until it has fetched the real one.
    LfsPointer,
    /// The header or the index is not JSON of the right form, or has a name twice.
    Json { message: String },
    /// A tensor's offsets do not hold what its shape and type need, if that is a number of bytes.
    WrongSize { tensor: String, start: u64, end: u64, needed: Option<usize> },
    /// Two tensors share bytes.
    Overlap { first: String, second: String, offset: u64 },
    /// Some bytes belong to no tensor, which the format forbids.
    Unused { offset: u64, bytes: u64 },
    /// The index names a shard that is not within its own folder.
    ShardOutsideFolder { shard: String },
    /// The index names a shard that does not exist.
    MissingShard { shard: String },
    /// The index puts a tensor in a shard that lacks it.
    NotInShard { tensor: String, shard: String },
    /// The file begins as those of another format do.
    OtherFormat { format: &'static str },
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CutHeader { needed, file_bytes } => write!(
                f,
                "the file is cut short: its header needs {needed} bytes, and it has {file_bytes}"
            ),
            Self::PastEnd { tensor, end, file_bytes } => write!(
                f,
                "tensor {} ends at byte {end} of a file of {file_bytes}: the file is cut short, or \
                 the offsets are wrong",
                Quoted(tensor)
            ),
            Self::TooLarge { bytes } => write!(
                f,
                "a header or index of {bytes} bytes is over the limit of {MOST_HEADER_BYTES}"
            ),
            Self::LfsPointer => f.write_str("it is only a Git LFS pointer: run `git lfs pull`"),
            Self::OtherFormat { format } => {
                write!(f, "it is not a safetensors file, and seems to be {format}")
            }
            Self::Json { message } => write!(f, "its JSON is not valid: {}", Printable(message)),
            Self::WrongSize { tensor, start, end, needed } => {
                write!(f, "tensor {} lies from byte {start} to {end}, but ", Quoted(tensor))?;
                write_needed(f, *needed)
            }
            Self::Overlap { first, second, offset } => {
                write!(
                    f,
                    "tensors {} and {} overlap at byte {offset}",
                    Quoted(first),
                    Quoted(second)
                )
            }
            Self::Unused { offset, bytes } => {
                write!(f, "{bytes} bytes from byte {offset} on belong to no tensor")
            }
            Self::ShardOutsideFolder { shard } => {
                write!(f, "the shard {} is not a path within the index's folder", Quoted(shard))
            }
            Self::MissingShard { shard } => write!(f, "the shard {} is missing", Quoted(shard)),
            Self::NotInShard { tensor, shard } => {
                write!(f, "tensor {} is not in its shard {}", Quoted(tensor), Quoted(shard))
            }
        }
    }
}

pub(crate) fn write_needed(f: &mut fmt::Formatter<'_>, needed: Option<usize>) -> fmt::Result {
    match needed {
        Some(needed) => write!(f, "its shape and type need {needed} bytes"),
        None => f.write_str("its shape and type overflow, or end within a byte"),
    }
}

/// A name from a file, in quotes.
pub(crate) struct Quoted<'a>(pub(crate) &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = shorten(self.0, 200);
        write!(f, "{shown:?}{rest}")
    }
}

/// A parser's message, which may quote the file, with whatever could steer a terminal escaped.
struct Printable<'a>(&'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = shorten(self.0, 600);
        for letter in shown.chars() {
            match letter {
                ' '..='~' => write!(f, "{letter}")?,
                _ => write!(f, "{}", letter.escape_debug())?,
            }
        }
        f.write_str(rest)
    }
}

/// At most `most` characters of `text`, and what stands for the rest.
fn shorten(text: &str, most: usize) -> (&str, &'static str) {
    text.char_indices().nth(most).map_or((text, ""), |(at, _)| (&text[..at], "..."))
}
