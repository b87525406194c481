//! Values that a checkpoint stores in another form than their field has.

use serde::de::DeserializeOwned;

use super::Plain;
use crate::dtype::{DType, bits_of, cast_bits};
use crate::error::{Error, Result};

/// Deserializes `value`. A type that has no bytes, such as a JSON value, gets lists of numbers.
pub(crate) fn read<T: DeserializeOwned>(value: &Plain) -> Result<T> {
    T::deserialize(value)
        .or_else(|error| T::deserialize(&without_bytes(value)).map_err(|_| Error::from(error)))
}

impl Plain {
    /// The value of one little-endian element.
    pub(crate) fn from_element(dtype: DType, element: &[u8]) -> Result<Self> {
        let bits = bits_of(element);
        Ok(match dtype {
            DType::Bool => Self::Bool(bits != 0),
            DType::F64 => Self::F64(f64::from_bits(bits)),
            DType::U64 => Self::Int(bits.into()),
            DType::C64 | DType::C128 => {
                let half = if dtype == DType::C64 { DType::F32 } else { DType::F64 };
                let parts = element.chunks(half.size()).map(|part| Self::from_element(half, part));
                Self::Seq(parts.collect::<Result<_>>()?)
            }
            _ if dtype.is_real() => {
                f32::from_bits(cast_bits(dtype, bits, DType::F32)? as u32).into()
            }
            _ => (cast_bits(dtype, bits, DType::I64)? as i64).into(),
        })
    }

    /// The memory that [`read`] can take to turn this value's bytes into lists.
    pub(crate) fn reading_cost(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64 * size_of::<Self>() as u64,
            Self::Some(inner) => inner.reading_cost(),
            Self::Seq(items) => items.iter().map(Self::reading_cost).sum(),
            Self::Map(entries) => entries.iter().map(|(_, value)| value.reading_cost()).sum(),
            _ => 0,
        }
    }
}

fn without_bytes(value: &Plain) -> Plain {
    match value {
        Plain::Bytes(bytes) => Plain::Seq(bytes.iter().map(|&n| Plain::Int(n.into())).collect()),
        Plain::Some(inner) => Plain::Some(without_bytes(inner).into()),
        Plain::Seq(items) => Plain::Seq(items.iter().map(without_bytes).collect()),
        Plain::Map(entries) => {
            Plain::Map(entries.iter().map(|(k, v)| (k.clone(), without_bytes(v))).collect())
        }
        other => other.clone(),
    }
}
