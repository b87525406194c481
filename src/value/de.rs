//! From a [`Plain`] to any serde value.
//!
//! Python has fewer types than Rust and minds them less, so a value is also accepted where it
//! plainly means the same: `1` for `1.0` or `true`, `3.0` for `3`, and the keys `0` and `"0"`.

use serde::de::{self, DeserializeSeed, Deserializer, Error as _, Unexpected, Visitor};
use serde::forward_to_deserialize_any;

use super::{CALLS, Plain, SerdeError, too_deep};
use crate::error::Quoted;

type Result<T> = std::result::Result<T, SerdeError>;

macro_rules! through_reader {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value> {
            Reader::new(self, Role::Value).$method($($argument,)* visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &'de Plain {
    type Error = SerdeError;

    through_reader! {
        deserialize_any() deserialize_bool() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_char() deserialize_str() deserialize_string() deserialize_identifier()
        deserialize_bytes() deserialize_byte_buf() deserialize_option() deserialize_unit()
        deserialize_seq() deserialize_map() deserialize_ignored_any()
        deserialize_unit_struct(name: &'static str)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple(len: usize)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Value,
    /// A map's key: a number and its digits are the same.
    Key,
    /// The name of a field or variant. Serde would take a number for its position.
    Name,
}

#[derive(Clone, Copy)]
struct Reader<'de> {
    plain: &'de Plain,
    role: Role,
    /// Options and newtypes opened on this one value. A recursive type could open them for ever.
    calls: usize,
}

impl<'de> Reader<'de> {
    fn new(plain: &'de Plain, role: Role) -> Self {
        Self { plain, role, calls: 0 }
    }

    fn inner(self, plain: &'de Plain) -> Result<Self> {
        if self.calls == CALLS {
            return Err(SerdeError(too_deep()));
        }
        Ok(Self { plain, calls: self.calls + 1, ..self })
    }

    fn integer<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        // Within its mantissa, a float with no fraction was not rounded from another integer.
        let whole = |x: f64, digits: u32| {
            (x.fract() == 0.0 && x.abs() < (1_u64 << digits) as f64).then_some(x as i128)
        };
        let meant = match self.plain {
            Plain::F64(x) => whole(*x, f64::MANTISSA_DIGITS),
            // PyTorch's optimizers count their steps so.
            Plain::F32(x) => whole((*x).into(), f32::MANTISSA_DIGITS),
            Plain::Str(digits) if self.role == Role::Key => digits.parse().ok(),
            _ => None,
        };
        match meant {
            Some(number) => visit_integer(number, visitor),
            None => self.deserialize_any(visitor),
        }
    }
}

/// Uses the narrowest call: serde's buffer for flattened and tagged types has no 128-bit integers.
fn visit_integer<'de, V: Visitor<'de>>(number: i128, visitor: V) -> Result<V::Value> {
    match (u64::try_from(number), i64::try_from(number)) {
        (Ok(number), _) => visitor.visit_u64(number),
        (_, Ok(number)) => visitor.visit_i64(number),
        _ => visitor.visit_i128(number),
    }
}

macro_rules! integers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            self.integer(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Reader<'de> {
    type Error = SerdeError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.plain {
            Plain::Null => visitor.visit_unit(),
            Plain::Bool(value) => visitor.visit_bool(*value),
            Plain::Int(value) if self.role == Role::Name => visitor.visit_string(value.to_string()),
            Plain::Int(value) => visit_integer(*value, visitor),
            Plain::Huge(value) => visitor.visit_u128(*value),
            Plain::F32(value) => visitor.visit_f32(*value),
            Plain::F64(value) => visitor.visit_f64(*value),
            Plain::Str(value) => visitor.visit_borrowed_str(value),
            Plain::Bytes(value) => visitor.visit_borrowed_bytes(value),
            Plain::Some(value) => visitor.visit_some(self.inner(value)?),
            Plain::Seq(items) => {
                let items = items.iter().map(|item| Self::new(item, Role::Value));
                de::value::SeqDeserializer::new(items).deserialize_any(visitor)
            }
            Plain::Map(entries) => visitor.visit_map(Entries::new(entries, Role::Key)),
        }
    }

    integers! {
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.plain {
            Plain::Int(flag @ (0 | 1)) => visitor.visit_bool(*flag == 1),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match *self.plain {
            Plain::F64(x) if x.is_finite() && (x as f32).is_infinite() => {
                Err(SerdeError::custom(format_args!("{x:e} does not fit in f32")))
            }
            Plain::Int(number) => visitor.visit_f32(number as f32),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match *self.plain {
            Plain::Int(number) => visitor.visit_f64(number as f64),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.plain {
            Plain::Int(key) if self.role == Role::Key => visitor.visit_string(key.to_string()),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.plain {
            // `Vec<u8>` asks for a sequence.
            Plain::Bytes(bytes) => {
                de::value::SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.plain {
            Plain::Null => visitor.visit_none(),
            Plain::Some(value) => visitor.visit_some(self.inner(value)?),
            value => visitor.visit_some(self.inner(value)?),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self.inner(self.plain)?)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.plain {
            Plain::Map(entries) => visitor.visit_map(Entries::new(entries, Role::Name)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.plain {
            name @ Plain::Str(_) => visitor.visit_enum(Variant { name, content: &Plain::Null }),
            Plain::Map(entries) => match &entries[..] {
                [(name, content)] => visitor.visit_enum(Variant { name, content }),
                _ => Err(SerdeError::invalid_type(Unexpected::Map, &visitor)),
            },
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        char bytes byte_buf unit unit_struct tuple tuple_struct map identifier
    }
}

impl<'de> de::IntoDeserializer<'de, SerdeError> for Reader<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

struct Entries<'de> {
    rest: std::slice::Iter<'de, (Plain, Plain)>,
    current: Option<&'de (Plain, Plain)>,
    keys: Role,
}

impl<'de> Entries<'de> {
    fn new(entries: &'de [(Plain, Plain)], keys: Role) -> Self {
        Self { rest: entries.iter(), current: None, keys }
    }
}

impl<'de> de::MapAccess<'de> for Entries<'de> {
    type Error = SerdeError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.current = self.rest.next();
        self.current.map(|(key, _)| seed.deserialize(Reader::new(key, self.keys))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let Some((key, value)) = self.current.take() else {
            return Err(SerdeError::custom("a map was asked for a value before its key"));
        };
        seed.deserialize(Reader::new(value, Role::Value)).map_err(|error| match key {
            Plain::Str(name) => SerdeError(error.0.context(Quoted(name))),
            _ => error,
        })
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.rest.len())
    }
}

struct Variant<'de> {
    name: &'de Plain,
    content: &'de Plain,
}

impl<'de> de::EnumAccess<'de> for Variant<'de> {
    type Error = SerdeError;
    type Variant = Reader<'de>;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Reader<'de>)> {
        let variant = seed.deserialize(Reader::new(self.name, Role::Name))?;
        Ok((variant, Reader::new(self.content, Role::Value)))
    }
}

impl<'de> de::VariantAccess<'de> for Reader<'de> {
    type Error = SerdeError;

    fn unit_variant(self) -> Result<()> {
        de::Deserialize::deserialize(self)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_any(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], visitor: V) -> Result<V::Value> {
        self.deserialize_struct("", &[], visitor)
    }
}
