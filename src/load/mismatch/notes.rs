//! Causes of a mismatch that no rename or filter can fix.

use indexmap::IndexMap;

use super::renames::LONGEST_KEY;
use super::{Key, Mismatch, spare};
use crate::error::Quoted;
use crate::path::index;

/// Notes on the keys that are left once the renames are made, and the spare ones are dropped.
pub(super) fn on(
    mismatch: &Mismatch,
    missing: &[Key],
    unused: &[Key],
    used: &[String],
) -> Vec<String> {
    if let (Some(index), [_, ..]) = (&mismatch.index, missing) {
        return vec![format!("this is one shard of a set; load {} or its folder", Quoted(index))];
    }
    let mut notes = Vec::from_iter(unequal_lengths(missing, unused, used));
    if let (Some((key, kind, more)), [_, ..]) = (&mismatch.unreadable, missing) {
        let more = if *more > 0 { format!(", nor can {more} more") } else { String::new() };
        notes.push(format!("{} is a {}, which cannot be read{more}", Quoted(key), Quoted(kind)));
    }
    if !mismatch.settings.is_empty() {
        notes.push(
            "a load changes no plain setting; mark the field `#[resident(persistent)]` to load it, \
             or `#[resident(skip)]` if it may differ"
                .into(),
        );
    }
    if let Some(key) = &mismatch.disagreeing {
        notes.push(format!("these weights are not tied; give {} a leaf of its own", Quoted(key)));
    }
    if !mismatch.lost.is_empty() {
        notes.push("unreadable data is passed over only if an option leaves its key out".into());
    }
    let known = unused.iter().find_map(|key| Some((Quoted(&key.name), spare::purpose(&key.name)?)));
    if let Some((key, purpose)) = known {
        notes.push(format!("{key} {purpose}; the model has to apply it"));
    } else if !used.is_empty() && !unused.is_empty() && notes.is_empty() {
        notes.push("results may depend on the unused keys; add fields, or use `grow()`".into());
    }
    if used.is_empty() && !unused.is_empty() {
        let is_unnamed = |key: &Key| key.name.strip_prefix("arr_").and_then(index).is_some();
        if unused.iter().all(is_unnamed) {
            notes.push("the arrays have no names; `numpy.savez(path, **arrays)` keeps them".into());
        } else if missing.is_empty() {
            notes.push("the model takes no key; a `Vec` needs its length, or `grow()`".into());
        }
    }
    notes
}

/// The first list that the model and the checkpoint share, but not its length.
fn unequal_lengths(missing: &[Key], unused: &[Key], used: &[String]) -> Option<String> {
    let [ours, theirs] = [missing, unused].map(|keys| lengths(keys.iter().map(|key| &key.name)));
    lengths(used.iter()).into_iter().find_map(|(path, shared)| {
        let [ours, theirs] =
            [&ours, &theirs].map(|own| own.get(path).map_or(shared, |&n| n.max(shared)));
        (ours != theirs).then(|| {
            let list = if path.is_empty() { "the list".into() } else { Quoted(path).to_string() };
            format!(
                "{list} has {theirs} items in the checkpoint and {ours} in the model; \
                 only `grow()` resizes it"
            )
        })
    })
}

/// One more than the highest index below each path that has any.
fn lengths<'a>(keys: impl Iterator<Item = &'a String>) -> IndexMap<&'a str, u64> {
    let mut lengths = IndexMap::new();
    for key in keys.filter(|key| key.len() <= LONGEST_KEY) {
        let mut start = 0_usize;
        for segment in key.split('.') {
            if let Some(index) = index(segment) {
                let length = lengths.entry(&key[..start.saturating_sub(1)]).or_insert(0);
                *length = index.saturating_add(1).max(*length);
            }
            start += segment.len() + 1;
        }
    }
    lengths
}
