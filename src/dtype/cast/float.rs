//! Casts between floats, in portable code that compilers vectorise: every `if` is a select.
//!
//! Each format converts to and from `f32`, and a cast is one step of each.

use std::ops::Range;

use super::{Kernel, array};
use crate::dtype::DType;

// Parts of an `f32`.
const SIGN: u32 = 1 << 31;
pub(super) const MAGNITUDE: u32 = !SIGN;
const INFINITY: u32 = f32::INFINITY.to_bits();
pub(super) const QUIET: u32 = 1 << 22;
const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const FRACTION: u32 = (1 << FRACTION_BITS) - 1;

/// The fraction bits that an `f64` has beyond those of an `f32`.
const EXTRA_BITS: u32 = f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS;

/// A float format. Values pass between formats as the bits of an `f32`.
pub(super) trait Float {
    const DTYPE: DType;
    const SIZE: usize = Self::DTYPE.size();
    /// The magnitudes that do not fit.
    const TOO_LARGE: Range<u32> = 0..0;

    fn read(element: &[u8]) -> u32;
    fn write(bits: u32, out: &mut [u8]);
}

/// A set of instructions to convert with.
pub(super) trait Instructions {
    fn convert<S: Float, D: Float>(src: &[u8], dst: &mut [u8]) -> bool;
}

/// Whatever the compiler makes of the loop, for the features of the function that it lands in.
pub(super) struct Portable;

impl Instructions for Portable {
    #[inline(always)]
    fn convert<S: Float, D: Float>(src: &[u8], dst: &mut [u8]) -> bool {
        let mut overflows = false;
        for (element, out) in src.chunks_exact(S::SIZE).zip(dst.chunks_exact_mut(D::SIZE)) {
            let bits = S::read(element);
            overflows |= D::TOO_LARGE.contains(&(bits & MAGNITUDE));
            D::write(bits, out);
        }
        !overflows
    }
}

/// The kernel for two different dtypes, if both are floats.
pub(super) fn kernel<I: Instructions>(from: DType, to: DType) -> Option<Kernel> {
    match from {
        DType::F64 if to == DType::F32 => Some(f64_to_f32),
        DType::F64 => kernel_from::<I, F64>(to),
        DType::F32 => kernel_from::<I, F32>(to),
        DType::F16 => kernel_from::<I, F16>(to),
        DType::BF16 => kernel_from::<I, BF16>(to),
        DType::F8E4M3 => kernel_from::<I, F8E4M3>(to),
        DType::F8E5M2 => kernel_from::<I, F8E5M2>(to),
        _ => None,
    }
}

fn kernel_from<I: Instructions, S: Float>(to: DType) -> Option<Kernel> {
    match to {
        DType::F64 => Some(I::convert::<S, F64>),
        DType::F32 => Some(I::convert::<S, F32>),
        DType::F16 => Some(I::convert::<S, F16>),
        DType::BF16 => Some(I::convert::<S, BF16>),
        DType::F8E4M3 => Some(I::convert::<S, F8E4M3>),
        DType::F8E5M2 => Some(I::convert::<S, F8E5M2>),
        _ => None,
    }
}

/// The one cast that ends at the `f32` step, which must therefore round to nearest.
fn f64_to_f32(src: &[u8], dst: &mut [u8]) -> bool {
    let mut overflows = false;
    for (element, out) in src.as_chunks().0.iter().zip(dst.as_chunks_mut().0) {
        let value = f64::from_le_bytes(*element);
        let nearest = value as f32;
        overflows |= nearest.is_infinite() & value.is_finite();
        *out = if value.is_nan() { narrow_nan(value) } else { nearest.to_bits() }.to_le_bytes();
    }
    !overflows
}

/// `as` would leave the sign and the payload to the processor.
#[inline(always)]
fn narrow_nan(nan: f64) -> u32 {
    let (high, fraction) = ((nan.to_bits() >> 32) as u32, (nan.to_bits() >> EXTRA_BITS) as u32);
    (high & SIGN) | INFINITY | QUIET | (fraction & FRACTION)
}

#[inline(always)]
fn is_nan(bits: u32) -> bool {
    bits & MAGNITUDE > INFINITY
}

/// Drops the low `count` bits, rounding to nearest even.
#[inline(always)]
fn round_off(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + ((bits >> count) & 1)) >> count
}

struct F64;

impl Float for F64 {
    const DTYPE: DType = DType::F64;

    /// Rounds to odd. The last bit then records that something was lost, so that the rounding to a
    /// narrower format that follows gives what one rounding would.
    #[inline(always)]
    fn read(element: &[u8]) -> u32 {
        let value = f64::from_le_bytes(array(element));
        let nearest = value as f32;
        let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
        let odd = truncated | u32::from(f64::from(nearest) != value);
        if value.is_nan() { narrow_nan(value) } else { odd }
    }

