//! Floats of eight bits or fewer, each looked up in a table of all its values.

use super::{Out, field, put};

/// Every value of a float whose codes are all finite. Any bit above its exponent is its sign.
pub(super) const fn finite<const CODES: usize>(
    exponent: u32,
    mantissa: u32,
    bias: i32,
) -> [f32; CODES] {
    let (mut values, mut code) = ([0.0; CODES], 0);
    while code < CODES {
        let power = (code >> mantissa & ((1 << exponent) - 1)) as i32;
        let digits = code & ((1 << mantissa) - 1) | if power > 0 { 1 << mantissa } else { 0 };
        let step = if power > 0 { power } else { 1 } - bias - mantissa as i32;
        let magnitude = digits as f32 * power_of_two(step);
        values[code] = if code >> (exponent + mantissa) == 0 { magnitude } else { -magnitude };
        code += 1;
    }
    values
}

/// For an `exponent` from -149 to 127.
#[inline(always)]
pub(super) const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(if exponent < -126 {
        1 << (exponent + 149)
    } else {
        ((exponent + 127) as u32) << 23
    })
}

/// `f32::NAN` does not promise its bits.
const NAN: f32 = f32::from_bits(0x7fc0_0000);

/// The `fnuz` floats have their one NaN where the negative zero would be.
const fn fnuz(exponent: u32, mantissa: u32) -> [f32; 256] {
    let mut values = finite(exponent, mantissa, 1 << (exponent - 1));
    values[0x80] = NAN;
    values
}

#[inline(always)]
pub(super) fn f4(&[pair]: &[u8; 1], out: &mut Out) {
    static VALUES: [f32; 16] = finite(2, 1, 1);
    put::<2>(out, 0, |n| VALUES[field::<4>(pair, n) as usize]);
}

#[inline(always)]
fn f6(values: &[f32; 64], &[a, b, c]: &[u8; 3], out: &mut Out) {
    let codes = u32::from_le_bytes([a, b, c, 0]) as usize;
    put::<4>(out, 0, |n| values[codes >> (6 * n) & 63]);
}

#[inline(always)]
pub(super) fn f6_e2m3(block: &[u8; 3], out: &mut Out) {
    f6(&const { finite(2, 3, 1) }, block, out);
}

#[inline(always)]
pub(super) fn f6_e3m2(block: &[u8; 3], out: &mut Out) {
    f6(&const { finite(3, 2, 3) }, block, out);
}

#[inline(always)]
pub(super) fn f8_e8m0(&[code]: &[u8; 1], out: &mut Out) {
    put::<1>(out, 0, |_| if code == 0xff { NAN } else { power_of_two(i32::from(code) - 127) });
}

#[inline(always)]
pub(super) fn f8_e4m3fnuz(&[code]: &[u8; 1], out: &mut Out) {
    static VALUES: [f32; 256] = fnuz(4, 3);
    put::<1>(out, 0, |_| VALUES[usize::from(code)]);
}

#[inline(always)]
pub(super) fn f8_e5m2fnuz(&[code]: &[u8; 1], out: &mut Out) {
    static VALUES: [f32; 256] = fnuz(5, 2);
    put::<1>(out, 0, |_| VALUES[usize::from(code)]);
}
