//! Some of a tree's leaves, as a tree.

use std::collections::HashSet;
use std::sync::Arc;

use super::inventory::Names;
use super::walk::Walk;
use super::{DeviceResident, Inventory, Leaf, Walker, WalkerMut};
use crate::error::{Quoted, Result, bail};
use crate::path::Pattern;

/// Chooses leaves by role and by path, for [`DeviceResident::part`]. A pattern converts into one.
///
/// Patterns are those of a [`Load`](crate::Load). A tied leaf matches by any of its paths.
#[derive(Clone, Debug)]
#[must_use]
pub struct Filter {
    /// `None` takes every leaf, and `persistent` fields too.
    role: Option<fn(Leaf<'_>) -> bool>,
    matching: Vec<Pattern>,
    except: Vec<Pattern>,
}

impl Filter {
    /// Every leaf and `persistent` field.
    pub fn all() -> Self {
        Self { role: None, matching: Vec::new(), except: Vec::new() }
    }

    /// The parameters that are not frozen.
    pub fn trainable() -> Self {
        Self { role: Some(|leaf| leaf.is_trainable()), ..Self::all() }
    }

    /// Keeps only what matches. With several calls, any of the patterns may match.
    pub fn matching(mut self, pattern: impl Into<String>) -> Self {
        self.matching.push(Pattern::new(pattern));
        self
    }

    /// Leaves out what matches.
    pub fn except(mut self, pattern: impl Into<String>) -> Self {
        self.except.push(Pattern::new(pattern));
        self
    }
}

impl From<&str> for Filter {
    fn from(pattern: &str) -> Self {
        Self::all().matching(pattern)
    }
}

/// The leaves of a tree that a [`Filter`] chose, under their own paths. It is a tree too.
///
/// ```
/// use paramtree::{DeviceResident, Filter, Param, ndarray::array};
///
/// let mut layers = vec![Param::from(array![1.0_f32]); 3];
/// layers.part_mut("{0..1}")?.set_trainable(false)?;
/// let trained = layers.part(Filter::trainable())?.state_dict()?;
/// assert_eq!(Vec::from_iter(trained.keys()), ["2"]);
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Debug)]
pub struct Part<R> {
    tree: R,
    chosen: Arc<HashSet<String>>,
}

impl<R: DeviceResident> Part<R> {
    pub(super) fn new(tree: R, filter: &Filter) -> Result<Self> {
        let Inventory { leaves, values, .. } = Inventory::take(&tree, |_, _| Ok(()))?;
        let leaves =
            leaves.iter().map(|it| (&it.names, filter.role.is_none_or(|has| has(it.as_leaf()))));
        let all = leaves.chain(values.iter().map(|(names, ())| (names, filter.role.is_none())));
        let matches =
            |pattern: &Pattern, names: &Names| names.iter().any(|it| pattern.matches(&it.path));

        let mut patterns = filter.matching.iter().chain(&filter.except);
        if let Some(slip) =
            patterns.find(|pattern| !all.clone().any(|(names, _)| matches(pattern, names)))
        {
            bail!(Mismatch, "no whole path in the tree matches {}", Quoted(slip.as_str()));
        }
        let chosen = all.filter(|&(names, has_role)| {
            let any_of =
                |patterns: &[Pattern]| patterns.iter().any(|pattern| matches(pattern, names));
            has_role
                && (filter.matching.is_empty() || any_of(&filter.matching))
                && !any_of(&filter.except)
        });
        let chosen = chosen.flat_map(|(names, _)| names).map(|name| name.path.clone());
        Ok(Self { chosen: Arc::new(chosen.collect()), tree })
    }
}

impl<T: DeviceResident> Part<&mut T> {
    /// Freezes or thaws the parameters in it.
    pub fn set_trainable(&mut self, trainable: bool) -> Result<()> {
        self.for_each_leaf_mut(|_, mut leaf| {
            leaf.set_trainable(trainable);
            Ok(())
        })
    }
}

impl<R: DeviceResident> DeviceResident for Part<R> {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        walker.declare_part();
        walker.part(&self.chosen, |walker| self.tree.walk(walker))
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        walker.part(&self.chosen, |walker| self.tree.walk_mut(walker))
    }
}
