//! Describing a tensor in terms of stored ones.

use std::ops::{Bound, RangeBounds};

use ndarray::ArrayD;

use super::compute::Computation;
use crate::catalog::read::Recipe;
use crate::dtype::{Shape, closed};
use crate::error::Result;
use crate::tensor::Element;

/// A tensor made from stored ones: another key, a slice of one, several joined, or what a closure
/// computes from them.
///
/// Nothing is read until it is loaded, and a slice along the first axis reads only its own bytes,
/// unless a checksum covers more.
/// A string converts to the source of that key.
///
/// ```
/// use paramtree::{Load, Source};
///
/// let (rank, rows) = (1, 25_000);
/// let load = Load::new("model.safetensors")
///     .source("embed", Source::key("embed").slice(0, rank * rows..(rank + 1) * rows))
///     .source("h.*.qkv", Source::join(0, ["h.*.q", "h.*.k", "h.*.v"]));
/// ```
#[derive(Clone, Debug)]
pub struct Source {
    base: Base,
    changes: Vec<Change>,
}

#[derive(Clone, Debug)]
enum Base {
    Key(String),
    Join(usize, Vec<Source>),
    Computed(Computation, Vec<Source>),
}

#[derive(Clone, Debug)]
enum Change {
    Slice(usize, Bound<usize>, Bound<usize>),
    Permute(Vec<usize>),
    Transpose,
}

impl Source {
    /// The tensor under `key`.
    pub fn key(key: impl Into<String>) -> Self {
        Self { base: Base::Key(key.into()), changes: Vec::new() }
    }

    /// `parts` one after another along `axis`. They must agree in their other axes, and in dtype
    /// unless one is quantised: then all are expanded.
    pub fn join(axis: usize, parts: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        let parts = parts.into_iter().map(Into::into).collect();
        Self { base: Base::Join(axis, parts), changes: Vec::new() }
    }

    /// What `closure` makes of `parts`, each cast to `T`. It has the shape of the first part.
    ///
    /// The closure is called during the read, on its threads, and each of those holds the arrays of
    /// one call at a time. It should not use a GPU, whose copies may be waiting for it.
    ///
    /// ```
    /// use paramtree::{Checkpoint, DeviceResident, Source, StateDict, Tensor, ndarray::array};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// let (values, mask) = (array![1.0_f32, 2.0], array![0.0_f32, 1.0]);
    /// StateDict::from_iter([("w", Tensor::from(values)), ("mask", mask.into())]).save(&folder)?;
    /// let pruned = Source::compute::<f32>(["w", "mask"], |parts| Ok(&parts[0] * &parts[1]));
    /// let weight = Checkpoint::open(&folder)?.read(pruned)?;
    /// assert_eq!(weight.view::<f32>()?.as_slice(), Some(&[0.0, 2.0][..]));
    /// # Ok::<(), paramtree::Error>(())
    /// ```
    pub fn compute<T: Element>(
        parts: impl IntoIterator<Item = impl Into<Self>>,
        closure: impl Fn(Vec<ArrayD<T>>) -> Result<ArrayD<T>> + Send + Sync + 'static,
    ) -> Self {
        Self::computed(Computation::new(None, closure), parts)
    }

    /// [`compute`](Self::compute) for a result of another `shape`, which a load must know before it reads.
    pub fn compute_shaped<T: Element>(
        shape: &[usize],
        parts: impl IntoIterator<Item = impl Into<Self>>,
        closure: impl Fn(Vec<ArrayD<T>>) -> Result<ArrayD<T>> + Send + Sync + 'static,
    ) -> Self {
        Self::computed(Computation::new(Some(Shape::from_slice(shape)), closure), parts)
    }

    fn computed(how: Computation, parts: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        let parts = parts.into_iter().map(Into::into).collect();
        Self { base: Base::Computed(how, parts), changes: Vec::new() }
    }

    /// Keeps `range` of `axis`.
    #[must_use]
    pub fn slice(self, axis: usize, range: impl RangeBounds<usize>) -> Self {
        self.then(Change::Slice(axis, range.start_bound().cloned(), range.end_bound().cloned()))
    }

    /// Swaps the last two axes. A tensor with fewer stays as it is.
    #[must_use]
    pub fn transpose(self) -> Self {
        self.then(Change::Transpose)
    }

    /// Reorders the axes, so that axis `n` is the former `axes[n]`.
    #[must_use]
    pub fn permute(self, axes: impl IntoIterator<Item = usize>) -> Self {
        self.then(Change::Permute(axes.into_iter().collect()))
    }

    fn then(mut self, change: Change) -> Self {
        self.changes.push(change);
        self
    }

    /// Every key that it names, in order.
    pub(super) fn keys(&self) -> Vec<&str> {
        match &self.base {
            Base::Key(key) => vec![key],
            Base::Join(_, parts) | Base::Computed(_, parts) => {
                parts.iter().flat_map(Self::keys).collect()
            }
        }
    }

    /// Those of its keys whose tensors a closure gets.
    pub(super) fn computed_keys(&self) -> Vec<&str> {
        match &self.base {
            Base::Key(_) => Vec::new(),
            Base::Join(_, parts) => parts.iter().flat_map(Self::computed_keys).collect(),
            Base::Computed(..) => self.keys(),
        }
    }

    /// Works out where the elements lie, given where those of each key do.
    pub(super) fn recipe(&self, find: &mut impl FnMut(&str) -> Result<Recipe>) -> Result<Recipe> {
        let mut recipe = match &self.base {
            Base::Key(key) => find(key)?,
            Base::Join(axis, parts) => {
                let parts = parts.iter().map(|part| part.recipe(find));
                Recipe::join(*axis, parts.collect::<Result<_>>()?)?
            }
            Base::Computed(computation, parts) => {
                let parts = parts.iter().map(|part| part.recipe(find));
                computation.recipe(parts.collect::<Result<_>>()?)?
            }
        };
        for change in &self.changes {
            match *change {
                Change::Slice(axis, start, end) => {
                    let len = recipe.shape().get(axis).copied().unwrap_or(0);
                    recipe.slice(axis, closed((start, end), len))?;
                }
                Change::Permute(ref axes) => recipe.permute(axes)?,
                Change::Transpose => recipe.transpose()?,
            }
        }
        Ok(recipe)
    }
}

impl<K: AsRef<str>> From<K> for Source {
    fn from(key: K) -> Self {
        Self::key(key.as_ref())
    }
}
