//! Walking two trees side by side.

use std::collections::{HashMap, HashSet};

use super::detach::{Lifetime, detach};
use super::{DeviceResident, Inventory, Item, Leaf};
use crate::error::{Quoted, Result, bail, err};
use crate::path::KeyPath;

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
        let (still, mut leaves) = Inventory::of_still_leaves(other)?;
        detach(&mut leaves, Lifetime::Borrow)?;
        drop(still);
        let paths = leaves.iter().enumerate().flat_map(|(index, item)| {
            item.names.iter().map(move |name| (name.path.clone(), index))
        });
        let theirs: HashMap<String, usize> = paths.collect();
        let shared: HashSet<_> =
            leaves.iter().filter(|item| item.is_shared()).map(|item| item.id).collect();
        let mut by_path = HashMap::new();
        let mut paired = vec![false; leaves.len()];
        let (_still, our_leaves) = Inventory::of_still_leaves(tree)?;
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
        if let Some((extra, _)) = leaves.iter().zip(paired).find(|(_, paired)| !paired) {
            bail!(Mismatch, "{} is only in the other tree", Quoted(extra.path()));
        }
        Ok(Self { leaves, by_path })
    }

    pub fn of(&self, path: &KeyPath) -> Result<Leaf<'_>> {
        let index = self.by_path.get(path.as_str());
        let index = index.ok_or_else(|| err!(Mismatch, "it is not in the other tree"))?;
        Ok(self.leaves[*index].as_leaf())
    }
}
