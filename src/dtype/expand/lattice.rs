//! GGUF's blocks of 256 in which each run of 8 elements is one or two points of a fixed lattice.
//!
//! The lattices are ggml's. `scripts/make_gguf_grids.py` writes them.

use half::f16;

use super::{Out, bytes, f16_at, field, put, u16_at, u32_at};

static IQ1: &[u8; 2048 * 8] = include_bytes!("grids/iq1_s.bin");
static IQ2_XXS: &[u8; 256 * 8] = include_bytes!("grids/iq2_xxs.bin");
static IQ2_XS: &[u8; 512 * 8] = include_bytes!("grids/iq2_xs.bin");
static IQ2_S: &[u8; 1024 * 8] = include_bytes!("grids/iq2_s.bin");
static IQ3_XXS: &[u8; 256 * 4] = include_bytes!("grids/iq3_xxs.bin");
static IQ3_S: &[u8; 512 * 4] = include_bytes!("grids/iq3_s.bin");

/// A point whose index has `low` for its low byte.
#[inline(always)]
fn point<const N: usize>(lattice: &[u8], low: u8, high: i32) -> [u8; N] {
    bytes(lattice, N * (usize::from(low) | (high as usize) << 8))
}

#[inline(always)]
fn joined([a, b, c, d]: [u8; 4], [e, f, g, h]: [u8; 4]) -> [u8; 8] {
    [a, b, c, d, e, f, g, h]
}

/// Writes a run, with each element negated whose bit is set in `signs`.
#[inline(always)]
fn put_signed(out: &mut Out, run: usize, scale: f32, point: [u8; 8], signs: u8) {
    static FACTORS: [[f32; 8]; 256] = {
        let (mut factors, mut n) = ([[1.0; 8]; 256], 0);
        while n < 8 * 256 {
            factors[n / 8][n % 8] = if (n / 8) >> (n % 8) & 1 == 0 { 1.0 } else { -1.0 };
            n += 1;
        }
        factors
    };
    let factors = FACTORS[usize::from(signs)];
    put::<8>(out, run, |n| scale * f32::from(point[n]) * factors[n]);
}

/// Seven stored signs, and the eighth that makes the number of negative ones even.
#[inline(always)]
fn even_signs(bits: u32) -> u8 {
    let seven = bits as u8 & 0x7f;
    seven | (seven.count_ones() as u8) << 7
}

#[inline(always)]
pub(super) fn iq2_xxs(block: &[u8; 66], out: &mut Out) {
    let scale = f16_at(block, 0);
    for group in 0..8 {
        let (indices, rest) = (bytes::<4>(block, 2 + 8 * group), u32_at(block, 6 + 8 * group));
        let scale = scale * (0.5 + (rest >> 28) as f32) * 0.25;
        for (n, index) in indices.into_iter().enumerate() {
            put_signed(
                out,
                4 * group + n,
                scale,
                point(IQ2_XXS, index, 0),
                even_signs(rest >> (7 * n)),
            );
        }
    }
}

#[inline(always)]
pub(super) fn iq2_xs(block: &[u8; 74], out: &mut Out) {
    let scale = f16_at(block, 0);
    for run in 0..32 {
        let scale = scale * (0.5 + field::<4>(block[66 + run / 4], run / 2 % 2) as f32) * 0.25;
        let [low, high] = bytes(block, 2 + 2 * run);
        let point = point(IQ2_XS, low, field::<1>(high, 0));
        put_signed(out, run, scale, point, even_signs(u32::from(high >> 1)));
    }
}

#[inline(always)]
pub(super) fn iq2_s(block: &[u8; 82], out: &mut Out) {
    let scale = f16_at(block, 0);
    for run in 0..32 {
        let scale = scale * (0.5 + field::<4>(block[74 + run / 4], run / 2 % 2) as f32) * 0.25;
        let point = point(IQ2_S, block[2 + run], field::<2>(block[66 + run / 4], run % 4));
        put_signed(out, run, scale, point, block[34 + run]);
    }
}

#[inline(always)]
pub(super) fn iq3_xxs(block: &[u8; 98], out: &mut Out) {
    let scale = f16_at(block, 0);
    for run in 0..32 {
        let rest = u32_at(block, 66 + run / 4 * 4);
        let scale = scale * (0.5 + (rest >> 28) as f32) * 0.5;
        let half = |n: usize| point(IQ3_XXS, block[2 + 2 * run + n], 0);
        put_signed(out, run, scale, joined(half(0), half(1)), even_signs(rest >> (7 * (run % 4))));
    }
}

#[inline(always)]
pub(super) fn iq3_s(block: &[u8; 110], out: &mut Out) {
    let scale = f16_at(block, 0);
    for run in 0..32 {
        let scale = scale * (1 + 2 * field::<4>(block[106 + run / 8], run / 4 % 2)) as f32;
        let high = |n: usize| field::<1>(block[66 + run / 4], run % 4 * 2 + n);
        let half = |n: usize| point(IQ3_S, block[2 + 2 * run + n], high(n));
        put_signed(out, run, scale, joined(half(0), half(1)), block[74 + run]);
    }
}

/// Writes a run of -1, 0 and 1, all shifted by an eighth, down if `is_lowered`.
#[inline(always)]
fn put_shifted(out: &mut Out, run: usize, scale: f32, point: [u8; 8], is_lowered: bool) {
    let shift = if is_lowered { -0.125 } else { 0.125 };
    put::<8>(out, run, |n| scale * (f32::from(point[n] as i8) + shift));
}

#[inline(always)]
pub(super) fn iq1_s(block: &[u8; 50], out: &mut Out) {
    let scale = f16_at(block, 0);
    for run in 0..32 {
        let rest = i32::from(u16_at(block, 34 + run / 4 * 2));
        let scale = scale * (2 * (rest >> 12 & 7) + 1) as f32;
        let point = point(IQ1, block[2 + run], rest >> (3 * (run % 4)) & 7);
        put_shifted(out, run, scale, point, rest >> 15 == 1);
    }
}

#[inline(always)]
pub(super) fn iq1_m(block: &[u8; 56], out: &mut Out) {
    // The block's scale is spread over the top nibbles of the four words of the groups' scales.
    let word = |n: usize| u16_at(block, 48 + 2 * n);
    let scale = f16::from_bits((0..4).map(|n| word(n) >> 12 << (4 * n)).sum()).to_f32_const();
    for run in 0..32 {
        let scale = scale * f32::from(2 * (word(run / 8) >> (3 * (run / 2 % 4)) & 7) + 1);
        let rest = field::<4>(block[32 + run / 2], run % 2);
        put_shifted(out, run, scale, point(IQ1, block[run], rest & 7), rest >> 3 == 1);
    }
}
