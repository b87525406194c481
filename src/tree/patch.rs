//! The commit of a load or an initialiser: finished tensors, swapped into the tree.

use std::collections::BTreeMap;

use super::{ByLeaf, DeviceResident, LeafId, LeafMut, ValueMut, VisitorMut, WalkerMut};
use crate::error::{Error, Result, err};
use crate::path::KeyPath;
use crate::tensor::AnyTensor;
use crate::value::Plain;

/// New values for the leaves of a tree that is [held](super::hold), and is as it was at planning.
#[derive(Debug, Default)]
pub(crate) struct Patch(ByLeaf<AnyTensor>);

impl Patch {
    /// Each value has its leaf's dtype and rank. Gradients stay.
    pub fn new(ids: Vec<LeafId>, values: Vec<AnyTensor>) -> Self {
        Self(ByLeaf::new(ids, values))
    }

    pub fn set(&mut self, id: LeafId, value: AnyTensor) {
        self.0.push(id, value);
    }

    /// Swaps everything in.
    pub fn apply(self, tree: &mut (impl DeviceResident + ?Sized)) -> Result<()> {
        self.apply_loaded(tree, &BTreeMap::new(), |_, _| Ok(()))
    }

    /// Also gives state dicts the new `settings`, and calls `set_value` on each `persistent` field.
    pub fn apply_loaded(
        self,
        tree: &mut (impl DeviceResident + ?Sized),
        settings: &BTreeMap<String, Plain>,
        set_value: impl FnMut(&KeyPath, ValueMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut commit = Commit { values: self.0, set_value };
        let mut walker = WalkerMut::new(&mut commit);
        walker.loaded_settings = Some(settings);
        tree.walk_mut(&mut walker)?;
        commit.values.expect_all_taken()
    }
}

/// The last walk of a change that was planned and held by other means than `prepare`.
pub(crate) fn commit(
    tree: &mut (impl DeviceResident + ?Sized),
    visitor: &mut dyn VisitorMut,
) -> Result<()> {
    tree.walk_mut(&mut WalkerMut::new(visitor))?;
    visitor.finish()
}

pub(crate) fn replaced_meanwhile() -> Error {
    err!(InvalidTree, "the leaf was replaced while the tree was being changed")
}

struct Commit<F> {
    values: ByLeaf<AnyTensor>,
    set_value: F,
}

impl<F: FnMut(&KeyPath, ValueMut<'_>) -> Result<()>> VisitorMut for Commit<F> {
    fn visit(&mut self, _: &KeyPath, leaf: LeafMut<'_>) -> Result<()> {
        let index = self.values.find(leaf.as_leaf().id());
        let Some(new) = index.and_then(|index| self.values.items[index].take()) else {
            return Ok(());
        };
        if leaf.dtype() != new.dtype() || leaf.rank().is_some_and(|r| new.rank() != Some(r)) {
            return Err(replaced_meanwhile());
        }
        *leaf.value = new;
        Ok(())
    }

    fn visit_value(&mut self, path: &KeyPath, value: ValueMut<'_>) -> Result<()> {
        (self.set_value)(path, value)
    }
}
