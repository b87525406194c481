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
        Capture::new(false, &Cell::default()).run(deserializer)
    }
}

/// The visitor that builds a [`Plain`], and refuses one that is nested too deeply.
#[derive(Clone, Copy)]
pub(super) struct Capture<'a> {
    depth: usize,
    /// The input is the [text form](super::text), in which some maps are tags.
    has_tags: bool,
    /// Set on refusing, since the caller cannot tell that from the deserializer's own errors.
    is_too_deep: &'a Cell<bool>,
}

impl<'a> Capture<'a> {
    pub fn new(has_tags: bool, is_too_deep: &'a Cell<bool>) -> Self {
        Self { depth: 0, has_tags, is_too_deep }
    }

    /// Reads a whole value.
    pub fn run<'de, D: Deserializer<'de>>(self, from: D) -> Result<Plain, D::Error> {
        let plain = from.deserialize_any(self)?;
        if plain.depth() > limits::NESTING { self.refuse() } else { Ok(plain) }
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

macro_rules! scalars {
    ($($method:ident($type:ty))+) => {$(
        fn $method<E>(self, value: $type) -> Result<Plain, E> {
            Ok(value.into())
        }
    )+};
}

impl<'de> Visitor<'de> for Capture<'_> {
    type Value = Plain;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars! {
        visit_bool(bool) visit_f32(f32) visit_f64(f64)
        visit_i64(i64) visit_i128(i128) visit_u64(u64) visit_u128(u128)
    }

    fn visit_str<E>(self, text: &str) -> Result<Plain, E> {
        Ok(Plain::Str(text.into()))
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Plain, E> {
        Plain::from_bytes(bytes).map_err(E::custom)
    }

    fn visit_unit<E>(self) -> Result<Plain, E> {
        Ok(Plain::Null)
    }

    fn visit_none<E>(self) -> Result<Plain, E> {
        Ok(Plain::Null)
    }

    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<Plain, D::Error> {
        self.deserialize(inner).map(Plain::some)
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
        while let Some((key, value)) = map.next_entry_seed(self, self)? {
            if let Plain::Str(tag) = &key
                && self.has_tags
                && entries.is_empty()
                && tag.starts_with('$')
            {
                let bad = || de::Error::custom(format_args!("cannot read the tag {}", Quoted(tag)));
                return untag(tag, value).ok_or_else(bad);
            }
            entries.push((key, value));
        }
        entries.shrink_to_fit();
        Ok(Plain::Map(entries))
    }
}
