//! Deserializing leaves. Memory grows with what was read, never with a length that the input claims.

use std::borrow::Cow;
use std::fmt;

use ndarray::Dimension;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::scalar::{Scalar, ScalarSeed};
use super::{Encoding, FIELDS, Form, NAME, reserve};
use crate::dtype::{DType, Shape, byte_len};
use crate::error::{Result, bail};
use crate::limits;
use crate::tensor::{AnyTensor, Element, Param, Tensor};

/// Gives a tensor on the CPU, of the dtype that was stored.
impl<'de> Deserialize<'de> for AnyTensor {
    fn deserialize<De: Deserializer<'de>>(deserializer: De) -> Result<Self, De::Error> {
        let wanted = Wanted { dtype: None, rank: None };
        deserializer.deserialize_struct(NAME, FIELDS, wanted).map(|(tensor, _)| tensor)
    }
}

/// Gives a tensor on the CPU, and also reads what an ndarray `Array<T, D>` wrote.
impl<'de, T: Element, D: Dimension> Deserialize<'de> for Tensor<T, D> {
    fn deserialize<De: Deserializer<'de>>(deserializer: De) -> Result<Self, De::Error> {
        Param::deserialize(deserializer).map(Self::from)
    }
}

/// Reads what a [`Tensor`] does. The parameter has no gradient, and is frozen if it was stored so.
impl<'de, T: Element, D: Dimension> Deserialize<'de> for Param<T, D> {
    fn deserialize<De: Deserializer<'de>>(deserializer: De) -> Result<Self, De::Error> {
        let wanted = Wanted { dtype: Some(T::DTYPE), rank: D::NDIM };
        let (tensor, form) = deserializer.deserialize_struct(NAME, FIELDS, wanted)?;
        let mut param = Self::from(Tensor::try_from(tensor).map_err(de::Error::custom)?);
        param.set_trainable(!form.frozen);
        Ok(param)
    }
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Field {
    V,
    Dim,
    Data,
}

/// What the type that is being read fixes.
struct Wanted {
    dtype: Option<DType>,
    rank: Option<usize>,
}

impl<'de> Visitor<'de> for Wanted {
    type Value = (AnyTensor, Form);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tensor, with the fields `v`, `dim` and `data`")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let ends_after = |count| de::Error::invalid_length(count, &self);
        let v = fields.next_element()?.ok_or_else(|| ends_after(0))?;
        let form = Form::parse(v, self.dtype).map_err(de::Error::custom)?;
        let dim = DimSeed(Some(form), self.rank);
        let shape = fields.next_element_seed(dim)?.ok_or_else(|| ends_after(1))?;
        let data = fields.next_element_seed(DataSeed(Some(form)))?.ok_or_else(|| ends_after(2))?;
        Ok((data.into_tensor(form, &shape).map_err(de::Error::custom)?, form))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let parse = |v| Form::parse(v, self.dtype).map_err(de::Error::custom);
        let (mut form, mut shape, mut data) = (None, None, None);
        while let Some(field) = fields.next_key()? {
            let dim = DimSeed(form, self.rank);
            let repeated = match field {
                Field::V => form.replace(parse(fields.next_value()?)?).is_some(),
                Field::Dim => shape.replace(fields.next_value_seed(dim)?).is_some(),
                Field::Data => data.replace(fields.next_value_seed(DataSeed(form))?).is_some(),
            };
            if repeated {
                return Err(de::Error::duplicate_field(FIELDS[field as usize]));
            }
        }
        let form = form.ok_or_else(|| de::Error::missing_field("v"))?;
        let shape = shape.ok_or_else(|| de::Error::missing_field("dim"))?;
        let data = data.ok_or_else(|| de::Error::missing_field("data"))?;
        Ok((data.into_tensor(form, &shape).map_err(de::Error::custom)?, form))
    }
}

/// Reads `dim`, given the tensor's form and its rank where they are known.
struct DimSeed(Option<Form>, Option<usize>);

