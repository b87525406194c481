//! Cutting a tree into the pieces that a plan may not split.

use std::collections::HashMap;

use indexmap::IndexMap;

use crate::error::{Quoted, Result, bail};
use crate::memory::ALIGNMENT;
use crate::path::{Pattern, below, prefixes};
use crate::tensor::AnyTensor;
use crate::tree::Item;

/// Leaves that stay on one device, because of ties and `unsplit` nodes.
#[derive(Debug, Default)]
pub(super) struct Unit {
    /// Indices into the tree's leaves, ascending.
    pub leaves: Vec<usize>,
    pub bytes: u64,
}

/// What holds leaves together.
#[derive(PartialEq, Eq, Hash)]
enum Bond<'a> {
    Node(std::num::NonZero<u32>),
    Prefix(&'a str),
}

/// A leaf's tensor, and its gradient if it has one.
pub(super) fn tensors(item: &Item) -> impl Iterator<Item = &AnyTensor> {
    [&item.tensor].into_iter().chain(item.grad.as_deref())
}

/// What a leaf and its gradient will take on a device.
pub(super) fn footprint(item: &Item) -> u64 {
    let padded = |len: usize| (len as u64).checked_next_multiple_of(ALIGNMENT as u64);
    tensors(item).map(|it| padded(it.byte_len()).unwrap_or(u64::MAX)).fold(0, u64::saturating_add)
}

/// Whether a leaf or its gradient holds memory now.
pub(super) fn has_data(item: &Item) -> bool {
    tensors(item).any(|tensor| !tensor.is_lazy() && !tensor.is_empty())
}

/// Whether no checkpoint holds the leaf. If it has data, it stays where it is while its layer is on
/// `disk`.
pub(super) fn is_transient(item: &Item) -> bool {
    item.names.iter().all(|name| name.transient)
}

/// The units in the order of their first leaves. Those that are `keep_on_host` are in none.
pub(super) fn units(leaves: &[Item], unsplit: &[String]) -> Result<Vec<Unit>> {
    let patterns: Vec<Pattern> = unsplit.iter().map(Pattern::new).collect();
    let mut matched = vec![false; patterns.len()];
    // A caller may name every module, so a leaf tries only the patterns that start on its path.
    let mut by_anchor = HashMap::<_, Vec<_>>::new();
    for (n, pattern) in patterns.iter().enumerate() {
        by_anchor.entry(pattern.anchor()).or_default().push(n);
    }
    let longest = by_anchor.keys().map(|anchor| anchor.len()).max().unwrap_or(0);
    let mut first_with = HashMap::new();
    let mut leader: Vec<usize> = (0..leaves.len()).collect();
    for (index, item) in leaves.iter().enumerate() {
        if !item.tensor.has_shape() {
            let path = Quoted(item.path());
            bail!(
                Unfilled,
                "{path} has no shape to plan with; give it one with `lazy(shape)`, or plan with `StateDict::scan` of the checkpoint"
            );
        }
        for name in &item.names {
            let mut bonds = Vec::from_iter(name.unsplit.map(Bond::Node));
            let anchors = prefixes(&name.path).take_while(|prefix| prefix.len() <= longest);
            for &n in anchors.filter_map(|anchor| by_anchor.get(anchor)).flatten() {
                let node = prefixes(&name.path).skip(1).find(|prefix| patterns[n].matches(prefix));
                matched[n] |= node.is_some();
                bonds.extend(node.map(Bond::Prefix));
            }
            for bond in bonds.into_iter().filter(|_| !item.as_leaf().is_kept_on_host()) {
                let other = *first_with.entry(bond).or_insert(index);
                let (a, b) = (root(&mut leader, index), root(&mut leader, other));
                leader[a.max(b)] = a.min(b);
            }
        }
    }
    if let Some((text, _)) = unsplit.iter().zip(matched).find(|(_, matched)| !matched) {
        bail!(Mismatch, "the `unsplit` pattern {} matches nothing in the tree", Quoted(text));
    }

    let mut units = IndexMap::<_, Unit>::new();
    for (index, item) in leaves.iter().enumerate() {
        if !item.as_leaf().is_kept_on_host() {
            let unit = units.entry(root(&mut leader, index)).or_default();
            unit.leaves.push(index);
            unit.bytes = unit.bytes.saturating_add(footprint(item));
        }
    }
    Ok(units.into_values().collect())
}

/// Union-find's search, which halves the path as it goes.
fn root(leader: &mut [usize], mut index: usize) -> usize {
    while leader[index] != index {
        leader[index] = leader[leader[index]];
        index = leader[index];
    }
    index
}

impl Unit {
    /// The deepest path that has all of its leaves below it, else its first leaf's.
    pub fn name<'a>(&self, leaves: &'a [Item]) -> &'a str {
        let first = leaves[self.leaves[0]].path();
        let paths = || self.leaves.iter().map(|&index| leaves[index].path());
        let covers = |prefix: &&str| paths().all(|path| below(path, prefix).is_some());
        prefixes(first).rev().find(covers).filter(|name| !name.is_empty()).unwrap_or(first)
    }
}
