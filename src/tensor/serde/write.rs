//! Serializing leaves.

use ndarray::Dimension;
use serde::ser::{self, Serialize, SerializeStruct, Serializer};

use super::scalar::Scalar;
use super::{Encoding, FIELDS, Form, NAME};
use crate::tensor::{AnyTensor, Element, Param, Tensor};

/// Works from any device. A lazy tensor is an error.
impl Serialize for AnyTensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        write(self, false, serializer)
    }
}

/// Works from any device. A lazy tensor is an error.
impl<T: Element, D: Dimension> Serialize for Tensor<T, D> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        AnyTensor::serialize(self, serializer)
    }
}

/// Writes the value, and whether it is frozen. The gradient is left out.
impl<T: Element, D: Dimension> Serialize for Param<T, D> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        write(self, !self.is_trainable(), serializer)
    }
}

fn write<S: Serializer>(
    tensor: &AnyTensor,
    frozen: bool,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let bytes = match tensor.buffer().map_err(ser::Error::custom)?.host() {
        Some(bytes) => bytes,
        None => &tensor.to_bytes().map_err(ser::Error::custom)?,
    };
    let encoding = if serializer.is_human_readable() { Encoding::Text } else { Encoding::Raw };
    let form = Form { encoding, dtype: tensor.dtype(), frozen };

    let mut fields = serializer.serialize_struct(NAME, FIELDS.len())?;
    fields.serialize_field("v", &form.v())?;
    fields.serialize_field("dim", tensor.shape())?;
    fields.serialize_field("data", &Data { form, bytes })?;
    fields.end()
}

struct Data<'a> {
    form: Form,
    bytes: &'a [u8],
}

impl Serialize for Data<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let dtype = self.form.scalar_dtype();
        if self.form.encoding == Encoding::Raw {
            return serializer.serialize_bytes(self.bytes);
        }
        let elements = self.bytes.chunks_exact(dtype.size());
        serializer.collect_seq(elements.map(|element| Scalar::of(dtype, element)))
    }
}
