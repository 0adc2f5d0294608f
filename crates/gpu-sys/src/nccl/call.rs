//! One operation, as NCCL takes it.

use super::{RawComm, bindings as c};
use crate::{Address, RawStream, Version};

macro_rules! data_types {
    ($($(#[$doc:meta])* $variant:ident = $code:ident, $name:literal, $size:literal;)*) => {
        /// The type of an operation's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType { $(#[doc = concat!("`", $name, "`.")] $(#[$doc])* $variant,)* }

        impl DataType {
            /// The bytes of one element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            /// Its name, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub(super) fn code(self) -> c::ncclDataType_t {
                match self { $(Self::$variant => c::$code,)* }
            }
        }
    };
}

data_types! {
    I8 = ncclInt8, "i8", 1;
    U8 = ncclUint8, "u8", 1;
    I32 = ncclInt32, "i32", 4;
    U32 = ncclUint32, "u32", 4;
    I64 = ncclInt64, "i64", 8;
    U64 = ncclUint64, "u64", 8;
    F16 = ncclFloat16, "f16", 2;
    Bf16 = ncclBfloat16, "bf16", 2;
    F32 = ncclFloat32, "f32", 4;
    F64 = ncclFloat64, "f64", 8;
    /// Four bits of exponent and three of mantissa, with no infinity.
    F8E4M3 = ncclFloat8e4m3, "f8e4m3", 1;
    /// Five bits of exponent and two of mantissa.
    F8E5M2 = ncclFloat8e5m2, "f8e5m2", 1;
}

impl DataType {
    /// The oldest supported NCCL that has it.
    pub const fn since(self) -> Version {
        match self {
            Self::F8E4M3 | Self::F8E5M2 => Version::new(2, 24),
            _ => super::api::OLDEST,
        }
    }
}

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction<T> {
    /// Their sum. Integers wrap.
    Sum,
    /// Their product. Integers wrap.
    Product,
    /// The least.
    Min,
    /// The greatest.
    Max,
    /// Their sum, divided by the number of ranks.
    Average,
    /// Their sum, after each rank has multiplied its own by the factor that it gives.
    ScaledSum(T),
}

impl<T> Reduction<T> {
    /// Its name, such as `sum`.
    pub const fn name(&self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::Average => "average",
            Self::ScaledSum(_) => "scaled_sum",
        }
    }

    /// The same reduction, with any factor converted.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Reduction<U> {
        match self {
            Self::Sum => Reduction::Sum,
            Self::Product => Reduction::Product,
            Self::Min => Reduction::Min,
            Self::Max => Reduction::Max,
            Self::Average => Reduction::Average,
            Self::ScaledSum(factor) => Reduction::ScaledSum(convert(factor)),
        }
    }
}

/// Which NCCL function to call. A reduction's factor is one element, at the start of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pattern {
    /// `ncclAllReduce`.
    AllReduce(Reduction<[u8; 8]>),
    /// `ncclReduce`, to this root.
    Reduce(Reduction<[u8; 8]>, u32),
    /// `ncclReduceScatter`. The count is the output's.
    ReduceScatter(Reduction<[u8; 8]>),
    /// `ncclBroadcast`, from this root.
    Broadcast(u32),
    /// `ncclAllGather`. The count is the input's.
    AllGather,
    /// `ncclSend`, to this rank.
    Send(u32),
    /// `ncclRecv`, from this rank.
    Receive(u32),
}

impl Pattern {
    /// Its reduction, if it has one.
    pub const fn reduction(self) -> Option<Reduction<[u8; 8]>> {
        match self {
            Self::AllReduce(how) | Self::Reduce(how, _) | Self::ReduceScatter(how) => Some(how),
            _ => None,
        }
    }
}

/// The arguments of one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// The communicator.
    pub comm: RawComm,
    /// A stream of the communicator's device.
    pub stream: RawStream,
    /// What to do.
    pub pattern: Pattern,
    /// The type of the elements.
    pub data_type: DataType,
    /// How many elements.
    pub count: usize,
    /// What is read. Ignored where this rank reads nothing.
    pub input: Address,
    /// What is written. Ignored where this rank writes nothing.
    pub output: Address,
}
