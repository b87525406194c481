//! Choosing which quantised weights a read expands, and which it gives as they are stored.

use foldhash::{HashMap, HashSet};

use super::Load;
use crate::catalog::{Catalog, Weight};
use crate::dtype::DType;
use crate::path::Pattern;
use crate::tree::{Item, saved_keys};

#[derive(Default)]
pub(super) struct Expanded<'a> {
    pub weights: Vec<(&'a str, &'a Weight)>,
    /// The entries that they replace.
    pub hidden: HashSet<usize>,
}

impl<'a> Expanded<'a> {
    /// All the weights, but for those of which the `leaves` or a source want a stored tensor.
    pub fn for_leaves(load: &Load, catalog: &'a Catalog, leaves: &[Item]) -> Self {
        if catalog.quantized.weights.is_empty() || load.exact {
            return Self::default();
        }
        let keys =
            leaves.iter().flat_map(|it| saved_keys(&it.names).map(|key| (key, it.tensor.dtype())));
        Self::new(load, catalog, &keys.collect(), |_, _| true)
    }

    /// With no leaves to ask, those that the options expand or part from their scales, and those
    /// that a closure computes with.
    pub fn for_listing(load: &Load, catalog: &'a Catalog) -> Self {
        if catalog.quantized.weights.is_empty() {
            return Self::default();
        }
        let computed = patterns(load.sources.iter().flat_map(|(_, source)| source.computed_keys()));
        let is_dropped = |&entry: &usize| load.key_for(&catalog.entries[entry].key).is_none();
        let is_chosen = |key: &str, weight: &Weight| {
            let dropped = weight.stored.iter().filter(|it| is_dropped(it)).count();
            // Ignoring all of a weight's parts is ignoring the weight.
            let is_kept =
                !load.ignores(key) && (dropped < weight.stored.len() || !load.only.is_empty());
            load.expand.matches(key)
                || (is_kept && dropped > 0)
                || computed.iter().any(|it| it.matches(key))
        };
        Self::new(load, catalog, &HashMap::default(), is_chosen)
    }

    fn new(
        load: &Load,
        catalog: &'a Catalog,
        leaves: &HashMap<&str, DType>,
        is_chosen: impl Fn(&str, &Weight) -> bool,
    ) -> Self {
        let sources = patterns(load.sources.iter().flat_map(|(_, source)| source.keys()));
        let is_wanted = |entry: usize, weight: Option<&str>| {
            let entry = &catalog.entries[entry];
            let Some(key) = load.renamed(&entry.key) else { return false };
            let is_codes = weight == Some(&entry.key);
            match leaves.get(&*key) {
                Some(&dtype) => !is_codes || !wants_values(entry.recipe.dtype(), dtype),
                None => !is_codes && sources.iter().any(|source| source.matches(&key)),
            }
        };
        let weights = catalog.quantized.weights.iter().map(|(key, weight)| (&**key, weight));
        let weights: Vec<_> = weights
            .filter(|(key, it)| load.renamed(key).is_none_or(|key| is_chosen(&key, it)))
            .filter(|(key, it)| !it.stored.iter().any(|&entry| is_wanted(entry, Some(key))))
            .collect();
        let mut hidden: HashSet<_> =
            weights.iter().flat_map(|(_, it)| it.stored.iter().copied()).collect();
        if weights.len() == catalog.quantized.weights.len() {
            let scales = catalog.quantized.activation_scales.iter();
            hidden.extend(scales.filter(|&&entry| !is_wanted(entry, None)));
        }
        Self { weights, hidden }
    }
}

fn patterns<'a>(keys: impl Iterator<Item = &'a str>) -> Vec<Pattern> {
    keys.map(Pattern::new).collect()
}

/// Whether asking for `dtype` is asking for the real values of codes that are `stored` so.
pub(super) fn wants_values(stored: DType, dtype: DType) -> bool {
    dtype.is_float() && !(dtype == stored && dtype.is_narrow())
}
