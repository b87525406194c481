//! A user's closure as the formula of a tensor.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ndarray::ArrayD;

use crate::catalog::Formula;
use crate::catalog::read::Recipe;
use crate::dtype::{DType, Shape, can_cast};
use crate::error::{Result, bail};
use crate::tensor::{Element, array_from_bytes, array_to_bytes};

type Erased = dyn Fn(&[Shape], &[&[u8]], &[usize], &mut [u8]) -> Result<()> + Send + Sync;

/// A closure with its element type erased, and the shape of its result if it was given.
#[derive(Clone)]
pub(super) struct Computation {
    closure: Arc<Erased>,
    dtype: DType,
    shape: Option<Shape>,
}

impl Computation {
    pub fn new<T: Element>(
        shape: Option<Shape>,
        closure: impl Fn(Vec<ArrayD<T>>) -> Result<ArrayD<T>> + Send + Sync + 'static,
    ) -> Self {
        let erased = move |shapes: &[Shape], inputs: &[&[u8]], shape: &[usize], out: &mut [u8]| {
            let arrays =
                shapes.iter().zip(inputs).map(|(shape, bytes)| array_from_bytes(shape, bytes));
            let result = closure(arrays.collect::<Result<_>>()?)?;
            if result.shape() != shape {
                bail!(Mismatch, "its closure gave shape {:?}, not {shape:?}", result.shape());
            }
            array_to_bytes(result, out);
            Ok(())
        };
        Self { closure: Arc::new(erased), dtype: T::DTYPE, shape }
    }

    pub fn recipe(&self, parts: Vec<Recipe>) -> Result<Recipe> {
        let Some(first) = parts.first() else {
            bail!(InvalidInput, "a computed source needs at least one part");
        };
        if let Some(part) = parts.iter().find(|part| !can_cast(part.dtype(), self.dtype)) {
            bail!(
                Mismatch,
                "a part is {}, which cannot be cast to its closure's {}",
                part.dtype(),
                self.dtype
            );
        }
        let shape = self.shape.clone().unwrap_or_else(|| first.shape().into());
        let shapes = parts.iter().map(|part| part.shape().into()).collect();
        let call = Call { computation: self.clone(), shapes, shape: shape.clone() };
        let inputs = parts.into_iter().map(|part| (part, self.dtype)).collect();
        Recipe::computed(self.dtype, &shape, inputs, Arc::new(call))
    }
}

impl fmt::Debug for Computation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a closure on {}", self.dtype)
    }
}

/// One use of a computation, which makes a whole tensor from whole tensors.
#[derive(Debug)]
struct Call {
    computation: Computation,
    shapes: Vec<Shape>,
    shape: Shape,
}

impl Formula for Call {
    fn unit(&self) -> usize {
        usize::MAX
    }

    fn needs(&self, _: usize, _: Range<usize>) -> Range<usize> {
        0..usize::MAX
    }

    fn holds_inputs(&self) -> bool {
        true
    }

    fn make(&self, _: Range<usize>, inputs: &[&[u8]], out: &mut [u8]) -> Result<()> {
        (self.computation.closure)(&self.shapes, inputs, &self.shape, out)
    }
}
