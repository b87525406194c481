//! Shapes, and the checked arithmetic on them.

use std::ops::{Bound, Range, RangeBounds};

use smallvec::SmallVec;

use super::DType;
use crate::error::{Error, ErrorKind, Result, bail, err};
use crate::limits;

pub(crate) type Shape = SmallVec<[usize; 4]>;

/// The bytes that a dense tensor takes, or an error if no such tensor can exist.
#[inline]
pub(crate) fn byte_len(dtype: DType, shape: &[usize]) -> Result<usize> {
    let (mut elements, mut is_empty) = (1_usize, false);
    for &axis in shape {
        // ndarray asks that the other axes fit even where one is 0.
        elements = elements.saturating_mul(axis.max(1));
        is_empty |= axis == 0;
    }
    let bytes = dtype.block().bytes_of(elements);
    let longest = bytes.max(elements);
    if shape.len() > limits::RANK || isize::try_from(longest).is_err() {
        return Err(past_a_limit(dtype, shape));
    }
    if !is_empty && dtype.block_len() > 1 && !elements.is_multiple_of(dtype.block_len()) {
        bail!(Mismatch, "shape {shape:?} cuts a {dtype} block of {} elements", dtype.block_len());
    }
    Ok(if is_empty { 0 } else { bytes })
}

/// [`byte_len`] of a shape that a file gives, and is to blame for.
pub(crate) fn stored_len(dtype: DType, shape: &[usize]) -> Result<usize> {
    byte_len(dtype, shape).map_err(|error| match error.kind() {
        ErrorKind::Mismatch => err!(Format, "{error}"),
        _ => error,
    })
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

/// A range with both ends. One that is open runs to `len`.
pub(crate) fn closed(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let at = |bound: Bound<&usize>, open, is_end: bool| match bound {
        Bound::Included(&index) => index.saturating_add(usize::from(is_end)),
        Bound::Excluded(&index) => index.saturating_add(usize::from(!is_end)),
        Bound::Unbounded => open,
    };
    at(range.start_bound(), 0, false)..at(range.end_bound(), len, true)
}
