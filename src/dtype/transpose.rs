//! Transposing a matrix whose elements have `N` bytes.
#![allow(unsafe_code)]

/// The fewest rows and columns that a matrix must have.
pub(crate) const TILE: usize = 32;

/// The result's shape, and the elements from one row to the next on either side.
#[derive(Clone, Copy)]
pub(crate) struct Transpose {
    pub rows: usize,
    pub columns: usize,
    pub from: usize,
    pub to: usize,
}

/// Where each of the steps starts that cover `len`. The last overlaps the one before it.
fn starts(len: usize, step: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(step)).map(move |n| (n * step).min(len - step))
}

impl Transpose {
    pub fn run<const N: usize>(self, source: &[[u8; N]], out: &mut [[u8; N]]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            let (source, out) = (source.as_flattened(), out.as_flattened_mut());
            // SAFETY: the processor has the feature.
            return unsafe {
                match N {
                    1 => avx2::transpose::<16>(self, source, out),
                    2 => avx2::transpose::<8>(self, source, out),
                    4 => avx2::transpose::<4>(self, source, out),
                    _ => avx2::transpose::<2>(self, source, out),
                }
            };
        }
        self.in_tiles(source, out);
    }

    /// Copies a tile at a time, so that both sides are used in whole cache lines.
    fn in_tiles<const N: usize>(self, source: &[[u8; N]], out: &mut [[u8; N]]) {
        let mut tile = [[[0; N]; TILE]; TILE];
        for row in starts(self.rows, TILE) {
            for column in starts(self.columns, TILE) {
                for (n, line) in tile.iter_mut().enumerate() {
                    line.copy_from_slice(&source[(column + n) * self.from + row..][..TILE]);
                }
                for n in 0..TILE {
                    let line = &mut out[(row + n) * self.to + column..][..TILE];
                    line.iter_mut().zip(&tile).for_each(|(out, stored)| *out = stored[n]);
                }
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{Transpose, starts};
    use crate::dtype::vectors::Vector;

    /// Half a register holds `L` elements. Each half transposes a square of that side, so one step
    /// fills 32 bytes of `L` rows. Writing to few rows at once is what keeps the cache in use.
    #[target_feature(enable = "avx2")]
    pub fn transpose<const L: usize>(shape: Transpose, source: &[u8], out: &mut [u8]) {
        let size = 16 / L;
        let (from, to) = (shape.from * size, shape.to * size);
        for band in starts(shape.rows, 2 * L) {
            for column in starts(shape.columns, 2 * L) {
                for row in [band, band + L] {
                    let source = &source[column * from + row * size..];
                    let half = |n: usize| __m128i::load(&source[n * from..][..16]);
                    let mut lines = [_mm256_setzero_si256(); L];
                    for (n, line) in lines.iter_mut().enumerate() {
                        *line = _mm256_set_m128i(half(n + L), half(n));
                    }
                    for _ in 0..L.ilog2() {
                        lines = shuffled(lines);
                    }
                    let out = &mut out[row * to + column * size..];
                    for (n, line) in lines.into_iter().enumerate() {
                        line.store(&mut out[n * to..][..32]);
                    }
                }
            }
        }
    }

    /// Interleaves the first lines with the last, as a shuffle of cards does.
    #[target_feature(enable = "avx2")]
    #[inline]
    fn shuffled<const L: usize>(lines: [__m256i; L]) -> [__m256i; L] {
        let mut mixed = lines;
        for n in 0..L / 2 {
            let (a, b) = (lines[n], lines[n + L / 2]);
            (mixed[2 * n], mixed[2 * n + 1]) = match L {
                16 => (_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)),
                8 => (_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)),
                4 => (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)),
                _ => (_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)),
            };
        }
        mixed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check<const N: usize>() {
        for (rows, columns) in [(32, 32), (33, 70), (97, 35)] {
            let shape = Transpose { rows, columns, from: rows + 3, to: columns + 5 };
            let element = |n: usize| std::array::from_fn(|byte| ((n * N + byte) % 251) as u8);
            let source: Vec<[u8; N]> = (0..columns * shape.from).map(element).collect();
            let expected = |n| match (n / shape.to, n % shape.to) {
                (row, column) if column < columns => source[column * shape.from + row],
                _ => [255; N],
            };
            for run in [Transpose::run::<N>, Transpose::in_tiles::<N>] {
                let mut out = vec![[255; N]; rows * shape.to];
                run(shape, &source, &mut out);
                assert!(out.into_iter().eq((0..rows * shape.to).map(expected)), "{N}: {rows}");
            }
        }
    }

    #[test]
    fn each_width_is_transposed_and_what_lies_between_rows_is_kept() {
        [check::<1>, check::<2>, check::<4>, check::<8>].iter().for_each(|check| check());
    }
}
