//! Which tensors are cut among ranks, and along which axis.

use std::ops::Range;

use crate::error::{Quoted, Result, bail};
use crate::path::Pattern;

/// Says which tensors each rank holds only a part of. All others are replicated.
///
/// Patterns are those of a [`Load`](crate::Load), and the last that matches a key decides. A tie is
/// split if any of its keys is. A tensor with no axes never is.
///
/// ```
/// use paramtree::{DeviceResident, Load, Sharding, StateDict, Tensor};
///
/// let stored = StateDict::from_iter([("fc.weight", Tensor::<f32>::zeros(vec![10, 4])?)]);
/// let rows = Sharding::new().split("*.weight", 0);
/// let own = StateDict::read(Load::new(stored).shard(3, 4, &rows))?;
/// assert_eq!(own["fc.weight"].shape(), [1, 4]);
/// assert_eq!(Sharding::chunk(10, 3, 4), 9..10);
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Sharding {
    rules: Vec<(Pattern, Option<usize>)>,
    #[cfg(feature = "mpi")]
    pub(crate) allows_equal_parts: bool,
}

impl Sharding {
    /// One that replicates everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cuts the tensors that match along `axis`.
    pub fn split(mut self, pattern: impl Into<String>, axis: usize) -> Self {
        self.rules.push((Pattern::new(pattern), Some(axis)));
        self
    }

    /// Makes an exception to an earlier [`split`](Self::split).
    pub fn replicate(mut self, pattern: impl Into<String>) -> Self {
        self.rules.push((Pattern::new(pattern), None));
        self
    }

    /// Lets a [group save](crate::distributed::Group::save) parts that are the same on every rank.
    /// That is otherwise taken for a model that was never cut.
    #[cfg(feature = "mpi")]
    pub fn allow_equal_parts(mut self) -> Self {
        self.allows_equal_parts = true;
        self
    }

    /// The part of an axis of `len` that `rank` holds, as `torch.chunk` cuts it. The last may be short
    /// or empty.
    pub fn chunk(len: usize, rank: usize, ranks: usize) -> Range<usize> {
        let start = |rank: usize| len.div_ceil(ranks.max(1)).saturating_mul(rank).min(len);
        start(rank)..start(rank.saturating_add(1))
    }

    /// The axis along which the tensor with these keys and this shape is cut.
    pub(crate) fn axis<'k>(
        &self,
        keys: impl Iterator<Item = &'k str>,
        shape: &[usize],
    ) -> Result<Option<usize>> {
        let mut axes =
            keys.filter_map(|key| Some((key, self.rules.iter().rfind(|it| it.0.matches(key))?.1?)));
        let Some((key, axis)) = axes.next().filter(|_| !shape.is_empty()) else { return Ok(None) };
        if let Some((other, _)) = axes.find(|&(_, other)| other != axis) {
            bail!(
                InvalidInput,
                "{} and {} are tied, and cannot be split along different axes",
                Quoted(key),
                Quoted(other)
            );
        }
        if axis >= shape.len() {
            bail!(Mismatch, "{} has shape {shape:?}, and no axis {axis} to split", Quoted(key));
        }
        Ok(Some(axis))
    }

    /// Fails if it is meant to split something, and `is_any_split` says that it has not.
    pub(crate) fn check_used(&self, is_any_split: bool) -> Result<()> {
        match self.rules.iter().find(|(_, axis)| axis.is_some() && !is_any_split) {
            Some((pattern, _)) => bail!(
                Mismatch,
                "no tensor's whole key matches {}, to be split",
                Quoted(pattern.as_str())
            ),
            None => Ok(()),
        }
    }
}

/// One rank's part of a load.
#[derive(Clone, Debug)]
pub(super) struct Shard {
    pub rank: usize,
    pub ranks: usize,
    pub sharding: Sharding,
}
