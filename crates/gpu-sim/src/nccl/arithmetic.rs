//! Reductions on every element type. Ranks are combined in order, with a rounding after each.

use gpu_sys::nccl::{DataType, Reduction};

/// Each rank's reduction, which carries its own factor, and its bytes.
type Inputs = [(Reduction<[u8; 8]>, Vec<u8>)];

/// A floating-point format narrower than `f32`.
#[derive(Clone, Copy)]
struct Narrow {
    mantissa: u32,
    bias: i32,
    sign: u16,
    /// The bits of the largest finite value.
    largest: u16,
    /// What too large a value becomes: infinity, or for fp8 the largest, as on the device.
    overflow: u16,
    infinity: Option<u16>,
}

impl Narrow {
    const F16: Self = Self::ieee(5, 10);
    const BF16: Self = Self::ieee(8, 7);
    const E5M2: Self = Self { overflow: 0x7b, ..Self::ieee(5, 2) };
    const E4M3: Self = Self { largest: 0x7e, overflow: 0x7e, infinity: None, ..Self::ieee(4, 3) };

    const fn ieee(exponent: u32, mantissa: u32) -> Self {
        let infinity = ((1 << exponent) - 1) << mantissa;
        let (bias, sign) = ((1 << (exponent - 1)) - 1, 1 << (exponent + mantissa));
        let (largest, overflow) = (infinity - 1, infinity);
        Self { mantissa, bias, sign, largest, overflow, infinity: Some(infinity) }
    }

    /// The distance between neighbours that have this exponent field, 1 or more.
    fn step(self, field: i32) -> f64 {
        f64::from_bits(((1023 + field - self.bias - self.mantissa as i32) as u64) << 52)
    }

    fn decode(self, bits: u16) -> f64 {
        let size = bits & !self.sign;
        let field = i32::from(size >> self.mantissa).max(1);
        let value = match size {
            _ if self.infinity == Some(size) => f64::INFINITY,
            _ if size > self.largest => f64::NAN,
            _ => f64::from(i32::from(size) - ((field - 1) << self.mantissa)) * self.step(field),
        };
        if bits & self.sign == 0 { value } else { -value }
    }

    fn encode(self, value: f64) -> u16 {
        if value.is_nan() {
            return self.sign - 1;
        }
        let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
        let field = (exponent + self.bias).clamp(1, 2 * self.bias + 2);
        let steps = (value.abs() / self.step(field)).round_ties_even();
        let size = steps + f64::from((field - 1) << self.mantissa);
        let size = if size > f64::from(self.largest) { self.overflow } else { size as u16 };
        size | if value.is_sign_negative() { self.sign } else { 0 }
    }
}

/// Combines the ranks' bytes, element by element.
pub(super) fn reduce(data_type: DataType, inputs: &Inputs) -> Vec<u8> {
    let size = data_type.size();
    let narrow = |format: Narrow| {
        floats(inputs, size, |bits| format.decode(bits as u16), |x| format.encode(x).into())
    };
    match data_type {
        DataType::F64 => floats(inputs, size, f64::from_bits, f64::to_bits),
        DataType::F32 => {
            let decode = |bits| f32::from_bits(bits as u32).into();
            floats(inputs, size, decode, |x| (x as f32).to_bits().into())
        }
        DataType::F16 => narrow(Narrow::F16),
        DataType::Bf16 => narrow(Narrow::BF16),
        DataType::F8E4M3 => narrow(Narrow::E4M3),
        DataType::F8E5M2 => narrow(Narrow::E5M2),
        DataType::I8 | DataType::I32 | DataType::I64 => integers(inputs, size, true),
        _ => integers(inputs, size, false),
    }
}

