//! Walking trees side by side.

use std::collections::{HashMap, HashSet};
use std::panic::{self, AssertUnwindSafe};

use super::detach::{Lifetime, detach};
use super::{DeviceResident, Inventory, Item, Leaf, LeafMut, TensorMut, change_leaves, hold};
use crate::error::{Quoted, Result, bail};
use crate::path::KeyPath;
use crate::tensor::Role;

/// The other tree's leaves, checked to have the same paths and shapes as this tree's.
pub(super) struct Partners {
    leaves: Vec<Item>,
    by_path: HashMap<String, usize>,
}

impl Partners {
    pub fn new(
        tree: &(impl DeviceResident + ?Sized),
        other: &(impl DeviceResident + ?Sized),
    ) -> Result<Self> {
        let (still, mut theirs) = Inventory::take_still(other, |_, _| Ok(()))?;
        detach(&mut theirs.leaves, Lifetime::Borrow)?;
        drop(still);
        Self::pair(tree, theirs)
    }

    fn pair(tree: &(impl DeviceResident + ?Sized), other: Inventory<()>) -> Result<Self> {
        let (leaves, other_is_part) = (other.leaves, other.declared.is_part);
        let paths = leaves.iter().enumerate().flat_map(|(index, item)| {
            item.names.iter().map(move |name| (name.path.clone(), index))
        });
        let theirs: HashMap<String, usize> = paths.collect();
        let shared: HashSet<_> =
            leaves.iter().filter(|item| item.is_shared()).map(|item| item.id).collect();
        let mut by_path = HashMap::new();
        let mut paired = vec![false; leaves.len()];
        let (_still, Inventory { leaves: our_leaves, declared, .. }) =
            Inventory::take_still(tree, |_, _| Ok(()))?;
        let (other_is_state, tree_is_state) =
            (is_state_of(&leaves, &our_leaves), is_state_of(&our_leaves, &leaves));
        for ours in our_leaves {
            let (path, shape) = (Quoted(ours.path()), ours.tensor.shape());
            if shared.contains(&ours.id) {
                bail!(
                    InvalidTree,
                    "{path} is in a `Shared` node of both trees, so a change to one would change \
                     the other; make the second tree with `deep_clone`, not `clone`"
                );
            }
            // Either tree may leave out the later paths of a tie.
            let found: Vec<usize> =
                ours.names.iter().filter_map(|name| theirs.get(&name.path).copied()).collect();
            let Some(&index) = found.first() else {
                if other_is_part || (other_is_state && !ours.as_leaf().is_trainable()) {
                    continue;
                }
                bail!(Mismatch, "{path} is not in the other tree");
            };
            let other = &leaves[index].tensor;
            if ours.tensor.has_shape() && other.has_shape() && shape != other.shape() {
                bail!(
                    Mismatch,
                    "{path} has shape {shape:?}, and {:?} in the other tree",
                    other.shape()
                );
            }
            let differs = |&&other: &&usize| {
                let bytes = |index: usize| leaves[index].tensor.to_bytes().ok();
                other != index && bytes(other) != bytes(index)
            };
            if let Some(&other) = found.iter().find(differs) {
                let (first, second) = (Quoted(leaves[index].path()), Quoted(leaves[other].path()));
                bail!(Mismatch, "{first} and {second} are tied, but differ in the other tree");
            }
            found.into_iter().for_each(|index| paired[index] = true);
            by_path.insert(ours.path().to_owned(), index);
        }
        let is_needed =
            |leaf: &Item| !declared.is_part && (!tree_is_state || leaf.as_leaf().is_trainable());
        if let Some((extra, _)) =
            leaves.iter().zip(paired).find(|(leaf, paired)| !paired && is_needed(leaf))
        {
            bail!(Mismatch, "{} is only in the other tree", Quoted(extra.path()));
        }
        Ok(Self { leaves, by_path })
    }

    /// `None` for a leaf that the other tree may do without.
    pub fn of(&self, path: &KeyPath) -> Option<Leaf<'_>> {
        Some(self.leaves[*self.by_path.get(path.as_str())?].as_leaf())
    }
}

/// Whether `state` is like an optimizer's: plain tensors, at the paths of `model`'s parameters only.
/// It then needs none for a buffer or for a frozen parameter.
fn is_state_of(state: &[Item], model: &[Item]) -> bool {
    let is_parameter = |leaf: &&Item| leaf.as_leaf().role() == Role::Parameter;
    let buffers = model.iter().filter(|leaf| !is_parameter(leaf)).map(Item::path);
    let buffers: HashSet<_> = buffers.collect();
    buffers.len() < model.len()
        && state.iter().all(|leaf| !is_parameter(&leaf) && !buffers.contains(leaf.path()))
}

/// The leaves of the `others` give up their tensors for the walk, so that nothing else shares those.
pub(super) fn zip_many<const N: usize>(
    tree: &mut impl DeviceResident,
    mut others: [&mut dyn DeviceResident; N],
    mut each: impl FnMut(&KeyPath, LeafMut<'_>, [TensorMut<'_>; N]) -> Result<()>,
) -> Result<()> {
    let _holds = others.iter().map(|other| hold(&**other)).collect::<Result<Vec<_>>>()?;
    let pair = |other: &&mut dyn DeviceResident| {
        Partners::pair(tree, Inventory::take(&**other, |_, _| Ok(()))?)
    };
    let mut partners = others.iter().map(pair).collect::<Result<Vec<_>>>()?;
    let mut seen = HashSet::new();
    if let Some(leaf) = partners.iter().flat_map(|it| &it.leaves).find(|leaf| !seen.insert(leaf.id))
    {
        bail!(InvalidTree, "{} is in a `Shared` node of two of the trees", Quoted(leaf.path()));
    }

    let mut swap = |partners: &mut [Partners], lends: bool| {
        others.iter_mut().zip(partners).try_for_each(|(other, Partners { leaves, .. })| {
            let ids: Vec<_> = leaves.iter().map(|leaf| leaf.id).collect();
            change_leaves(&mut **other, &ids, |n, leaf| {
                *leaf.value = if lends { leaf.value.emptied() } else { leaves[n].tensor.share() };
            })
        })
    };
    let walked = swap(&mut partners, true).map(|()| {
        panic::catch_unwind(AssertUnwindSafe(|| {
            tree.for_each_leaf_mut(|path, leaf| {
                let mut tensors = partners.iter_mut().map(|Partners { leaves, by_path }| {
                    Some(TensorMut(&mut leaves[*by_path.get(path.as_str())?].tensor))
                });
                let tensors = [(); N].map(|()| tensors.next().flatten());
                match tensors.iter().all(Option::is_some) {
                    true => each(path, leaf, tensors.map(|it| it.expect("all are there"))),
                    false => Ok(()),
                }
            })
        }))
    });
    let restored = swap(&mut partners, false);
    walked?.unwrap_or_else(|payload| panic::resume_unwind(payload)).and(restored)
}
