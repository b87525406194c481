//! serde for the leaves, in ndarray's `{v, dim, data}` struct.
//!
//! `v` says how to read the rest. Asking the deserializer whether it is human-readable would not
//! do: behind `flatten` and `untagged`, serde says so of every format.

mod read;
mod scalar;
mod write;

use crate::dtype::DType;
use crate::error::{Bytes, err};

const NAME: &str = "Array";
const FIELDS: &[&str] = &["v", "dim", "data"];

/// Makes room for `more` items. The input decides how many come, so running out is an error.
fn reserve<T>(items: &mut Vec<T>, more: usize) -> crate::Result<()> {
    items.try_reserve(more).map_err(|_| {
        let bytes = Bytes(((items.len() + more) * size_of::<T>()) as u64);
        err!(OutOfMemory, "cpu has no room for a tensor of {bytes} or more")
    })
}

/// How `data` holds the elements.
#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    /// As ndarray writes them, which leaves the dtype to the reader.
    Ndarray,
    /// A sequence of numbers, with words for NaN and the infinities.
    Text,
    /// Bytes in C order, little endian.
    Raw,
}

/// What `v` stands for.
#[derive(Clone, Copy)]
struct Form {
    encoding: Encoding,
    dtype: DType,
    /// A `Param` that is not trainable. A fourth field could not say so: formats such as postcard
    /// store no count of fields, so only `v` can tell a reader what follows.
    frozen: bool,
}

impl Form {
    const NDARRAY: u8 = 1;

    /// Stored files hold these numbers, so they never change.
    fn v(self) -> u8 {
        let dtype = self.dtype as u8;
        match (self.encoding, self.frozen) {
            (Encoding::Ndarray, _) => Self::NDARRAY,
            (Encoding::Text, true) => 50 + dtype,
            (Encoding::Text, false) => 100 + dtype,
            (Encoding::Raw, true) => 150 + dtype,
            (Encoding::Raw, false) => 200 + dtype,
        }
    }

    /// The form that `v` names, for a reader that may insist on a dtype.
    fn parse(v: u8, wanted: Option<DType>) -> Result<Self, String> {
        if v == Self::NDARRAY {
            let dtype = wanted.ok_or(
                "ndarray's own form (`v` is 1) does not name its dtype; read it as a `Tensor<T>`",
            )?;
            return Ok(Self { encoding: Encoding::Ndarray, dtype, frozen: false });
        }
        let forms = |&dtype| {
            [Encoding::Text, Encoding::Raw]
                .map(|encoding| [false, true].map(|frozen| Self { encoding, dtype, frozen }))
        };
        let Some(form) = DType::ALL.iter().flat_map(forms).flatten().find(|it| it.v() == v) else {
            return Err(format!(
                "`v` is {v}, which names no tensor encoding that this version can read"
            ));
        };
        match wanted {
            Some(wanted) if wanted != form.dtype => {
                Err(format!("the stored tensor is {}, not {wanted}", form.dtype))
            }
            _ => Ok(form),
        }
    }
}
