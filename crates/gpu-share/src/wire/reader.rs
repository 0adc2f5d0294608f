//! Taking apart bytes that another process wrote. Numbers are little-endian.

use crate::{Error, Result};

pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    pub(super) fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        let left = self.0.len();
        let cut =
            || Error::malformed(format!("{count} more bytes are needed, and {left} are left"));
        self.0.split_off(..count).ok_or_else(cut)
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N)?);
        Ok(array)
    }

    pub(super) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// A size or a count, which takes eight bytes.
    pub(super) fn size(&mut self) -> Result<usize> {
        let size = u64::from_le_bytes(self.array()?);
        size.try_into().map_err(|_| Error::malformed(format!("{size} is no size")))
    }

    pub(super) fn text(&mut self) -> Result<&'a str> {
        let length = self.size()?;
        str::from_utf8(self.bytes(length)?).map_err(|_| Error::malformed("a name is not UTF-8"))
    }

    /// A count and that many items. Memory is taken only for the items that are there.
    pub(super) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        (0..self.size()?).map(|_| item(self)).collect()
    }

    pub(super) fn end(self) -> Result<()> {
        match self.0.len() {
            0 => Ok(()),
            left => Err(Error::malformed(format!("{left} bytes follow its end"))),
        }
    }
}

pub(super) fn put_size(to: &mut Vec<u8>, size: usize) {
    to.extend((size as u64).to_le_bytes());
}

pub(super) fn put_text(to: &mut Vec<u8>, text: &str) {
    put_size(to, text.len());
    to.extend(text.as_bytes());
}
