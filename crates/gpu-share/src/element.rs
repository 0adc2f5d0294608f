//! The names by which processes agree on a type.

use crate::Pod;

/// A type of element, with its name in safetensors' spelling. The feature `half` adds that crate's
/// types, and a program can add its own.
pub trait Element: Pod {
    /// Such as `F32` or `BF16`.
    const DTYPE: &'static str;
}

macro_rules! named {
    ($($element:ty = $name:literal,)*) => {$(
        impl Element for $element {
            const DTYPE: &'static str = $name;
        }
    )*};
}

named!(u8 = "U8", u16 = "U16", u32 = "U32", u64 = "U64", f32 = "F32",);
named!(i8 = "I8", i16 = "I16", i32 = "I32", i64 = "I64", f64 = "F64",);
#[cfg(feature = "half")]
named!(half::f16 = "F16", half::bf16 = "BF16",);
