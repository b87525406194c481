//! The commit of a load or an initialiser: finished tensors, swapped into the tree.

use std::collections::BTreeMap;

use super::visitor::Each;
use super::{ByLeaf, DeviceResident, LeafId, LeafMut, ValueMut, VisitorMut, WalkerMut};
use crate::engine::{self, Observer};
use crate::error::{Error, Result, bail, err};
use crate::path::KeyPath;
use crate::tensor::AnyTensor;
use crate::value::Plain;

/// New values for the leaves of a tree that is [held](super::hold()), and is as it was at planning.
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

    /// Copies the values of packed leaves into their memory, and leaves the others for
    /// [`apply`](Self::apply). It is one batch, so only a copy that fails leaves some changed.
    pub fn write_packed(&mut self, tree: &mut (impl DeviceResident + ?Sized)) -> Result<()> {
        let (mut ids, mut values, mut targets) = (Vec::new(), Vec::new(), Vec::new());
        let take = |_: &KeyPath, leaf: LeafMut<'_>| {
            let id = leaf.as_leaf().id();
            if leaf.is_packed()
                && let Some(index) = self.0.find(id)
                && let slot = &mut self.0.items[index]
                && slot
                    .as_ref()
                    .is_some_and(|new| new.dtype() == leaf.dtype() && new.is_like(&leaf))
                && let Some(target) = leaf.value.take_exclusive()
            {
                ids.push(id);
                values.extend(slot.take());
                targets.push(target);
            }
            Ok(())
        };
        let copied = commit(tree, &mut Each(take)).and_then(|()| {
            let sources = values.iter().map(AnyTensor::buffer).collect::<Result<Vec<_>>>()?;
            engine::copy_into(&mut targets, &sources, &Observer::default())
        });
        let written = values.iter().zip(targets).map(|(new, bytes)| new.with(new.device(), bytes));
        Self::new(ids, written.collect()).apply(tree).and(copied)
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
        let is_retyped = leaf.dtype() != new.dtype() && !leaf.scope.untyped;
        if is_retyped || leaf.rank().is_some_and(|r| new.rank() != Some(r)) {
            return Err(replaced_meanwhile());
        }
        if leaf.is_packed() {
            bail!(InvalidTree, "the tensor is packed, and a move of it is under way");
        }
        *leaf.value = new;
        Ok(())
    }

    fn visit_value(&mut self, path: &KeyPath, value: ValueMut<'_>) -> Result<()> {
        (self.set_value)(path, value)
    }
}

/// Calls `change` on the leaves of a held tree that have these ids, with the place of each id.
pub(crate) fn change_leaves(
    tree: &mut (impl DeviceResident + ?Sized),
    ids: &[LeafId],
    mut change: impl FnMut(usize, LeafMut<'_>),
) -> Result<()> {
    let mut places = ByLeaf::new(ids.to_vec(), (0..ids.len()).collect());
    let visit = |_: &KeyPath, leaf: LeafMut<'_>| {
        let place = places.find(leaf.as_leaf().id()).and_then(|index| places.items[index].take());
        place.into_iter().zip([leaf]).for_each(|(place, leaf)| change(place, leaf));
        Ok(())
    };
    commit(tree, &mut Each(visit))?;
    places.expect_all_taken()
}
