//! Describing a tensor in terms of stored ones.

use std::ops::{Bound, RangeBounds};

use crate::catalog::read::Recipe;
use crate::dtype::closed;
use crate::error::Result;

/// A tensor made from stored ones: another key, a slice of one, or several joined.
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

    /// `parts` one after another along `axis`. They must agree in dtype and in their other axes.
    pub fn join(axis: usize, parts: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        let parts = parts.into_iter().map(Into::into).collect();
        Self { base: Base::Join(axis, parts), changes: Vec::new() }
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
            Base::Join(_, parts) => parts.iter().flat_map(Self::keys).collect(),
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
