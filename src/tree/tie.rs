//! Declared ties: further names for leaves and values that have one owner.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZero;
use std::ops::Bound;

use super::inventory::{Inventory, Name, Names};
use super::{DeviceResident, Flow, Leaf, Value, Visitor};
use crate::error::{Quoted, Result, bail};
use crate::path::{KeyPath, below, joined, prefixes};

/// What a walk learns about ties. Paths start at the root of the tree.
#[derive(Debug, Default)]
pub(super) struct Ties {
    /// Each alias and the path that it names. Those of a child come before those of its parent.
    pub declared: Vec<(String, String)>,
    /// The number of the `unsplit` node at each path, since an alias may lie inside one.
    pub unsplit: HashMap<String, NonZero<u32>>,
}

/// Where a name's owner is in an [`Inventory`].
#[derive(Clone, Copy)]
enum Owner {
    Leaf(usize),
    Value(usize),
}

impl Ties {
    /// Gives each leaf and value of `tree` its aliases, except those that are another's own path.
    pub fn add_aliases<V>(
        &self,
        inventory: &mut Inventory<V>,
        tree: &(impl DeviceResident + ?Sized),
    ) -> Result<()> {
        if self.declared.is_empty() {
            return Ok(());
        }
        let leaves = inventory.leaves.iter().enumerate().map(|(n, it)| (&it.names, Owner::Leaf(n)));
        let values = inventory.values.iter().enumerate().map(|(n, it)| (&it.0, Owner::Value(n)));
        let mut named: BTreeMap<_, _> = (leaves.chain(values))
            .flat_map(|(names, owner)| names.iter().map(move |name| (name, owner)))
            .map(|(name, owner)| (name.path.clone(), (owner, name.transient)))
            .collect();

        let mut unmatched = Vec::new();
        for (alias, target) in &self.declared {
            let found = at_or_below(&named, target);
            if found.is_empty() {
                unmatched.push((&**alias, &**target));
            }
            for (rest, (owner, transient)) in found {
                let path = joined(alias, &rest).into_owned();
                if named.contains_key(&path) {
                    inventory.declared.yielding_aliases.push(path);
                } else {
                    named.insert(path.clone(), (owner, transient));
                    let unsplit = prefixes(&path).find_map(|node| self.unsplit.get(node)).copied();
                    names_of(inventory, owner).push(Name { path, transient, unsplit });
                }
            }
        }
        expect_vacant(&unmatched, tree)
    }
}

/// The item at `path`, or else all that are below it, each under the rest of its path.
fn at_or_below<T: Copy>(items: &BTreeMap<String, T>, path: &str) -> Vec<(String, T)> {
    if let Some(&item) = items.get(path) {
        return vec![(String::new(), item)];
    }
    let first = if path.is_empty() { String::new() } else { format!("{path}.") };
    let inside = items.range::<str, _>((Bound::Included(&*first), Bound::Unbounded));
    inside.map_while(|(key, &item)| Some((below(key, path)?.into(), item))).collect()
}

fn names_of<V>(inventory: &mut Inventory<V>, owner: Owner) -> &mut Names {
    match owner {
        Owner::Leaf(n) => &mut inventory.leaves[n].names,
        Owner::Value(n) => &mut inventory.values[n].0,
    }
}

/// A tie may name a part that is absent, such as an `Option` that is `None`. Any other that names
/// nothing has a misspelt path.
fn expect_vacant(ties: &[(&str, &str)], tree: &(impl DeviceResident + ?Sized)) -> Result<()> {
    if ties.is_empty() {
        return Ok(());
    }
    let mut vacant = Vacancies::default();
    tree.accept(&mut vacant)?;
    let holders: BTreeSet<_> = vacant.paths.iter().flat_map(|path| prefixes(path)).collect();
    for &(alias, target) in ties {
        if !holders.contains(target) && !prefixes(target).any(|path| vacant.paths.contains(path)) {
            let (alias, target) = (Quoted(alias), Quoted(target));
            bail!(InvalidTree, "{alias} is tied to {target}, but the tree has no such path");
        }
    }
    Ok(())
}

/// Finds the nodes that hold nothing. The later paths of a `Shared` node count among them, which
/// does no harm: its ties are checked at its first path.
#[derive(Default)]
struct Vacancies {
    paths: BTreeSet<String>,
    /// Nothing has been met since the last node was entered.
    is_empty: bool,
}

impl Visitor for Vacancies {
    fn enter(&mut self, _: &KeyPath) -> Result<Flow> {
        self.is_empty = true;
        Ok(Flow::Enter)
    }

    fn visit(&mut self, _: &KeyPath, _: Leaf<'_>) -> Result<()> {
        self.is_empty = false;
        Ok(())
    }

    fn visit_value(&mut self, _: &KeyPath, _: Value<'_>) -> Result<()> {
        self.is_empty = false;
        Ok(())
    }

    fn leave(&mut self, path: &KeyPath) -> Result<()> {
        if std::mem::take(&mut self.is_empty) {
            self.paths.insert(path.to_string());
        }
        Ok(())
    }
}
