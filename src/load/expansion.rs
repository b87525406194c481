//! Choosing which quantised weights a load expands, and which it gives as they are stored.

use foldhash::HashMap;

use super::Load;
use crate::catalog::{Catalog, Weight};
use crate::dtype::DType;
use crate::path::Pattern;
use crate::tree::{Item, saved_keys};

pub(super) type Expanded<'a> = Vec<(&'a str, &'a Weight)>;

/// All the weights, but for those of which the `leaves` or a source want a stored tensor.
pub(super) fn choose<'a>(load: &Load, catalog: &'a Catalog, leaves: &[Item]) -> Expanded<'a> {
    if catalog.quantized.weights.is_empty() || load.exact {
        return Vec::new();
    }
    let keys = leaves
        .iter()
        .flat_map(|leaf| saved_keys(&leaf.names).map(|key| (key, leaf.tensor.dtype())));
    let dtypes: HashMap<&str, DType> = keys.collect();
    let sources = load.sources.iter().flat_map(|(_, source)| source.keys());
    let sources: Vec<_> = sources.map(Pattern::new).collect();
    let is_wanted = |weight: &str, entry: usize| {
        let entry = &catalog.entries[entry];
        let Some(key) = load.renamed(&entry.key) else { return false };
        match dtypes.get(&*key) {
            Some(&dtype) => entry.key != weight || !wants_values(entry.recipe.dtype(), dtype),
            None => entry.key != weight && sources.iter().any(|source| source.matches(&key)),
        }
    };
    let weights = catalog.quantized.weights.iter().map(|(key, weight)| (&**key, weight));
    weights.filter(|(key, it)| !it.stored.iter().any(|&entry| is_wanted(key, entry))).collect()
}

/// Whether asking for `dtype` is asking for the real values of codes that are `stored` so.
pub(super) fn wants_values(stored: DType, dtype: DType) -> bool {
    dtype.is_float() && (dtype != stored || dtype.size() > 1)
}
