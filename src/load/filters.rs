//! Refusing a `select` or an `only` that matches nothing. It is a slip, and would drop every key.

use std::borrow::Cow;
use std::collections::BTreeSet;

use super::Load;
use super::rename::Rename;
use crate::catalog::Catalog;
use crate::error::{Quoted, Result, bail, first_few};
use crate::path::{below, joined};
use crate::value::flattened;

/// Keys that an error offers in place of the one that was asked for.
const NEAREST: usize = 6;

/// Bytes of a name that are compared for their spelling.
const COMPARED: usize = 64;

pub(super) fn check(load: &Load, catalog: &Catalog) -> Result<()> {
    for (n, step) in load.renames.iter().enumerate() {
        let keys = || keys_after(&load.renames[..n], catalog);
        if let Rename::Select(path) = step
            && !path.is_empty()
            && !keys().any(|key| below(&key, path).is_some())
        {
            let nearest = nearest(path, &keys().collect::<Vec<_>>());
            bail!(Mismatch, "{catalog} has no {} to select; {nearest}", Quoted(path));
        }
    }
    let keys = || keys_after(&load.renames, catalog);
    if let Some(pattern) = load.only.unmatched(keys()).first() {
        let nearest = nearest(pattern, &keys().collect::<Vec<_>>());
        let pattern = Quoted(pattern);
        bail!(Mismatch, "{catalog} has no whole key that matches {pattern} of `only`; {nearest}");
    }
    Ok(())
}

/// Every key that an option can reach, once `steps` have changed it.
fn keys_after<'a>(steps: &'a [Rename], catalog: &'a Catalog) -> impl Iterator<Item = Cow<'a, str>> {
    let stored = (catalog.entries.iter().map(|entry| &entry.key))
        .chain(catalog.values.iter().map(|(key, _)| key))
        .chain(catalog.settings.keys())
        .chain(catalog.quantized.weights.keys())
        .chain(catalog.skipped.iter().map(|skipped| &skipped.key));
    let inner = catalog.values.iter().flat_map(|(key, value)| flattened(key, value));
    let stored = stored.chain(catalog.possible_aliases().into_iter().map(|(alias, _)| alias));
    let keys = stored.map(Cow::from).chain(inner.map(|(key, _)| key.into()));
    keys.filter_map(|key| steps.iter().try_fold(key, |key, step| step.apply(key)))
}

/// Says what lies where `wanted` parts from the keys, the likeliest first.
fn nearest(wanted: &str, keys: &[Cow<'_, str>]) -> String {
    let nodes = wanted.match_indices('.').map(|(dot, _)| &wanted[..dot]).chain([wanted]);
    let exists =
        |node: &&str| keys.iter().any(|key| below(key, node).is_some_and(|k| !k.is_empty()));
    let node = nodes.take_while(exists).last().unwrap_or("");

    let children = keys.iter().filter_map(|key| Some(first_segment(below(key, node)?)));
    let mut children = Vec::from_iter(children.filter(|c| !c.is_empty()).collect::<BTreeSet<_>>());
    let asked = first_segment(below(wanted, node).unwrap_or(wanted));
    children.sort_by_cached_key(|child| {
        strsim::osa_distance(&child[..child.floor_char_boundary(COMPARED)], asked)
    });

    match first_few(children.iter().map(|child| joined(node, child)), NEAREST) {
        named if named.is_empty() => "it has no named keys".into(),
        named => format!("it has {named}"),
    }
}

fn first_segment(key: &str) -> &str {
    key.split_once('.').map_or(key, |(first, _)| first)
}
