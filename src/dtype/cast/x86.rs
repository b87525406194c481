//! Float casts with AVX-512 and AVX2. Each falls back to the next where the processor lacks it.
//!
//! `f32`, `f16` and `bf16` are written out by hand. The other formats, and the elements after the
//! last whole vector, take the portable loop, which is compiled here with the same features.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::float::{Float, Instructions, MAGNITUDE, Portable, QUIET};
use crate::dtype::DType;
use crate::dtype::vectors::Vector;

pub(super) struct Avx512;

impl Instructions for Avx512 {
    fn convert<S: Float, D: Float>(src: &[u8], dst: &mut [u8]) -> bool {
        if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
            // SAFETY: the processor has the features.
            return unsafe { avx512::convert::<S, D>(src, dst) };
        }
        Avx2::convert::<S, D>(src, dst)
    }
}

pub(super) struct Avx2;

impl Instructions for Avx2 {
    fn convert<S: Float, D: Float>(src: &[u8], dst: &mut [u8]) -> bool {
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            // SAFETY: the processor has the features.
            return unsafe { avx2::convert::<S, D>(src, dst) };
        }
        Portable::convert::<S, D>(src, dst)
    }
}

/// How many of the elements in `src` go through the hand-written loop.
#[inline(always)]
fn by_hand<S: Float, D: Float>(src: &[u8], lanes: usize) -> usize {
    let written = |dtype| matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
    if written(S::DTYPE) && written(D::DTYPE) { src.len() / S::SIZE / lanes * lanes } else { 0 }
}

/// Whether no lane met a magnitude that is too large, given each lane's least wrapping distance
/// above the start of that range. Keeping that minimum is cheaper than comparing with both ends.
#[inline(always)]
fn all_fit<D: Float, V: Vector>(distances: V) -> bool {
    let bytes = &mut [0; 64][..size_of::<V>()];
    distances.store(bytes);
    let width = D::TOO_LARGE.end - D::TOO_LARGE.start;
    bytes.as_chunks().0.iter().all(|&lane| u32::from_le_bytes(lane) >= width)
}

mod avx512 {
    use super::*;

    const LANES: usize = 16;

    #[target_feature(enable = "avx512f,avx512bw")]
    pub(super) fn convert<S: Float, D: Float>(src: &[u8], dst: &mut [u8]) -> bool {
        let count = by_hand::<S, D>(src, LANES);
        let (src, src_rest) = src.split_at(count * S::SIZE);
        let (dst, dst_rest) = dst.split_at_mut(count * D::SIZE);
        let too_large = _mm512_set1_epi32(D::TOO_LARGE.start as i32);
        let mut distances = _mm512_set1_epi32(-1);
        let outs = dst.chunks_exact_mut(LANES * D::SIZE);
        for (elements, out) in src.chunks_exact(LANES * S::SIZE).zip(outs) {
            let bits = read::<S>(elements);
            let magnitude = _mm512_and_si512(bits, _mm512_set1_epi32(MAGNITUDE as i32));
            distances = _mm512_min_epu32(distances, _mm512_sub_epi32(magnitude, too_large));
            write::<D>(bits, out);
        }
        all_fit::<D, _>(distances) & Portable::convert::<S, D>(src_rest, dst_rest)
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn read<S: Float>(elements: &[u8]) -> __m512i {
        match S::DTYPE {
            DType::F16 => _mm512_castps_si512(_mm512_cvtph_ps(Vector::load(elements))),
            DType::BF16 => {
                let bits = _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(Vector::load(elements)));
                quiet_nan_or(bits, bits)
            }
            _ => Vector::load(elements),
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn write<D: Float>(bits: __m512i, out: &mut [u8]) {
        match D::DTYPE {
            DType::F16 => {
                _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm512_castsi512_ps(bits)).store(out);
            }
            // The instruction for this flushes subnormals to zero.
            DType::BF16 => {
                let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
                let bias = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
                let rounded = quiet_nan_or(bits, _mm512_add_epi32(bits, bias));
                _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded)).store(out);
            }
            _ => bits.store(out),
        }
    }

    /// The NaNs of `bits` made quiet, and `other` in the other lanes.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn quiet_nan_or(bits: __m512i, other: __m512i) -> __m512i {
        let values = _mm512_castsi512_ps(bits);
        let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(values, values);
        _mm512_mask_or_epi32(other, nan, bits, _mm512_set1_epi32(QUIET as i32))
    }
}

mod avx2 {
    use super::*;

    const LANES: usize = 8;

    #[target_feature(enable = "avx2,f16c")]
    pub(super) fn convert<S: Float, D: Float>(src: &[u8], dst: &mut [u8]) -> bool {
        let count = by_hand::<S, D>(src, LANES);
        let (src, src_rest) = src.split_at(count * S::SIZE);
        let (dst, dst_rest) = dst.split_at_mut(count * D::SIZE);
        let too_large = _mm256_set1_epi32(D::TOO_LARGE.start as i32);
        let mut distances = _mm256_set1_epi32(-1);
        let outs = dst.chunks_exact_mut(LANES * D::SIZE);
        for (elements, out) in src.chunks_exact(LANES * S::SIZE).zip(outs) {
            let bits = read::<S>(elements);
            let magnitude = _mm256_and_si256(bits, _mm256_set1_epi32(MAGNITUDE as i32));
            distances = _mm256_min_epu32(distances, _mm256_sub_epi32(magnitude, too_large));
            write::<D>(bits, out);
        }
        all_fit::<D, _>(distances) & Portable::convert::<S, D>(src_rest, dst_rest)
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    fn read<S: Float>(elements: &[u8]) -> __m256i {
        match S::DTYPE {
            DType::F16 => _mm256_castps_si256(_mm256_cvtph_ps(Vector::load(elements))),
            DType::BF16 => {
                let bits = _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(Vector::load(elements)));
                let quiet = _mm256_and_si256(is_nan(bits), _mm256_set1_epi32(QUIET as i32));
                _mm256_or_si256(bits, quiet)
            }
            _ => Vector::load(elements),
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    fn write<D: Float>(bits: __m256i, out: &mut [u8]) {
        match D::DTYPE {
            DType::F16 => {
                _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(_mm256_castsi256_ps(bits)).store(out);
            }
            DType::BF16 => {
                let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                let bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
                let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(QUIET as i32));
                let rounded = _mm256_blendv_epi8(_mm256_add_epi32(bits, bias), quiet, is_nan(bits));
                let narrow = _mm256_srli_epi32::<16>(rounded);
                let high = _mm256_extracti128_si256::<1>(narrow);
                _mm_packus_epi32(_mm256_castsi256_si128(narrow), high).store(out);
            }
            _ => bits.store(out),
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn is_nan(bits: __m256i) -> __m256i {
        let values = _mm256_castsi256_ps(bits);
        _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(values, values))
    }
}
