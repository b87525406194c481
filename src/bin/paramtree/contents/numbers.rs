//! Elements of any dtype, read a part at a time and without rounding.

use std::fmt;

use paramtree::{AnyTensor, Checkpoint, DType, Element, Result};
use serde::{Serialize, Serializer};

/// Elements in a chunk: few enough to stay in the cache.
const CHUNK: usize = 1 << 15;

pub enum Chunk {
    Floats(Vec<f64>),
    Integers(Vec<i128>),
    /// Real and imaginary parts in turn.
    Complex(Vec<f64>),
}

impl Chunk {
    pub fn len(&self) -> usize {
        match self {
            Self::Floats(floats) => floats.len(),
            Self::Integers(integers) => integers.len(),
            Self::Complex(parts) => parts.len() / 2,
        }
    }

    pub fn get(&self, at: usize) -> Number {
        match self {
            Self::Floats(floats) => Number::Float(floats[at]),
            Self::Integers(integers) => Number::Integer(integers[at]),
            Self::Complex(parts) => Number::Complex(parts[2 * at], parts[2 * at + 1]),
        }
    }

    /// Rounds integers above 2^53, and gives the magnitudes of complex numbers.
    pub fn into_floats(self) -> Vec<f64> {
        match self {
            Self::Floats(floats) => floats,
            Self::Integers(integers) => integers.into_iter().map(|n| n as f64).collect(),
            Self::Complex(_) => (0..self.len()).map(|at| self.get(at).to_f64()).collect(),
        }
    }
}

/// Reads the tensor at `key`, which is of type `dtype`.
pub(super) fn chunks<'a>(
    checkpoint: &'a Checkpoint,
    key: &'a str,
    dtype: DType,
) -> Result<impl Iterator<Item = Result<Chunk>>> {
    let wide = match dtype {
        DType::Bool | DType::U64 | DType::C64 | DType::C128 => dtype,
        _ if dtype.is_float() || dtype.is_quantized() => DType::F64,
        _ => DType::I64,
    };
    Ok(checkpoint.chunks(key, wide, CHUNK)?.map(move |chunk| match wide {
        DType::F64 => widen::<f64, _>(&chunk?).map(Chunk::Floats),
        DType::C64 => widen::<f32, _>(&chunk?.blocks::<f32>()?.into()).map(Chunk::Complex),
        DType::C128 => widen::<f64, _>(&chunk?.blocks::<f64>()?.into()).map(Chunk::Complex),
        DType::Bool => widen::<bool, _>(&chunk?).map(Chunk::Integers),
        DType::U64 => widen::<u64, _>(&chunk?).map(Chunk::Integers),
        _ => widen::<i64, _>(&chunk?).map(Chunk::Integers),
    }))
}

fn widen<T: Element, Wide: From<T>>(chunk: &AnyTensor) -> Result<Vec<Wide>> {
    Ok(chunk.view::<T>()?.mapv(Wide::from).into_raw_vec_and_offset().0)
}

#[derive(Clone, Copy)]
pub enum Number {
    Float(f64),
    Integer(i128),
    Complex(f64, f64),
}

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(x) => x,
            Self::Integer(n) => n as f64,
            Self::Complex(real, imaginary) => real.hypot(imaginary),
        }
    }

    fn parts(self) -> [Self; 2] {
        match self {
            Self::Complex(real, imaginary) => [Self::Float(real), Self::Float(imaginary)],
            real => [real, Self::Float(0.0)],
        }
    }

    /// How far apart the two are. It is 0 only if they are equal or both NaN, and NaN if one is.
    pub fn distance(self, other: Self) -> f64 {
        use Number::{Complex, Float, Integer};
        match (self, other) {
            (Complex(..), _) | (_, Complex(..)) => {
                let ([a, b], [c, d]) = (self.parts(), other.parts());
                a.distance(c).hypot(b.distance(d))
            }
            (Float(a), Float(b)) if a == b || (a.is_nan() && b.is_nan()) => 0.0,
            (Integer(a), Integer(b)) => a.abs_diff(b) as f64,
            // Rounding the integer to a float could hide a difference.
            (Integer(n), Float(x)) | (Float(x), Integer(n)) if x.abs() < i128::MAX as f64 => {
                (n.saturating_sub(x as i128) as f64 - x.fract()).abs()
            }
            _ => (self.to_f64() - other.to_f64()).abs(),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(x) => write!(f, "{x:?}"),
            Self::Integer(n) => write!(f, "{n}"),
            Self::Complex(real, imaginary) => write!(f, "{real:?}{imaginary:+?}i"),
        }
    }
}

/// JSON has no NaN or infinity, so they are the strings `"NaN"`, `"inf"` and `"-inf"`.
impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Float(x) if x.is_finite() => serializer.serialize_f64(x),
            Self::Float(_) | Self::Complex(..) => serializer.collect_str(self),
            Self::Integer(n) => serializer.serialize_i128(n),
        }
    }
}
