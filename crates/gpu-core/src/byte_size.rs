//! Sizes as people read and write them.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A number of bytes, shown and parsed with units.
///
/// `KiB`, `MiB`, `GiB` and `TiB` are powers of 1024, as are the bare `K`, `M`, `G` and `T`. `KB`,
/// `MB`, `GB` and `TB` are powers of 1000. Case does not matter.
///
/// ```
/// use gpu_core::ByteSize;
///
/// assert_eq!("1.5 GiB".parse::<ByteSize>()?, ByteSize(3 << 29));
/// assert_eq!(ByteSize(3 << 29).to_string(), "1.50 GiB");
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub usize);

impl ByteSize {
    /// Parses `text`; an error names `setting` as its origin.
    pub(crate) fn parse(text: &str, setting: &'static str) -> Result<Self> {
        bytes(text).map(Self).ok_or_else(|| Error::BadSize { setting, text: text.into() })
    }
}

fn bytes(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = (&text[..digits], text[digits..].trim_start());
    let scale: u128 = match unit.as_bytes() {
        [] | b"b" => 1,
        [prefix, suffix @ ..] => {
            let power = b"kmgt".iter().position(|letter| letter == prefix)? as u32 + 1;
            match suffix {
                b"" | b"i" | b"ib" => 1024u128.pow(power),
                b"b" => 1000u128.pow(power),
                _ => return None,
            }
        }
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if scale == 1 && !fraction.is_empty() {
        return None;
    }
    let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(scale)?;
    (scaled / 10u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, "the value")
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() as usize / 10;
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
        let value = self.0 as f64 / (1u64 << (10 * power)) as f64;
        f.pad(&format!("{value:.*} {unit}", if power == 0 { 0 } else { 2 }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_units_exactly() {
        let cases = [
            ("0", 0),
            ("12 b", 12),
            ("8GiB", 8 << 30),
            (" 8g ", 8 << 30),
            ("2Mi", 2 << 20),
            ("1.1GB", 1_100_000_000),
            (".5k", 512),
        ];
        for (text, size) in cases {
            assert_eq!(bytes(text), Some(size), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_not_a_size() {
        for text in
            ["", "GiB", "-1", "1.5", "1..2G", "1,5G", "8 gigs", "1e9", "99999999999TiB", "8é"]
        {
            assert_eq!(bytes(text), None, "{text}");
        }
    }

    #[test]
    fn shows_every_magnitude() {
        let shown = [0, 1023, 1024, usize::MAX].map(|bytes| ByteSize(bytes).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.00 KiB", "16.00 EiB"]);
    }
}
