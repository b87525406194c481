//! A distribution fitted to one leaf, which writes any part of its bytes.

use super::random::{Stream, normal_cdf, normal_quantile};
use crate::dtype::{DType, cast, cast_bits};
use crate::error::{Result, bail, err};

/// Elements that are drawn as `f64` and then cast together. It is even, as numbers come in pairs.
const BLOCK: usize = 512;

/// A distribution with all its numbers known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Distribution {
    Constant { value: f64 },
    Uniform { low: f64, high: f64 },
    Normal { mean: f64, std: f64 },
    TruncatedNormal { mean: f64, std: f64, low: f64, high: f64 },
}

pub(super) struct Sampler {
    dtype: DType,
    method: Method,
}

enum Method {
    /// The bits of the one element.
    Constant(u64),
    Random(Stream, Transform),
}

impl Sampler {
    pub(super) fn new(distribution: Distribution, dtype: DType, stream: Stream) -> Result<Self> {
        let transform = match distribution {
            Distribution::Constant { value } => {
                return Ok(Self { dtype, method: Method::Constant(encode(value, dtype)?) });
            }
            _ if !dtype.is_float() => {
                bail!(Mismatch, "random values need a float tensor; {dtype} takes only a constant")
            }
            Distribution::Uniform { low, high } => Transform::uniform(low, high)?,
            Distribution::Normal { mean, std } => Transform::normal(mean, std)?,
            Distribution::TruncatedNormal { mean, std, low, high } => {
                Transform::normal(mean, std)?.truncated(low, high)?
            }
        };
        Ok(Self { dtype, method: Method::Random(stream, transform.bounded_in(dtype)) })
    }

    /// Writes the leaf's bytes from `offset` on, which is a multiple of two elements.
    pub(super) fn write(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let size = self.dtype.size();
        match self.method {
            Method::Constant(bits) => {
                let word: [u8; 8] = std::array::from_fn(|at| bits.to_le_bytes()[at % size]);
                let (words, rest) = out.as_chunks_mut();
                words.fill(word);
                rest.copy_from_slice(&word[..rest.len()]);
            }
            Method::Random(stream, transform) => {
                let (mut units, mut values) = ([[0.0; 2]; BLOCK / 2], [[0; 8]; BLOCK]);
                let firsts = (offset / size / 2..).step_by(BLOCK / 2);
                for (first, out) in firsts.zip(out.chunks_mut(BLOCK * size)) {
                    let values = &mut values[..out.len() / size];
                    stream.fill(first as u64, &mut units[..values.len().div_ceil(2)]);
                    for (value, &unit) in values.iter_mut().zip(units.as_flattened()) {
                        *value = transform.apply(unit).to_le_bytes();
                    }
                    cast(DType::F64, values.as_flattened(), self.dtype, out)?;
                }
            }
        }
        Ok(())
    }
}

/// Takes a number that is uniform between 0 and 1 to a value of the distribution.
#[derive(Clone, Copy)]
struct Transform {
    /// For a normal distribution, the first probability to draw from and the width of the range.
    quantiles: Option<(f64, f64)>,
    scale: f64,
    shift: f64,
    /// The least and the greatest value.
    bounds: (f64, f64),
}

impl Transform {
    fn uniform(low: f64, high: f64) -> Result<Self> {
        if !(low <= high && (high - low).is_finite()) {
            bail!(InvalidInput, "cannot draw uniformly from {low:?} up to {high:?}");
        }
        let bounds = (low, high.next_down().max(low));
        Ok(Self { quantiles: None, scale: high - low, shift: low, bounds })
    }

    fn normal(mean: f64, std: f64) -> Result<Self> {
        if !(mean.is_finite() && std.is_finite() && std >= 0.0) {
            bail!(InvalidInput, "no normal distribution has mean {mean:?} and deviation {std:?}");
        }
        let bounds = (f64::MIN, f64::MAX);
        Ok(Self { quantiles: Some((0.0, 1.0)), scale: std, shift: mean, bounds })
    }

    fn truncated(self, low: f64, high: f64) -> Result<Self> {
        let Self { shift: mean, scale: std, .. } = self;
        if std == 0.0 && (low..=high).contains(&mean) {
            return Ok(self);
        }
        // Probabilities near 1 have few digits left, so the upper tail is drawn as its mirror image.
        let (scale, near, far) = if low > mean { (-std, low, high) } else { (std, high, low) };
        let [start, end] = [far, near].map(|bound| normal_cdf((bound - mean) / scale));
        if !(end - start).is_normal() || end < start {
            bail!(
                InvalidInput,
                "a normal distribution with mean {mean:?} and deviation {std:?} \
                 has no values from {low:?} to {high:?}"
            );
        }
        Ok(Self { quantiles: Some((start, end - start)), scale, shift: mean, bounds: (low, high) })
    }

    /// Moves the bounds inwards to values of `dtype`, so that rounding cannot cross them.
    fn bounded_in(self, dtype: DType) -> Self {
        let inwards = |bound: f64, is_inside: fn(&f64, &f64) -> bool| {
            let bits = encode(bound, dtype).ok()?;
            match decode(bits, dtype)? {
                nearest if is_inside(&nearest, &bound) => Some(nearest),
                nearest if nearest.abs() < bound.abs() => decode(bits + 1, dtype),
                _ => decode(bits - 1, dtype),
            }
        };
        let (low, high) = self.bounds;
        let bounds = (inwards(low, f64::ge).unwrap_or(low), inwards(high, f64::le).unwrap_or(high));
        if bounds.0 <= bounds.1 { Self { bounds, ..self } } else { self }
    }

    fn apply(self, unit: f64) -> f64 {
        let standard = match self.quantiles {
            // Rounding may reach 0 or 1, whose quantiles are infinite.
            Some((start, width)) => {
                normal_quantile((start + width * unit).clamp(0_f64.next_up(), 1_f64.next_down()))
            }
            None => unit,
        };
        (self.shift + self.scale * standard).clamp(self.bounds.0, self.bounds.1)
    }
}

/// The bits of the nearest float to `value`, or of exactly that integer or `bool`.
fn encode(value: f64, dtype: DType) -> Result<u64> {
    let whole = value as i128;
    let bits = match dtype {
        _ if dtype.is_float() => cast_bits(DType::F64, value.to_bits(), dtype).ok(),
        _ if whole as f64 != value || !dtype.has_rust_type() => None,
        DType::Bool => matches!(whole, 0 | 1).then_some(whole as u64),
        _ => {
            let widest = if whole < 0 { DType::I64 } else { DType::U64 };
            let fits = (i64::MIN.into()..=u64::MAX.into()).contains(&whole);
            cast_bits(widest, whole as u64, dtype).ok().filter(|_| fits)
        }
    };
    bits.ok_or_else(|| err!(Mismatch, "the constant {value:?} does not fit in {dtype}"))
}

fn decode(bits: u64, dtype: DType) -> Option<f64> {
    cast_bits(dtype, bits, DType::F64).ok().map(f64::from_bits)
}