    #[inline(always)]
    fn write(bits: u32, out: &mut [u8]) {
        let payload = u64::from((bits | QUIET) & FRACTION) << EXTRA_BITS;
        let nan = (u64::from(bits & SIGN) << 32) | f64::INFINITY.to_bits() | payload;
        let wide = if is_nan(bits) { nan } else { f64::from(f32::from_bits(bits)).to_bits() };
        out.copy_from_slice(&wide.to_le_bytes());
    }
}

struct F32;

impl Float for F32 {
    const DTYPE: DType = DType::F32;

    #[inline(always)]
    fn read(element: &[u8]) -> u32 {
        u32::from_le_bytes(array(element))
    }

    #[inline(always)]
    fn write(bits: u32, out: &mut [u8]) {
        out.copy_from_slice(&bits.to_le_bytes());
    }
}

struct BF16;

impl Float for BF16 {
    const DTYPE: DType = DType::BF16;
    const TOO_LARGE: Range<u32> = 0x7f7f_8000..INFINITY;

    #[inline(always)]
    fn read(element: &[u8]) -> u32 {
        let bits = u32::from(u16::from_le_bytes(array(element))) << 16;
        if is_nan(bits) { bits | QUIET } else { bits }
    }

    #[inline(always)]
    fn write(bits: u32, out: &mut [u8]) {
        let narrow = if is_nan(bits) { (bits | QUIET) >> 16 } else { round_off(bits, 16) };
        out.copy_from_slice(&(narrow as u16).to_le_bytes());
    }
}

/// A format with fewer exponent bits than `f32`.
struct Narrow<const EXPONENT: u32, const DIGITS: u32>;

type F16 = Narrow<5, 10>;
type F8E5M2 = Narrow<5, 2>;
type F8E4M3 = Narrow<4, 3>;

impl<const EXPONENT: u32, const DIGITS: u32> Narrow<EXPONENT, DIGITS> {
    const SIGN: u32 = 1 << (EXPONENT + DIGITS);
    const DROPPED: u32 = FRACTION_BITS - DIGITS;
    /// What turns this format's exponent into that of `f32`, in place.
    const REBIAS: u32 = (128 - (1 << (EXPONENT - 1))) << FRACTION_BITS;
    const LEAST_NORMAL: u32 = Self::REBIAS + (1 << FRACTION_BITS);
    /// The `f32` whose last place is worth this format's least subnormal. Adding it to a small
    /// value rounds that value, and leaves it in the low bits.
    const ANCHOR: u32 = Self::LEAST_NORMAL + (Self::DROPPED << FRACTION_BITS);
    /// The first magnitude that is not finite: the infinity, or in `f8_e4m3` the only NaN.
    const SPECIAL: u32 = match Self::DTYPE {
        DType::F8E4M3 => Self::SIGN - 1,
        _ => Self::SIGN - (1 << DIGITS),
    };
}

impl<const EXPONENT: u32, const DIGITS: u32> Float for Narrow<EXPONENT, DIGITS> {
    const DTYPE: DType = match DIGITS {
        10 => DType::F16,
        3 => DType::F8E4M3,
        _ => DType::F8E5M2,
    };
    const TOO_LARGE: Range<u32> = match Self::DTYPE {
        DType::F16 => 65520_f32.to_bits()..INFINITY,
        // 464 is a tie that rounds down, and there is no infinity.
        DType::F8E4M3 => 464_f32.to_bits() + 1..INFINITY + 1,
        _ => 61440_f32.to_bits()..INFINITY,
    };

    #[inline(always)]
    fn read(element: &[u8]) -> u32 {
        let narrow: u32 = match Self::SIZE {
            1 => element[0].into(),
            _ => u16::from_le_bytes(array(element)).into(),
        };
        let magnitude = narrow & (Self::SIGN - 1);
        let shifted = magnitude << Self::DROPPED;
        let subnormal = f32::from_bits(Self::ANCHOR + magnitude) - f32::from_bits(Self::ANCHOR);
        let finite =
            if magnitude < 1 << DIGITS { subnormal.to_bits() } else { shifted + Self::REBIAS };
        let special = shifted | INFINITY | if shifted & FRACTION == 0 { 0 } else { QUIET };
        let sign = (narrow & Self::SIGN) << (31 - EXPONENT - DIGITS);
        sign | if magnitude < Self::SPECIAL { finite } else { special }
    }

    #[inline(always)]
    fn write(bits: u32, out: &mut [u8]) {
        let magnitude = bits & MAGNITUDE;
        let anchored = f32::from_bits(magnitude) + f32::from_bits(Self::ANCHOR);
        let subnormal = anchored.to_bits().wrapping_sub(Self::ANCHOR);
        let normal = round_off(magnitude.wrapping_sub(Self::REBIAS), Self::DROPPED);
        let finite = if magnitude < Self::LEAST_NORMAL { subnormal } else { normal };
        let payload = if is_nan(bits) { ((bits | QUIET) & FRACTION) >> Self::DROPPED } else { 0 };
        let sign = (bits & SIGN) >> (31 - EXPONENT - DIGITS);
        let narrow = sign | if magnitude < INFINITY { finite } else { Self::SPECIAL | payload };
        out.copy_from_slice(&narrow.to_le_bytes()[..Self::SIZE]);
    }
}
