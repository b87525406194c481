//! One element of `data`, between its bytes and serde's data model.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, Unexpected, Visitor};
use serde::{Serialize, Serializer};

use super::{Encoding, Form, reserve};
use crate::dtype::{DType, bits_of, cast_bits};
use crate::error::{Result, bail};

/// A NaN is written as this and its bits in hexadecimal, unless it is the usual one.
const NAN_PREFIX: &str = "NaN:0x";

/// The usual NaN, positive and quiet. `f64::NAN` does not promise its bits.
const USUAL_NAN: f64 = f64::from_bits(0x7ff8 << 48);

/// An element as a format holds it, which needs no dtype: `data` may come before `v`.
#[derive(Clone, Copy)]
pub(super) enum Scalar {
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    F32(f32),
    F64(f64),
    /// A NaN by its bits in the tensor's dtype.
    Nan(u64),
}

impl Scalar {
    /// The text encoding of an element.
    pub(super) fn of(dtype: DType, element: &[u8]) -> Self {
        let bits = bits_of(element);
        if dtype == DType::Bool {
            return Self::Bool(bits != 0);
        }
        if dtype.is_integer() {
            let signed = cast_bits(dtype, bits, DType::I64);
            return signed.map_or(Self::Unsigned(bits), |signed| Self::Signed(signed as i64));
        }
        match cast_bits(dtype, bits, DType::F64).map(f64::from_bits) {
            Ok(value) if value.is_finite() && dtype != DType::F64 => Self::F32(value as f32),
            Ok(value) if !value.is_nan() => Self::F64(value),
            _ if Self::F64(USUAL_NAN).bits(dtype).is_ok_and(|usual| usual == bits) => {
                Self::F64(USUAL_NAN)
            }
            _ => Self::Nan(bits),
        }
    }

    /// Adds this to the bytes of a tensor that is stored in `form`.
    pub(super) fn append(self, form: Form, bytes: &mut Vec<u8>) -> Result<()> {
        let dtype = form.scalar_dtype();
        reserve(bytes, dtype.size())?;
        bytes.extend_from_slice(&self.bits(dtype)?.to_le_bytes()[..dtype.size()]);
        Ok(())
    }

    fn bits(self, dtype: DType) -> Result<u64> {
        match self {
            Self::Bool(value) if dtype == DType::Bool => Ok(value.into()),
            Self::Signed(value) if dtype.is_integer() => cast_bits(DType::I64, value as u64, dtype),
            Self::Unsigned(value) if dtype.is_integer() => cast_bits(DType::U64, value, dtype),
            _ if !dtype.is_float() => bail!(Mismatch, "{self} is not of type {dtype}"),
            // Many JSON writers drop the `.0`.
            Self::Signed(value) => Self::F64(value as f64).bits(dtype),
            Self::Unsigned(value) => Self::F64(value as f64).bits(dtype),
            Self::F32(value) => cast_bits(DType::F32, value.to_bits().into(), dtype),
            Self::F64(value) => match reread_at_tie(value) {
                Some(single) if dtype == DType::F32 => Ok(single.to_bits().into()),
                _ => cast_bits(DType::F64, value.to_bits(), dtype),
            },
            Self::Nan(bits) if is_nan(dtype, bits) => Ok(bits),
            _ => bail!(Mismatch, "{self} is not of type {dtype}"),
        }
    }
}

fn is_nan(dtype: DType, bits: u64) -> bool {
    bits.unbounded_shr(8 * dtype.size() as u32) == 0
        && cast_bits(dtype, bits, DType::F64).is_ok_and(|wide| f64::from_bits(wide).is_nan())
}

/// A parser that made an `f64` of a decimal may have landed on a tie between two `f32`s, as
/// 7.038531e-26 does. Printing it gives the decimal back, which then rounds only once.
fn reread_at_tie(value: f64) -> Option<f32> {
    let (below, above) = (value.next_down() as f32, value.next_up() as f32);
    let at_tie = below < above && below.is_finite() && above.is_finite();
    at_tie.then(|| format!("{value:e}").parse().ok())?
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Signed(value) => write!(f, "{value}"),
            Self::Unsigned(value) => write!(f, "{value}"),
            Self::F32(value) => write!(f, "{value:?}"),
            Self::F64(value) => write!(f, "{value:?}"),
            Self::Nan(bits) => write!(f, "{NAN_PREFIX}{bits:x}"),
        }
    }
}

