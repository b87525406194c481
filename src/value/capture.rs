//! A [`Plain`] from any self-describing deserializer, so that one can be a `persistent` field.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use super::Plain;
use crate::limits;

impl<'de> Deserialize<'de> for Plain {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Capture)
    }
}

struct Capture;

/// Visitor methods that wrap their argument in a variant.
macro_rules! wrap {
    ($($method:ident($type:ty) => $variant:path,)+) => {$(
        fn $method<E>(self, value: $type) -> Result<Plain, E> {
            Ok($variant(value.into()))
        }
    )+};
}

impl<'de> Visitor<'de> for Capture {
    type Value = Plain;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    wrap! {
        visit_bool(bool) => Plain::Bool,
        visit_i64(i64) => Plain::Int,
        visit_u64(u64) => Plain::Int,
        visit_i128(i128) => Plain::Int,
        visit_f32(f32) => Plain::F32,
        visit_f64(f64) => Plain::F64,
        visit_str(&str) => Plain::Str,
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Plain, E> {
        Plain::from_bytes(bytes).map_err(E::custom)
    }

    fn visit_u128<E>(self, value: u128) -> Result<Plain, E> {
        Ok(value.into())
    }

    fn visit_unit<E>(self) -> Result<Plain, E> {
        Ok(Plain::Null)
    }

    fn visit_none<E>(self) -> Result<Plain, E> {
        Ok(Plain::Null)
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<Plain, D::Error> {
        match Plain::deserialize(inner)? {
            inner @ (Plain::Null | Plain::Some(_)) => bounded(Plain::Some(inner.into())),
            inner => Ok(inner),
        }
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<Plain, D::Error> {
        Plain::deserialize(inner)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Plain, A::Error> {
        let items = std::iter::from_fn(|| seq.next_element().transpose());
        bounded(Plain::Seq(items.collect::<Result<_, _>>()?))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Plain, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        bounded(Plain::Map(entries.collect::<Result<_, _>>()?))
    }
}

fn bounded<E: de::Error>(value: Plain) -> Result<Plain, E> {
    if value.depth() > limits::NESTING { Err(E::custom(super::too_deep())) } else { Ok(value) }
}