impl<'de> DeserializeSeed<'de> for DimSeed {
    type Value = Shape;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Shape, D::Error> {
        match (self.0.map(|form| form.encoding), self.1) {
            // `v` is still to come. A format that reorders fields describes itself.
            (None, _) => deserializer.deserialize_any(self),
            // ndarray writes a fixed rank as a tuple, for which some formats store no length.
            (Some(Encoding::Ndarray), Some(rank)) => deserializer.deserialize_tuple(rank, self),
            _ => deserializer.deserialize_seq(self),
        }
    }
}

impl<'de> Visitor<'de> for DimSeed {
    type Value = Shape;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a shape of at most {} axes", limits::RANK)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut axes: A) -> Result<Shape, A::Error> {
        let mut shape = Shape::new();
        while let Some(axis) = axes.next_element()? {
            shape.push(axis);
            if shape.len() > limits::RANK {
                return Err(de::Error::invalid_length(shape.len(), &self));
            }
        }
        Ok(shape)
    }
}

enum Data<'de> {
    /// Bytes as they were stored.
    Raw(Cow<'de, [u8]>),
    /// A sequence, turned into the tensor's bytes.
    Decoded(Vec<u8>),
    /// A sequence that came before `v`.
    Undecoded(Vec<Scalar>),
}

impl Data<'_> {
    fn into_tensor(self, form: Form, shape: &[usize]) -> Result<AnyTensor> {
        let bytes = match self {
            Self::Raw(bytes) if form.encoding == Encoding::Raw => bytes,
            Self::Raw(_) => bail!(Mismatch, "`data` holds bytes, but `v` says it is a sequence"),
            Self::Decoded(bytes) => bytes.into(),
            Self::Undecoded(scalars) => {
                let mut bytes = Vec::new();
                scalars.into_iter().try_for_each(|scalar| scalar.append(form, &mut bytes))?;
                bytes.into()
            }
        };
        let (dtype, needed) = (form.dtype, byte_len(form.dtype, shape)?);
        if bytes.len() != needed {
            let (unit, size) = match form.encoding {
                Encoding::Raw => ("bytes", 1),
                _ if !dtype.has_rust_type() => ("bytes", 1),
                _ => ("elements", dtype.size()),
            };
            let (needed, held) = (needed / size, bytes.len() / size);
            bail!(Mismatch, "{dtype} {shape:?} needs {needed} {unit}, but `data` has {held}");
        }
        AnyTensor::from_bytes(dtype, shape, &bytes)
    }
}

/// Reads the [`Data`] of a tensor whose form may not be known yet.
struct DataSeed(Option<Form>);

impl<'de> DeserializeSeed<'de> for DataSeed {
    type Value = Data<'de>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Data<'de>, D::Error> {
        match self.0.map(|form| form.encoding) {
            None => deserializer.deserialize_any(self),
            // Some formats lend bytes only up to the size of a scratch buffer.
            Some(Encoding::Raw) => deserializer.deserialize_byte_buf(self),
            Some(_) => deserializer.deserialize_seq(self),
        }
    }
}

impl<'de> Visitor<'de> for DataSeed {
    type Value = Data<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tensor's elements, as a flat sequence or as bytes")
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Data<'de>, E> {
        Ok(Data::Raw(bytes.into()))
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Data<'de>, E> {
        let mut copy = Vec::new();
        reserve(&mut copy, bytes.len()).map_err(E::custom)?;
        copy.extend_from_slice(bytes);
        Ok(Data::Raw(copy.into()))
    }

    fn visit_byte_buf<E>(self, bytes: Vec<u8>) -> Result<Data<'de>, E> {
        Ok(Data::Raw(bytes.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Data<'de>, A::Error> {
        let mut scalars =
            std::iter::from_fn(|| items.next_element_seed(ScalarSeed(self.0)).transpose());
        let Some(form) = self.0 else {
            let mut undecoded = Vec::new();
            for scalar in scalars {
                reserve(&mut undecoded, 1).map_err(de::Error::custom)?;
                undecoded.push(scalar?);
            }
            return Ok(Data::Undecoded(undecoded));
        };
        let mut bytes = Vec::new();
        scalars
            .try_for_each(|scalar| scalar?.append(form, &mut bytes).map_err(de::Error::custom))?;
        Ok(Data::Decoded(bytes))
    }
}
