//! GGUF's blocks that have one level of scales.
//!
//! Where a byte holds several codes, neighbouring bytes hold neighbouring elements: the low fields
//! of a run of bytes come first, and then the next fields of the same run.

use super::narrow::{finite, power_of_two};
use super::{Out, bytes, f16_at, field, put, u32_at};

/// The value of an `f4`, doubled, and with no negative zero: 0, 1, 2, 3, 4, 6, 8, 12, 0, -1 and so on.
#[inline(always)]
fn doubled_f4(code: i32) -> f32 {
    let size = code & 7;
    let size = size + (size - 4).max(0) + 2 * (size - 6).max(0);
    (if code < 8 { size } else { -size }) as f32
}

/// The levels of the `IQ4` types, which lie closer together near zero.
pub(super) static UNEVEN: [f32; 16] =
    [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

/// Gives `value` the place and the code of each of the `2 * N` nibbles in `codes`.
#[inline(always)]
pub(super) fn nibbles<const N: usize>(
    codes: [u8; N],
    out: &mut Out,
    value: impl Fn(usize, i32) -> f32,
) {
    put::<N>(out, 0, |n| value(n, field::<4>(codes[n], 0)));
    put::<N>(out, 1, |n| value(N + n, field::<4>(codes[n], 1)));
}

#[inline(always)]
pub(super) fn q4_0(block: &[u8; 18], out: &mut Out) {
    let scale = f16_at(block, 0);
    nibbles::<16>(bytes(block, 2), out, |_, code| scale * (code - 8) as f32);
}

#[inline(always)]
pub(super) fn q4_1(block: &[u8; 20], out: &mut Out) {
    let (scale, least) = (f16_at(block, 0), f16_at(block, 2));
    nibbles::<16>(bytes(block, 4), out, |_, code| scale * code as f32 + least);
}

#[inline(always)]
fn with_fifth_bit(code: i32, fifth_bits: u32, n: usize) -> i32 {
    code | if fifth_bits & 1 << n == 0 { 0 } else { 16 }
}

#[inline(always)]
pub(super) fn q5_0(block: &[u8; 22], out: &mut Out) {
    let (scale, high) = (f16_at(block, 0), u32_at(block, 2));
    nibbles::<16>(bytes(block, 6), out, |n, code| {
        scale * (with_fifth_bit(code, high, n) - 16) as f32
    });
}

#[inline(always)]
pub(super) fn q5_1(block: &[u8; 24], out: &mut Out) {
    let (scale, least, high) = (f16_at(block, 0), f16_at(block, 2), u32_at(block, 4));
    nibbles::<16>(bytes(block, 8), out, |n, code| {
        scale * with_fifth_bit(code, high, n) as f32 + least
    });
}

#[inline(always)]
pub(super) fn q8_0(block: &[u8; 34], out: &mut Out) {
    let (scale, codes) = (f16_at(block, 0), bytes::<32>(block, 2));
    put::<32>(out, 0, |n| scale * f32::from(codes[n] as i8));
}

/// A byte is a fraction of 256 whose leading digits in base 3 are up to five codes.
#[inline(always)]
pub(super) fn tq1_0(block: &[u8; 54], out: &mut Out) {
    #[inline(always)]
    fn digits<const N: usize>(codes: [u8; N], count: usize, scale: f32, out: &mut Out) {
        for (place, shift) in [1, 3, 9, 27, 81].into_iter().enumerate().take(count) {
            let digit = |n: usize| (i32::from(codes[n].wrapping_mul(shift)) * 3) >> 8;
            put::<N>(out, place, |n| scale * (digit(n) - 1) as f32);
        }
    }
    let scale = f16_at(block, 52);
    digits::<32>(bytes(block, 0), 5, scale, out);
    digits::<16>(bytes(block, 32), 5, scale, &mut out[160..]);
    digits::<4>(bytes(block, 48), 4, scale, &mut out[240..]);
}

#[inline(always)]
pub(super) fn tq2_0(block: &[u8; 66], out: &mut Out) {
    let scale = f16_at(block, 64);
    for group in 0..8 {
        let codes = bytes::<32>(block, group / 4 * 32);
        put::<32>(out, group, |n| scale * (field::<2>(codes[n], group % 4) - 1) as f32);
    }
}

#[inline(always)]
pub(super) fn iq4_nl(block: &[u8; 18], out: &mut Out) {
    let scale = f16_at(block, 0);
    nibbles::<16>(bytes(block, 2), out, |_, code| scale * UNEVEN[code as usize]);
}

#[inline(always)]
pub(super) fn mxfp4(block: &[u8; 17], out: &mut Out) {
    let half_scale = power_of_two(i32::from(block[0]) - 128);
    nibbles::<16>(bytes(block, 1), out, |_, code| half_scale * doubled_f4(code));
}

/// Each 16 elements have a scale that is an `f8_e4m3` without its sign. Its NaN counts as zero.
#[inline(always)]
pub(super) fn nvfp4(block: &[u8; 36], out: &mut Out) {
    static HALVED: [f32; 128] = finite(4, 3, 8);
    for (group, &code) in block[..4].iter().enumerate() {
        let half_scale = if code == 0x7f { 0.0 } else { HALVED[usize::from(code & 0x7f)] };
        let (codes, out) = (bytes::<8>(block, 4 + 8 * group), &mut out[16 * group..]);
        nibbles(codes, out, |_, code| half_scale * doubled_f4(code));
    }
}
