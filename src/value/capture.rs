//! A [`Plain`] from any self-describing deserializer, so that one can be a `persistent` field.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::Plain;
use super::text::untag;
use crate::error::Quoted;
use crate::limits;

impl<'de> Deserialize<'de> for Plain {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Capture::run(deserializer, false, &Cell::default())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Capture<'a> {
    depth: usize,
    /// It is the [text form](super::text), in which some maps are tags.
    has_tags: bool,
    is_too_deep: &'a Cell<bool>,
}

impl<'a> Capture<'a> {
    pub fn run<'de, D>(
        from: D,
        has_tags: bool,
        is_too_deep: &'a Cell<bool>,
    ) -> Result<Plain, D::Error>
    where
        D: Deserializer<'de>,
    {
        let capture = Self { depth: 0, has_tags, is_too_deep };
        let plain = from.deserialize_any(capture)?;
        if plain.depth() > limits::NESTING { capture.refuse() } else { Ok(plain) }
    }

    fn refuse<E: de::Error>(self) -> Result<Plain, E> {
        self.is_too_deep.set(true);
        Err(E::custom(super::too_deep()))
    }
}

/// Reads a part of the value.
impl<'de> DeserializeSeed<'de> for Capture<'_> {
    type Value = Plain;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Plain, D::Error> {
        // A tagged number inside nothing but tagged maps is the deepest text that we write.
        if self.depth > 2 * limits::NESTING {
            return self.refuse();
        }
        from.deserialize_any(Self { depth: self.depth + 1, ..self })
    }
}

/// Visitor methods that wrap their argument in a variant.
macro_rules! wrap {
    ($($method:ident($type:ty) => $variant:path,)+) => {$(
        fn $method<E>(self, value: $type) -> Result<Plain, E> {
            Ok($variant(value.into()))
        }
    )+};
}

impl<'de> Visitor<'de> for Capture<'_> {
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
        match self.deserialize(inner)? {
            inner @ (Plain::Null | Plain::Some(_)) => Ok(Plain::Some(inner.into())),
            inner => Ok(inner),
        }
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<Plain, D::Error> {
        self.deserialize(inner)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Plain, A::Error> {
        let items = std::iter::from_fn(|| seq.next_element_seed(self).transpose());
        // Boxed, so that no spare capacity stays.
        Ok(Plain::Seq(items.collect::<Result<Box<[_]>, _>>()?.into()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Plain, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = map.next_entry_seed(self, self)? {
            match entry {
                (Plain::Str(tag), value)
                    if self.has_tags && entries.is_empty() && tag.starts_with('$') =>
                {
                    let bad =
                        || de::Error::custom(format_args!("cannot read the tag {}", Quoted(&tag)));
                    return untag(&tag, value).ok_or_else(bad);
                }
                entry => entries.push(entry),
            }
        }
        entries.shrink_to_fit();
        Ok(Plain::Map(entries))
    }
}
