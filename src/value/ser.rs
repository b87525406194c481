//! From any serde value to a [`Plain`], and from a `Plain` to any serializer.

use serde::ser::{self, Serialize, Serializer};

use super::{CALLS, Plain, SerdeError, too_deep};
use crate::limits;

type Result<T = Plain> = std::result::Result<T, SerdeError>;

impl Plain {
    pub(crate) fn from_serialize(value: &(impl Serialize + ?Sized)) -> crate::Result<Self> {
        let plain = value.serialize(Capture { calls: 0 })?;
        // What is too deep to read back must not be saved.
        if plain.depth() > limits::NESTING { Err(too_deep()) } else { Ok(plain) }
    }
}

impl Serialize for Plain {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_none(),
            Self::Bool(value) => serializer.serialize_bool(*value),
            // Many formats lack 128-bit integers.
            Self::Int(value) => match (u64::try_from(*value), i64::try_from(*value)) {
                (Ok(value), _) => serializer.serialize_u64(value),
                (_, Ok(value)) => serializer.serialize_i64(value),
                _ => serializer.serialize_i128(*value),
            },
            Self::Huge(value) => serializer.serialize_u128(*value),
            Self::F32(value) => serializer.serialize_f32(*value),
            Self::F64(value) => serializer.serialize_f64(*value),
            Self::Str(value) => serializer.serialize_str(value),
            Self::Bytes(value) => serializer.serialize_bytes(value),
            Self::Some(value) => serializer.serialize_some(value),
            Self::Seq(items) => serializer.collect_seq(items),
            Self::Map(entries) => serializer.collect_map(entries.iter().map(|(k, v)| (k, v))),
        }
    }
}

#[derive(Clone, Copy)]
struct Capture {
    calls: usize,
}

impl Capture {
    fn child(self, value: &(impl Serialize + ?Sized)) -> Result {
        if self.calls == CALLS {
            return Err(SerdeError(too_deep()));
        }
        value.serialize(Self { calls: self.calls + 1 })
    }
}

fn in_variant(variant: Option<&str>, content: Plain) -> Plain {
    match variant {
        Some(name) => Plain::Map(vec![(Plain::Str(name.into()), content)]),
        None => content,
    }
}

macro_rules! scalars {
    ($($method:ident($type:ty))*) => {$(
        fn $method(self, value: $type) -> Result {
            Ok(value.into())
        }
    )*};
}

/// Methods that open a list or a map, which may be the content of a variant.
macro_rules! compounds {
    ($($method:ident($($argument:tt: $type:ty),*) -> $parts:ty = $variant:expr;)*) => {$(
        fn $method(self, $($argument: $type),*) -> Result<$parts> {
            Ok(Compound { capture: self, variant: $variant, parts: Vec::new() })
        }
    )*};
}

impl Serializer for Capture {
    type Ok = Plain;
    type Error = SerdeError;
    type SerializeSeq = Items;
    type SerializeTuple = Items;
    type SerializeTupleStruct = Items;
    type SerializeTupleVariant = Items;
    type SerializeMap = Entries;
    type SerializeStruct = Entries;
    type SerializeStructVariant = Entries;

    scalars! {
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64)
        serialize_i128(i128) serialize_u128(u128)
        serialize_f32(f32) serialize_f64(f64) serialize_bool(bool)
    }

    fn serialize_char(self, value: char) -> Result {
        Ok(Plain::Str(value.into()))
    }

    fn serialize_str(self, value: &str) -> Result {
        Ok(Plain::Str(value.into()))
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<Plain> {
        Plain::from_bytes(bytes).map_err(SerdeError)
    }

    fn serialize_none(self) -> Result {
        Ok(Plain::Null)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        self.child(value).map(Plain::some)
    }

    fn serialize_unit(self) -> Result {
        Ok(Plain::Null)
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result {
        Ok(Plain::Null)
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result {
        Ok(Plain::Str(variant.into()))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Result {
        self.child(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result {
        Ok(in_variant(Some(variant), self.child(value)?))
    }

    compounds! {
        serialize_seq(_: Option<usize>) -> Items = None;
        serialize_tuple(_: usize) -> Items = None;
        serialize_tuple_struct(_: &'static str, _: usize) -> Items = None;
        serialize_tuple_variant(_: &'static str, _: u32, name: &'static str, _: usize) -> Items = Some(name);
        serialize_map(_: Option<usize>) -> Entries = None;
        serialize_struct(_: &'static str, _: usize) -> Entries = None;
        serialize_struct_variant(_: &'static str, _: u32, name: &'static str, _: usize) -> Entries = Some(name);
    }
}

struct Compound<T> {
    capture: Capture,
    variant: Option<&'static str>,
    parts: Vec<T>,
}

type Items = Compound<Plain>;
type Entries = Compound<(Plain, Plain)>;

macro_rules! items {
    ($($trait:ident::$method:ident),*) => {$(
        impl ser::$trait for Items {
            type Ok = Plain;
            type Error = SerdeError;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
                self.parts.push(self.capture.child(value)?);
                Ok(())
            }

            fn end(self) -> Result {
                Ok(in_variant(self.variant, Plain::Seq(self.parts)))
            }
        }
    )*};
}

items!(
    SerializeSeq::serialize_element,
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field,
    SerializeTupleVariant::serialize_field
);

macro_rules! fields {
    ($($trait:ident),*) => {$(
        impl ser::$trait for Entries {
            type Ok = Plain;
            type Error = SerdeError;

            fn serialize_field<T>(&mut self, name: &'static str, value: &T) -> Result<()>
            where
                T: Serialize + ?Sized,
            {
                ser::SerializeMap::serialize_entry(self, name, value)
            }

            fn end(self) -> Result {
                ser::SerializeMap::end(self)
            }
        }
    )*};
}

fields!(SerializeStruct, SerializeStructVariant);

impl ser::SerializeMap for Entries {
    type Ok = Plain;
    type Error = SerdeError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.parts.push((self.capture.child(key)?, Plain::Null));
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        let Some((_, slot)) = self.parts.last_mut() else {
            return Err(ser::Error::custom("a map gave a value before any key"));
        };
        *slot = self.capture.child(value)?;
        Ok(())
    }

    fn end(self) -> Result {
        Ok(in_variant(self.variant, Plain::Map(self.parts)))
    }
}
