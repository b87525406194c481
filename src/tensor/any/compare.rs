//! `==` and `Debug`.

use std::borrow::Cow;
use std::fmt;

use super::{AnyTensor, Data};
use crate::dtype::{DType, cast_part};
use crate::value::Plain;

/// Elements that `Debug` shows.
const SHOWN: usize = 6;

impl AnyTensor {
    fn bytes_anywhere(&self) -> Option<Cow<'_, [u8]>> {
        self.buffer().ok()?.host().map(Cow::from).or_else(|| self.to_bytes().ok().map(Cow::from))
    }
}

/// Tensors are equal if their dtypes, shapes and values are, whatever their devices: data on a GPU is
/// copied to compare it. As for floats, a NaN equals nothing. Lazy tensors equal only each other.
impl PartialEq for AnyTensor {
    fn eq(&self, other: &Self) -> bool {
        let form = |it: &Self| (it.dtype, it.has_shape(), it.is_lazy());
        if form(self) != form(other) || self.shape != other.shape {
            return false;
        }
        match (self.bytes_anywhere(), other.bytes_anywhere()) {
            (Some(a), Some(b)) => match self.dtype {
                DType::C64 => are_equal_floats(DType::F32, &a, &b),
                DType::C128 => are_equal_floats(DType::F64, &a, &b),
                dtype if dtype.is_float() => are_equal_floats(dtype, &a, &b),
                _ => a == b,
            },
            _ => self.is_lazy(),
        }
    }
}

fn are_equal_floats(dtype: DType, a: &[u8], b: &[u8]) -> bool {
    const AT_ONCE: usize = 1024;
    let widened = |part: &[u8]| {
        let mut wide = [[0; 8]; AT_ONCE];
        let out = wide[..part.len() / dtype.size()].as_flattened_mut();
        cast_part(dtype, part, 0, DType::F64, out).ok().map(|()| wide.map(f64::from_le_bytes))
    };
    let len = AT_ONCE * dtype.size();
    a.chunks(len).map(widened).eq(b.chunks(len).map(widened))
}

/// Prints `f32[2, 3] on cpu: [1.0, 2.0, …]`. Values on a GPU are left out, since nothing is copied.
impl fmt::Debug for AnyTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, shape, device, data } = self;
        let buffer = match data {
            Data::Filled(buffer) => buffer,
            Data::Lazy | Data::Failed(_) => return write!(f, "lazy {dtype}{shape:?} on {device}"),
            Data::Offloaded(_) => return write!(f, "lazy {dtype}{shape:?} on disk"),
            Data::Shapeless { .. } => return write!(f, "lazy {dtype}[..] on {device}"),
        };
        write!(f, "{dtype}{shape:?} on {device}")?;
        let Some(bytes) = buffer.host().filter(|_| dtype.block_len() == 1) else { return Ok(()) };
        let first =
            bytes.chunks(dtype.size()).take(SHOWN).flat_map(|it| Plain::from_element(*dtype, it));
        let more = (self.len() > SHOWN).then(|| "…".into());
        write!(
            f,
            ": [{}]",
            first.map(|it| it.to_string()).chain(more).collect::<Vec<_>>().join(", ")
        )
    }
}
