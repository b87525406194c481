//! Shapes, and the checked arithmetic on them.

use smallvec::SmallVec;

use super::DType;
use crate::error::{Error, Result, err};
use crate::limits;

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// The bytes that a dense tensor takes, or a `Limit` error if no such tensor can exist.
#[inline]
pub(crate) fn byte_len(dtype: DType, shape: &[usize]) -> Result<usize> {
    let (mut bytes, mut is_empty) = (dtype.size(), false);
    for &axis in shape {
        // ndarray asks that the other axes fit even where one is 0.
        bytes = bytes.saturating_mul(axis.max(1));
        is_empty |= axis == 0;
    }
    if shape.len() > limits::RANK || isize::try_from(bytes).is_err() {
        return Err(past_a_limit(dtype, shape));
    }
    Ok(if is_empty { 0 } else { bytes })
}

#[cold]
fn past_a_limit(dtype: DType, shape: &[usize]) -> Error {
    match shape.len() {
        0..=limits::RANK => {
            err!(Limit, "a {dtype} tensor of shape {shape:?} is too large to address")
        }
        rank => err!(Limit, "a tensor has {rank} axes, and the limit is {}", limits::RANK),
    }
}
