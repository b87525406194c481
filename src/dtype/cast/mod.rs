//! Converting elements between dtypes, with the same bits on every processor.
//!
//! Floats round once, to nearest even. A NaN keeps its sign and its leading payload bits, and comes
//! out quiet. A value that the target cannot hold is an error, never saturated or wrapped.

mod float;
mod integer;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::expand::expand;
use super::{DType, normalise_bools};
use crate::error::{Error, Result, err};

/// Converts every element, and says whether all of them fitted.
///
/// It does not stop at one that does not, so that its loop has no branch.
type Kernel = fn(src: &[u8], dst: &mut [u8]) -> bool;

/// Whether [`cast`] converts between the two: real numbers to floats, and integers to integers.
pub(crate) fn can_cast(from: DType, to: DType) -> bool {
    from == to || (from.is_real() && to.is_float()) || (from.is_integer() && to.is_integer())
}

/// Converts the elements in `src` into as many in `dst`. Neither has to be aligned.
///
/// Within one dtype it copies, and a `bool` byte above 1 becomes 1. After an error, `dst` holds
/// nothing of use.
pub(crate) fn cast(from: DType, src: &[u8], to: DType, dst: &mut [u8]) -> Result<()> {
    debug_assert_eq!(from.block().rescale(src.len(), to.block()), dst.len());
    if from == to {
        dst.copy_from_slice(src);
        if to == DType::Bool {
            normalise_bools(dst);
        }
        return Ok(());
    }
    if from.is_quantized() && to.is_float() {
        return expand_to(from, src, to, dst);
    }
    let kernel = float::kernel::<Fastest>(from, to).or_else(|| integer::kernel(from, to));
    let kernel = kernel.ok_or_else(|| err!(Mismatch, "{from} cannot be cast to {to}"))?;
    if kernel(src, dst) {
        return Ok(());
    }
    let mut pairs = src.chunks_exact(from.size()).zip(dst.chunks_exact_mut(to.size()));
    let misfit = pairs.find_map(|(element, out)| (!kernel(element, out)).then_some(element));
    misfit.map_or(Ok(()), |element| Err(does_not_fit(from, element, to)))
}

/// [`cast`] where `dst` may start and end inside the blocks of `src`, `skipped` elements into them.
pub(crate) fn cast_part(
    from: DType,
    src: &[u8],
    skipped: usize,
    to: DType,
    dst: &mut [u8],
) -> Result<()> {
    let len = from.block().rescale(src.len(), to.block());
    if len == dst.len() {
        return cast(from, src, to, dst);
    }
    let mut whole = vec![0; len];
    cast(from, src, to, &mut whole)?;
    dst.copy_from_slice(&whole[skipped * to.size()..][..dst.len()]);
    Ok(())
}

/// Quantised values are defined in `f32`, so another float gets them rounded from that.
fn expand_to(from: DType, src: &[u8], to: DType, dst: &mut [u8]) -> Result<()> {
    const AT_ONCE: usize = 2048;
    if to == DType::F32 {
        expand(from, src, dst);
        return Ok(());
    }
    let mut wide = [0; 4 * AT_ONCE];
    let parts = src.chunks(from.block().bytes_of(AT_ONCE));
    parts.zip(dst.chunks_mut(AT_ONCE * to.size())).try_for_each(|(src, dst)| {
        let wide = &mut wide[..dst.len() / to.size() * 4];
        expand(from, src, wide);
        cast(DType::F32, wide, to, dst)
    })
}

/// One little-endian element, in the low bits of a word.
pub(crate) fn bits_of(element: &[u8]) -> u64 {
    element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// [`cast`] for one element, given and returned in the low bits of a word.
pub(crate) fn cast_bits(from: DType, bits: u64, to: DType) -> Result<u64> {
    let mut out = [0; 8];
    cast(from, &bits.to_le_bytes()[..from.size()], to, &mut out[..to.size()])?;
    Ok(u64::from_le_bytes(out))
}

#[cfg(target_arch = "x86_64")]
type Fastest = x86::Avx512;
#[cfg(not(target_arch = "x86_64"))]
type Fastest = float::Portable;

fn does_not_fit(from: DType, element: &[u8], to: DType) -> Error {
    let bits = bits_of(element);
    let widened = |wide| cast_bits(from, bits, wide).expect("widening loses nothing");
    let value = match from {
        DType::F64 => format!("{:?}", f64::from_bits(bits)),
        DType::U64 => bits.to_string(),
        _ if from.is_float() => format!("{:?}", f32::from_bits(widened(DType::F32) as u32)),
        _ => (widened(DType::I64) as i64).to_string(),
    };
    err!(Mismatch, "the {from} value {value} does not fit in {to}")
}

/// The bytes of one element, as an array.
#[inline(always)]
fn array<const N: usize>(element: &[u8]) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(element);
    bytes
}
