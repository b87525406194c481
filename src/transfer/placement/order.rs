//! The order of a model's layers.

use std::collections::HashMap;

use crate::path::{self, prefixes};
use crate::tree::Item;

/// Sorts numbered siblings by their numbers, and leaves all else in the order of the walk.
///
/// A derived tree is in this order already. A file's keys are often sorted as text, with `h.10`
/// before `h.2`.
pub(super) fn in_layer_order(leaves: Vec<Item>) -> Vec<Item> {
    let mut first_met = HashMap::new();
    let rank = |item| {
        let path = Item::path(item);
        let steps = prefixes(path).zip(prefixes(path).skip(1)).zip(path.split('.'));
        let rank_step = |((parent, node), name): ((_, _), &str)| {
            let number = path::index(name);
            let next = first_met.len();
            let place = if number.is_some() { (parent, true) } else { (node, false) };
            (*first_met.entry(place).or_insert(next), number)
        };
        steps.map(rank_step).collect::<Vec<_>>()
    };
    let ranks: Vec<_> = leaves.iter().map(rank).collect();
    let mut ranked: Vec<_> = ranks.into_iter().zip(leaves).collect();
    ranked.sort_by(|(a, _), (b, _)| a.cmp(b));
    ranked.into_iter().map(|(_, item)| item).collect()
}
