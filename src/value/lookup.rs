//! Finding a value by its dotted path, in a list that is sorted by key.

use std::collections::BTreeSet;

use super::Plain;
use crate::limits;
use crate::path::{self, joined};

/// Containers under longer keys stay whole: each item inside would take a copy of the key.
const LONGEST_KEY: usize = 256;

/// The value under `key`, or at that place inside a container, or else a map of the values whose
/// keys continue `key`.
pub(crate) fn find(values: &[(String, Plain)], key: &str) -> Option<Plain> {
    find_among(values, key, &[])
}

/// [`find`], with `more` in the map too, each under the rest of its key.
pub(crate) fn find_among(
    values: &[(String, Plain)],
    key: &str,
    more: &[(&str, Plain)],
) -> Option<Plain> {
    let stored = |key: &str| {
        let found = values.binary_search_by(|(other, _)| other.as_str().cmp(key));
        found.ok().map(|index| &values[index].1)
    };
    let contained = || {
        let splits = key.rmatch_indices('.').map(|(dot, _)| (&key[..dot], &key[dot + 1..]));
        splits.chain([("", key)]).find_map(|(outer, rest)| inside(stored(outer)?, rest))
    };
    if let Some(value) = stored(key).or_else(contained) {
        return Some(value.clone());
    }
    let prefix = if key.is_empty() { String::new() } else { format!("{key}.") };
    let first = values.partition_point(|(other, _)| *other < prefix);
    let mut below: Vec<_> = (values[first..].iter())
        .map_while(|(key, value)| Some((key.strip_prefix(&prefix)?, value)))
        .chain(more.iter().map(|(key, value)| (*key, value)))
        .collect();
    below.sort_by_key(|&(key, _)| key);
    (!below.is_empty()).then(|| nest(&below, 1))
}

/// Follows a dotted path into a container. A map's own keys may hold dots.
fn inside<'a>(container: &'a Plain, path: &str) -> Option<&'a Plain> {
    let step = |name: &str, item: &'a Plain| match path.strip_prefix(name)? {
        "" => Some(item),
        rest => inside(item, rest.strip_prefix('.')?),
    };
    match container {
        Plain::Seq(items) => {
            let index = path.split('.').next()?;
            step(index, items.get(index.parse::<usize>().ok()?)?)
        }
        Plain::Map(pairs) => pairs.iter().find_map(|(name, item)| match name {
            Plain::Str(name) => step(name, item),
            Plain::Int(number) => step(&number.to_string(), item),
            _ => None,
        }),
        _ => None,
    }
}

/// Turns sorted dotted keys into maps inside maps.
fn nest(values: &[(&str, &Plain)], depth: usize) -> Plain {
    let split = |key| str::split_once(key, '.').filter(|_| depth < limits::NESTING);
    let head = |key| split(key).map(|(head, _)| head);
    let groups = values.chunk_by(|a, b| head(a.0).is_some() && head(a.0) == head(b.0));
    let pairs = groups.map(|group| {
        let (key, value) = group[0];
        let Some(head) = head(key) else { return (Plain::Str(key.into()), value.clone()) };
        let below: Vec<_> = group.iter().map(|&(key, v)| (&key[head.len() + 1..], v)).collect();
        (Plain::Str(head.into()), nest(&below, depth + 1))
    });
    Plain::Map(pairs.collect())
}

/// Turns each map whose keys are `"0"`, `"1"` and so on, in any order, into a list.
pub(crate) fn with_lists(value: Plain) -> Plain {
    let Plain::Map(pairs) = value else { return value };
    let mut pairs: Vec<_> = pairs.into_iter().map(|(key, item)| (key, with_lists(item))).collect();
    let index = |key: &Plain| if let Plain::Str(key) = key { path::index(key) } else { None };
    let indices: BTreeSet<_> = pairs.iter().map(|(key, _)| index(key)).collect();
    if pairs.is_empty() || !indices.into_iter().eq((0..pairs.len() as u64).map(Some)) {
        return Plain::Map(pairs);
    }
    pairs.sort_by_key(|(key, _)| index(key));
    Plain::Seq(pairs.into_iter().map(|(_, item)| item).collect())
}

/// What is left of the value at `key` once every dictionary in it is taken apart.
pub(crate) fn flattened<'v>(key: &str, value: &'v Plain) -> Vec<(String, &'v Plain)> {
    fn named((name, value): &(Plain, Plain)) -> Option<(&str, &Plain)> {
        if let Plain::Str(name) = name { Some((name, value)) } else { None }
    }
    match value {
        Plain::Map(entries)
            if !entries.is_empty()
                && key.len() <= LONGEST_KEY
                && entries.iter().all(|entry| named(entry).is_some()) =>
        {
            let entries = entries.iter().filter_map(named);
            entries.flat_map(|(name, value)| flattened(&joined(key, name), value)).collect()
        }
        _ => vec![(key.into(), value)],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map<const N: usize>(pairs: [(&str, Plain); N]) -> Plain {
        Plain::Map(pairs.map(|(key, value)| (Plain::Str(key.into()), value)).into())
    }

    fn values() -> Vec<(String, Plain)> {
        let group = map([("lr", Plain::F64(0.5)), ("a.b", Plain::Null)]);
        let mut values: Vec<(String, _)> = vec![
            ("run.step".into(), Plain::Int(7)),
            ("run.best.loss".into(), Plain::F64(0.25)),
            ("run-2".into(), Plain::Int(1)),
            ("run.best.epoch".into(), Plain::Int(3)),
            ("groups".into(), Plain::Seq(vec![group])),
        ];
        values.sort_by(|a, b| a.0.cmp(&b.0));
        values
    }

    #[test]
    fn a_value_is_found_by_key_or_inside_a_container() {
        let values = values();
        assert_eq!(find(&values, "run.step"), Some(Plain::Int(7)));
        assert_eq!(find(&values, "groups.0.lr"), Some(Plain::F64(0.5)));
        assert_eq!(find(&values, "groups.0.a.b"), Some(Plain::Null));
        for absent in ["ru", "run.step.0", "groups.1", "groups.0.l", "groups.0.a"] {
            assert_eq!(find(&values, absent), None, "{absent}");
        }
    }

    #[test]
    fn a_prefix_gathers_its_values_into_maps() {
        let best = map([("epoch", Plain::Int(3)), ("loss", Plain::F64(0.25))]);
        assert_eq!(find(&values(), "run"), Some(map([("best", best), ("step", Plain::Int(7))])));
    }
}
