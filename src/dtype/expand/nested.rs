//! GGUF's blocks of 256 whose groups of 16 or 32 each have a small integer, which times the block's
//! scale is the group's scale.

use super::simple::{UNEVEN, nibbles};
use super::{Out, bytes, f16_at, field, put, u16_at};

/// The two-bit fields of a group of 16, in the 64 bytes at `at`: its bytes, and which field of them.
#[inline(always)]
fn two_bits(block: &[u8], at: usize, group: usize) -> ([u8; 16], usize) {
    (bytes(block, at + group / 8 * 32 + group % 2 * 16), group / 2 % 4)
}

#[inline(always)]
pub(super) fn q2_k(block: &[u8; 84], out: &mut Out) {
    let (scale, offset) = (f16_at(block, 80), f16_at(block, 82));
    for (group, &both) in block[..16].iter().enumerate() {
        let scale = scale * field::<4>(both, 0) as f32;
        let offset = offset * field::<4>(both, 1) as f32;
        let (codes, place) = two_bits(block, 16, group);
        put::<16>(out, group, |n| scale * field::<2>(codes[n], place) as f32 - offset);
    }
}

#[inline(always)]
pub(super) fn q3_k(block: &[u8; 110], out: &mut Out) {
    let scale = f16_at(block, 108);
    for group in 0..16 {
        let low = field::<4>(block[96 + group % 8], group / 8);
        let high = field::<2>(block[104 + group % 4], group / 4);
        let scale = scale * ((low | high << 4) - 32) as f32;
        let ((codes, place), third) =
            (two_bits(block, 32, group), bytes::<16>(block, group % 2 * 16));
        let code = |n: usize| field::<2>(codes[n], place) | field::<1>(third[n], group / 2) << 2;
        put::<16>(out, group, |n| scale * (code(n) - 4) as f32);
    }
}

/// The scale and the offset of each group of 32, from the start of a `Q4_K` or `Q5_K` block.
///
/// Their integers have six bits. The first four of each kind have a byte each. The others have a
/// nibble, and the two spare bits of those bytes.
#[inline(always)]
fn scales_and_offsets(block: &[u8]) -> [(f32, f32); 8] {
    let (scale, offset, packed) = (f16_at(block, 0), f16_at(block, 2), bytes::<12>(block, 4));
    let mut groups = [(0.0, 0.0); 8];
    for (group, both) in groups.iter_mut().enumerate() {
        let integer = |kind: usize| match packed[4 * kind + group % 4] {
            own if group < 4 => field::<6>(own, 0) as f32,
            lender => (field::<4>(packed[4 + group], kind) | field::<2>(lender, 3) << 4) as f32,
        };
        *both = (scale * integer(0), offset * integer(1));
    }
    groups
}

#[inline(always)]
pub(super) fn q4_k(block: &[u8; 144], out: &mut Out) {
    for (group, (scale, offset)) in scales_and_offsets(block).into_iter().enumerate() {
        let codes = bytes::<32>(block, 16 + group / 2 * 32);
        put::<32>(out, group, |n| scale * field::<4>(codes[n], group % 2) as f32 - offset);
    }
}

#[inline(always)]
pub(super) fn q5_k(block: &[u8; 176], out: &mut Out) {
    let fifth = bytes::<32>(block, 16);
    for (group, (scale, offset)) in scales_and_offsets(block).into_iter().enumerate() {
        let codes = bytes::<32>(block, 48 + group / 2 * 32);
        let code = |n: usize| field::<4>(codes[n], group % 2) | field::<1>(fifth[n], group) << 4;
        put::<32>(out, group, |n| scale * code(n) as f32 - offset);
    }
}

#[inline(always)]
pub(super) fn q6_k(block: &[u8; 210], out: &mut Out) {
    let scale = f16_at(block, 208);
    for (group, &integer) in block[192..208].iter().enumerate() {
        let scale = scale * f32::from(integer as i8);
        let low = bytes::<16>(block, group / 8 * 64 + group % 4 * 16);
        let (high, place) = two_bits(block, 128, group);
        let code = |n: usize| field::<4>(low[n], group / 4 % 2) | field::<2>(high[n], place) << 4;
        put::<16>(out, group, |n| scale * (code(n) - 32) as f32);
    }
}

#[inline(always)]
pub(super) fn iq4_xs(block: &[u8; 136], out: &mut Out) {
    let (scale, high) = (f16_at(block, 0), i32::from(u16_at(block, 2)));
    for group in 0..8 {
        let integer = field::<4>(block[4 + group / 2], group % 2) | (high >> (2 * group) & 3) << 4;
        let scale = scale * (integer - 32) as f32;
        let (codes, out) = (bytes::<16>(block, 8 + 16 * group), &mut out[32 * group..]);
        nibbles(codes, out, |_, code| scale * UNEVEN[code as usize]);
    }
}