impl Serialize for Scalar {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Bool(value) => serializer.serialize_bool(value),
            Self::Signed(value) => serializer.serialize_i64(value),
            Self::Unsigned(value) => serializer.serialize_u64(value),
            Self::F32(value) if value.is_finite() => serializer.serialize_f32(value),
            Self::F64(value) if value.is_finite() => serializer.serialize_f64(value),
            _ => serializer.collect_str(self),
        }
    }
}

impl Form {
    /// The type of the items where `data` is a sequence.
    pub(super) fn scalar_dtype(self) -> DType {
        match (self.encoding, self.dtype) {
            // Bytes become a sequence in a format that has no type for them.
            (Encoding::Raw, _) => DType::U8,
            (_, dtype) if !dtype.has_rust_type() => DType::U8,
            // `half` and `float8` write a newtype around the bits.
            (Encoding::Ndarray, DType::F16 | DType::BF16) => DType::U16,
            (Encoding::Ndarray, DType::F8E4M3 | DType::F8E5M2) => DType::U8,
            (_, dtype) => dtype,
        }
    }
}

/// Reads a [`Scalar`] of a tensor whose form may not be known yet.
#[derive(Clone, Copy)]
pub(super) struct ScalarSeed(pub Option<Form>);

impl<'de> DeserializeSeed<'de> for ScalarSeed {
    type Value = Scalar;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Scalar, D::Error> {
        // Of the sequences, only ndarray's are found in formats that must be told the type.
        let Some(Form { encoding: Encoding::Ndarray, dtype, .. }) = self.0 else {
            return deserializer.deserialize_any(self);
        };
        match dtype {
            DType::F64 => deserializer.deserialize_f64(self),
            DType::F32 => deserializer.deserialize_f32(self),
            DType::F16 => deserializer.deserialize_newtype_struct("f16", self),
            DType::BF16 => deserializer.deserialize_newtype_struct("bf16", self),
            DType::F8E4M3 => deserializer.deserialize_newtype_struct("F8E4M3", self),
            DType::F8E5M2 => deserializer.deserialize_newtype_struct("F8E5M2", self),
            DType::I64 => deserializer.deserialize_i64(self),
            DType::I32 => deserializer.deserialize_i32(self),
            DType::I16 => deserializer.deserialize_i16(self),
            DType::I8 => deserializer.deserialize_i8(self),
            DType::U64 => deserializer.deserialize_u64(self),
            DType::U32 => deserializer.deserialize_u32(self),
            DType::U16 => deserializer.deserialize_u16(self),
            DType::Bool => deserializer.deserialize_bool(self),
            _ => deserializer.deserialize_u8(self),
        }
    }
}

impl<'de> Visitor<'de> for ScalarSeed {
    type Value = Scalar;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a tensor element: a number, a bool, "NaN", "inf" or "-inf""#)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Scalar, E> {
        Ok(Scalar::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Scalar, E> {
        Ok(Scalar::Signed(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Scalar, E> {
        Ok(Scalar::Unsigned(value))
    }

    fn visit_f32<E>(self, value: f32) -> Result<Scalar, E> {
        Ok(Scalar::F32(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Scalar, E> {
        Ok(Scalar::F64(value))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Scalar, E> {
        let scalar = match text {
            "NaN" => Some(Scalar::F64(USUAL_NAN)),
            "inf" => Some(Scalar::F64(f64::INFINITY)),
            "-inf" => Some(Scalar::F64(f64::NEG_INFINITY)),
            _ => (text.strip_prefix(NAN_PREFIX))
                .and_then(|digits| u64::from_str_radix(digits, 16).ok())
                .map(Scalar::Nan),
        };
        scalar.ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<Scalar, D::Error> {
        match self.0 {
            Some(form) => {
                Self(Some(Form { dtype: form.scalar_dtype(), ..form })).deserialize(inner)
            }
            None => self.deserialize(inner),
        }
    }

    /// Once any crate in the program turns on its `arbitrary_precision`, serde_json hands over
    /// floats as a map that only its own `Number` can read.
    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Scalar, A::Error> {
        let number: Option<serde_json::Number> =
            de::Deserialize::deserialize(de::value::MapAccessDeserializer::new(map)).ok();
        let value = number.and_then(|number| number.as_f64());
        value.map(Scalar::F64).ok_or_else(|| de::Error::invalid_type(Unexpected::Map, &self))
    }
}