fn floats(
    inputs: &Inputs,
    size: usize,
    decode: impl Fn(u64) -> f64,
    encode: impl Fn(f64) -> u64,
) -> Vec<u8> {
    let ranks = inputs.len() as f64;
    let first = |how, bits| match how {
        // NCCL averages floats by scaling first, so that the sum cannot overflow.
        Reduction::Average => encode(decode(bits) * decode(encode(1.0 / ranks))),
        Reduction::ScaledSum(factor) => encode(decode(bits) * decode(factor)),
        _ => bits,
    };
    let combine = |how, a, b| {
        let (a, b) = (decode(a), decode(b));
        encode(match how {
            Reduction::Product => a * b,
            Reduction::Min => a.min(b),
            Reduction::Max => a.max(b),
            _ => a + b,
        })
    };
    fold(inputs, size, first, combine, |_, bits| bits)
}

fn integers(inputs: &Inputs, size: usize, signed: bool) -> Vec<u8> {
    let spare = 128 - 8 * size as u32;
    let value = |bits: u64| match u128::from(bits) << spare {
        high if signed => high as i128 >> spare,
        high => (high >> spare) as i128,
    };
    let first = |how, bits: u64| match how {
        Reduction::ScaledSum(factor) => bits.wrapping_mul(factor),
        _ => bits,
    };
    let combine = |how, a: u64, b: u64| match how {
        Reduction::Product => a.wrapping_mul(b),
        Reduction::Min => value(a).min(value(b)) as u64,
        Reduction::Max => value(a).max(value(b)) as u64,
        _ => a.wrapping_add(b),
    };
    let last = |how, bits| match how {
        Reduction::Average => (value(bits) / inputs.len() as i128) as u64,
        _ => bits,
    };
    fold(inputs, size, first, combine, last)
}

/// Elements travel as their bits, in the low bytes of a `u64`.
fn fold(
    inputs: &Inputs,
    size: usize,
    first: impl Fn(Reduction<u64>, u64) -> u64,
    combine: impl Fn(Reduction<u64>, u64, u64) -> u64,
    last: impl Fn(Reduction<u64>, u64) -> u64,
) -> Vec<u8> {
    let bits = |bytes: &[u8]| bytes[..size].iter().rfold(0, |all, &b| all << 8 | u64::from(b));
    let how = |rank: usize| inputs[rank].0.map(|factor| bits(&factor));
    let element = |at: usize| {
        let own = |rank: usize| first(how(rank), bits(&inputs[rank].1[at..]));
        let all = (1..inputs.len()).fold(own(0), |all, rank| combine(how(0), all, own(rank)));
        last(how(0), all).to_le_bytes().into_iter().take(size)
    };
    (0..inputs[0].1.len()).step_by(size).flat_map(element).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn narrow_formats_have_their_known_limits_and_every_value_survives() {
        let formats = [
            (Narrow::F16, 65504.0, 0x3c00),
            (Narrow::BF16, f64::from(f32::from_bits(0x7f7f_0000)), 0x3f80),
            (Narrow::E4M3, 448.0, 0x38),
            (Narrow::E5M2, 57344.0, 0x3c),
        ];
        for (format, largest, one) in formats {
            assert_eq!((format.decode(format.largest), format.encode(1.0)), (largest, one));
            for bits in (0..=format.largest).flat_map(|bits| [bits, bits | format.sign]) {
                assert_eq!(format.encode(format.decode(bits)), bits);
            }
            assert_eq!(format.encode(f64::INFINITY), format.overflow);
            assert!(format.decode(format.encode(f64::NAN)).is_nan());
        }
        // Ties go to the even neighbour.
        assert_eq!([17.0, 19.0].map(|x| Narrow::E4M3.decode(Narrow::E4M3.encode(x))), [16.0, 20.0]);
    }

    #[test]
    fn integers_wrap_and_keep_their_sign() {
        let of = |data_type, how| reduce(data_type, &[(how, vec![200, 3]), (how, vec![100, 4])]);
        assert_eq!(of(DataType::U8, Reduction::Sum), [44, 7]);
        assert_eq!(of(DataType::U8, Reduction::Max), [200, 4]);
        assert_eq!(of(DataType::I8, Reduction::Max), [100, 4]);
        assert_eq!(of(DataType::I8, Reduction::Average), [22, 3]);
    }
}
