//! Folding keys that differ only in their indices: `h.{0..11}.attn.bias`.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use crate::error::Quoted;
use crate::path::index;

/// Fewer keys than this read better one by one.
const FEWEST: usize = 3;

/// Runs of indices shown for one segment.
const RUNS: usize = 6;

/// Text that stands for some number of keys.
pub(super) struct Line {
    pub text: String,
    pub keys: usize,
}

/// Folds keys that share a reason, and sorts them with their indices as numbers. Each line comes
/// with its reason.
pub(super) fn fold<'a>(keys: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<(Line, &'a str)> {
    let segments = |key: &'a str| key.split('.').map(|segment| index(segment).ok_or(segment));
    let mut keys: Vec<_> = keys.collect();
    keys.sort_by(|a, b| segments(a.0).cmp(segments(b.0)));
    let mut families = IndexMap::<_, Vec<_>>::new();
    for (key, reason) in keys {
        let names: Vec<_> = key.split('.').map(|s| index(s).is_none().then_some(s)).collect();
        families.entry((names, reason)).or_default().push(key);
    }
    let mut groups = Vec::new();
    for ((names, reason), keys) in families {
        if keys.len() < FEWEST {
            let alone = |key| (Line { text: Quoted(key).to_string(), keys: 1 }, reason);
            groups.extend(keys.into_iter().map(alone));
        } else {
            groups.push((Line { text: describe(&names, &keys), keys: keys.len() }, reason));
        }
    }
    groups
}

/// The pattern for `key` and its like in other layers.
pub(super) fn template(key: &str) -> String {
    let segments = key.split('.').map(|segment| index(segment).map_or(segment, |_| "*"));
    segments.collect::<Vec<_>>().join(".")
}

fn describe(names: &[Option<&str>], keys: &[&str]) -> String {
    let mut indices = vec![BTreeSet::new(); names.len()];
    for key in keys {
        key.split('.').zip(&mut indices).for_each(|(segment, set)| set.extend(index(segment)));
    }
    let segments = names.iter().zip(&indices);
    let segments = segments.map(|(name, set)| name.map_or_else(|| ranges(set), String::from));
    let text = Quoted(&segments.collect::<Vec<_>>().join(".")).to_string();
    let combinations = indices.iter().map(|set| set.len().max(1)).fold(1, usize::saturating_mul);
    if combinations > keys.len() { format!("{} of {text}", keys.len()) } else { text }
}

fn ranges(indices: &BTreeSet<u64>) -> String {
    let indices: Vec<_> = indices.iter().copied().collect();
    if let [only] = indices[..] {
        return only.to_string();
    }
    let runs = indices.chunk_by(|a, b| a + 1 == *b).take(RUNS + 1).enumerate();
    let runs = runs.map(|(n, run)| match *run {
        _ if n == RUNS => "…".into(),
        [first, .., last] => format!("{first}..{last}"),
        _ => run[0].to_string(),
    });
    format!("{{{}}}", runs.collect::<Vec<_>>().join(","))
}
