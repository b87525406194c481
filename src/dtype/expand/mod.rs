//! The real values of quantised dtypes, as `f32`, with the same bits as ggml gives.
//!
//! Each block type is a function from one block to its values. They are written as loops of a fixed
//! length, which the compiler turns into vector instructions. Rust never fuses a multiplication with
//! an addition, so every processor rounds alike.

mod lattice;
mod narrow;
mod nested;
mod simple;

use half::f16;

use super::DType;
use super::vectors::{fetch_ahead, vectorised};

/// Little-endian `f32`s, at any address.
type Out = [[u8; 4]];

/// Fills `dst` with the values of the whole blocks in `src`.
pub(super) fn expand(dtype: DType, src: &[u8], dst: &mut [u8]) {
    macro_rules! each_block {
        ($($dtype:ident => $block:path,)*) => {
            match dtype {
                $(DType::$dtype => vectorised(#[inline(always)] || {
                    const DTYPE: DType = DType::$dtype;
                    let blocks = src.as_chunks::<{ DTYPE.size() }>().0;
                    let values = dst.as_chunks_mut().0.as_chunks_mut::<{ DTYPE.block_len() }>().0;
                    for (block, out) in blocks.iter().zip(values) {
                        $block(block, out);
                    }
                }),)*
                _ => unreachable!("{dtype} is not quantised"),
            }
        };
    }
    each_block! {
        F4 => narrow::f4,
        F6E2M3 => narrow::f6_e2m3,
        F6E3M2 => narrow::f6_e3m2,
        F8E8M0 => narrow::f8_e8m0,
        F8E4M3Fnuz => narrow::f8_e4m3fnuz,
        F8E5M2Fnuz => narrow::f8_e5m2fnuz,
        Q4_0 => simple::q4_0,
        Q4_1 => simple::q4_1,
        Q5_0 => simple::q5_0,
        Q5_1 => simple::q5_1,
        Q8_0 => simple::q8_0,
        TQ1_0 => simple::tq1_0,
        TQ2_0 => simple::tq2_0,
        IQ4_NL => simple::iq4_nl,
        MXFP4 => simple::mxfp4,
        NVFP4 => simple::nvfp4,
        Q2_K => nested::q2_k,
        Q3_K => nested::q3_k,
        Q4_K => nested::q4_k,
        Q5_K => nested::q5_k,
        Q6_K => nested::q6_k,
        IQ4_XS => nested::iq4_xs,
        IQ1_S => lattice::iq1_s,
        IQ1_M => lattice::iq1_m,
        IQ2_XXS => lattice::iq2_xxs,
        IQ2_XS => lattice::iq2_xs,
        IQ2_S => lattice::iq2_s,
        IQ3_XXS => lattice::iq3_xxs,
        IQ3_S => lattice::iq3_s,
    }
}

/// Writes the `group`th run of `N` values.
#[inline(always)]
fn put<const N: usize>(out: &mut Out, group: usize, value: impl Fn(usize) -> f32) {
    let out = &mut out[group * N..][..N];
    (0..N / 16).for_each(|line| fetch_ahead(&out[16 * line]));
    for (n, out) in out.iter_mut().enumerate() {
        *out = value(n).to_le_bytes();
    }
    // Or the compiler takes one value from each of several runs for a vector, at a third of the speed.
    if N >= 8 {
        std::hint::black_box(());
    }
}

/// The `N` bytes at `at`.
#[inline(always)]
fn bytes<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    *block[at..].first_chunk().expect("it lies in the block")
}

#[inline(always)]
fn u16_at(block: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(bytes(block, at))
}

#[inline(always)]
fn u32_at(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes(block, at))
}

#[inline(always)]
fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_bits(u16_at(block, at)).to_f32_const()
}

/// The `n`th field of `WIDTH` bits in a byte, from the low end.
#[inline(always)]
fn field<const WIDTH: usize>(byte: u8, n: usize) -> i32 {
    i32::from(byte) >> (WIDTH * n) & ((1 << WIDTH) - 1)
}
