//! A tensor whose elements are computed from those of others while it is read.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use super::View;
use super::recipe::Recipe;
use crate::dtype::{DType, byte_len};
use crate::error::Result;

/// How to compute a tensor a part at a time. Ranges count elements in C order.
pub(crate) trait Formula: Debug + Send + Sync {
    /// Each range that is made starts at a multiple of this, and ends at one or with the tensor.
    fn unit(&self) -> usize {
        1
    }

    /// The elements of an input that `made` comes from. It may run past the input's end.
    fn needs(&self, _input: usize, made: Range<usize>) -> Range<usize> {
        made
    }

    /// Whether each part needs all of a large input, so that one thread should make all the parts.
    fn holds_inputs(&self) -> bool {
        false
    }

    /// Fills `out` with the elements in `made`, given what they [need](Self::needs) of each input.
    fn make(&self, made: Range<usize>, inputs: &[&[u8]], out: &mut [u8]) -> Result<()>;
}

#[derive(Clone, Debug)]
pub(crate) struct Computed {
    /// Picks from the formula's result, as another view picks from its blob.
    pub view: View,
    /// The elements in that result.
    pub len: usize,
    /// At least one, each with the dtype in which the formula takes it.
    pub inputs: Vec<(Recipe, DType)>,
    pub formula: Arc<dyn Formula>,
}

impl PartialEq for Computed {
    fn eq(&self, other: &Self) -> bool {
        (&self.view, &self.inputs) == (&other.view, &other.inputs)
            && Arc::ptr_eq(&self.formula, &other.formula)
    }
}

impl Recipe {
    /// The caller has checked that the inputs fit the formula. `dtype` has no packed elements.
    pub fn computed(
        dtype: DType,
        shape: &[usize],
        inputs: Vec<(Self, DType)>,
        formula: Arc<dyn Formula>,
    ) -> Result<Self> {
        let len = byte_len(dtype, shape)? / dtype.size();
        let view = View::dense(0, 0, dtype, shape.into());
        Ok(Self::Computed(Box::new(Computed { view, len, inputs, formula })))
    }

    /// The same elements in `shape`, which has as many.
    pub fn reshaped(self, shape: &[usize]) -> Result<Self> {
        let dtype = self.dtype();
        Self::computed(dtype, shape, vec![(self, dtype)], Arc::new(Unchanged))
    }

    /// Its real values as `f32`, which can be rearranged freely.
    pub fn expanded(&self) -> Result<Self> {
        let inputs = vec![(self.clone(), DType::F32)];
        Self::computed(DType::F32, self.shape(), inputs, Arc::new(Unchanged))
    }
}

#[derive(Debug)]
struct Unchanged;

impl Formula for Unchanged {
    fn make(&self, _: Range<usize>, inputs: &[&[u8]], out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(inputs[0]);
        Ok(())
    }
}
