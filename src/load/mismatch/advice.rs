//! The builder calls that would fix a mismatch.

use std::collections::HashSet;

use indexmap::IndexSet;

use super::groups::template;
use super::{Key, Mismatch, notes, renames, spare};
use crate::error::Quoted;
use crate::path::{Pattern, prefixes};

/// Fixes and notes in one error, and how many of them may be notes and renames.
const FIXES: usize = 5;
const NOTES: usize = 3;
const RENAMES: usize = 4;

/// Patterns in one fix.
const PATTERNS: usize = 3;

/// The end of the error: notes, and then lines of Rust with a comment each, the likeliest first.
pub(super) fn suggest(mismatch: &Mismatch) -> String {
    // A rename may lead to any path of a tie, and the key that it leads there is then in use.
    let wanted = mismatch.missing.iter().flat_map(|Key { name, shape }| {
        mismatch.paths(name).map(|path| Key { name: path.into(), shape: shape.clone() })
    });
    let mut wanted: Vec<_> = wanted.collect();
    let (mut unused, mut used) = (mismatch.unused.clone(), mismatch.used.clone());
    let mut fixes: Vec<_> =
        std::iter::from_fn(|| renames::next(&mut wanted, &mut unused, &mut used))
            .take(RENAMES)
            .map(|(rename, reason)| format!("{rename:?} // {reason}"))
            .collect();
    let wanted: HashSet<_> = wanted.iter().map(|key| &*key.name).collect();
    let mut missing = mismatch.missing.clone();
    missing.retain(|key| mismatch.paths(&key.name).all(|path| wanted.contains(path)));
    let optional: HashSet<_> =
        mismatch.optional.iter().flat_map(|key| mismatch.paths(key)).collect();
    used.extend(unused.extract_if(.., |key| optional.contains(&*key.name)).map(|key| key.name));
    let parts: HashSet<_> = used.iter().flat_map(|key| prefixes(key)).collect();
    let (spare, needed): (Vec<_>, Vec<_>) = unused.into_iter().partition(|key| {
        mismatch.transient.contains(&key.name) || spare::is_spare(key, |path| parts.contains(path))
    });
    let mut notes = notes::on(mismatch, &missing, &needed, &used);
    notes.truncate(NOTES);

    if !mismatch.transposed.is_empty() {
        let calls = transposes(&mismatch.transposed, &used);
        fixes.push(format!("{calls} // square matrices beside them may need it too"));
    }
    if mismatch.inexact {
        fixes.push("without .exact() // the dtypes can be cast".into());
    }
    if let Some(patterns) = cover(mismatch.settings.iter().map(String::as_str), &used) {
        fixes.push(format!("{} // if the model's own value is right", calls("ignore", &patterns)));
    }
    let ignored: HashSet<_> = mismatch.ignored.iter().map(String::as_str).collect();
    let mut paths = missing.iter().flat_map(|key| mismatch.paths(&key.name));
    if let Some(path) = paths.find(|path| ignored.contains(path)) {
        fixes.push(format!("// stop ignoring {}, which the model needs", Quoted(path)));
    }
    // If no key is in use, allowing the rest to be unused or missing would load nothing at all.
    if !used.is_empty() {
        fixes.extend(do_without_spare(&spare, &needed, &used));
        // What is missing may be among the unused keys, in another shard, or a whole layer.
        if needed.is_empty()
            && notes.is_empty()
            && let Some(patterns) = cover(missing.iter().map(|key| &*key.name), &[])
        {
            fixes.push(format!(
                "{} // to leave them as they are",
                calls("allow_missing", &patterns)
            ));
        }
    } else if !needed.is_empty()
        && !missing.is_empty()
        && mismatch.index.is_none()
        && needed.iter().all(|key| spare::purpose(&key.name).is_none())
    {
        fixes.push(".rename_with(..) // no key is a path of the model".into());
    }
    fixes.truncate(FIXES - notes.len());
    let mut text: String = notes.iter().flat_map(|note| ["\n  note: ", note]).collect();
    if !fixes.is_empty() {
        text.push_str("\n  try, on `Load::new(..)`:");
        text.extend(fixes.iter().flat_map(|fix| ["\n    ", fix]));
    }
    text
}

fn do_without_spare(spare: &[Key], needed: &[Key], used: &[String]) -> Option<String> {
    let needed: Vec<_> = needed.iter().map(|key| key.name.clone()).collect();
    let patterns = cover(spare.iter().map(|key| &*key.name), &needed)?;
    let method = if touches(&patterns, used.iter()) { "allow_unused" } else { "ignore" };
    Some(format!("{} // if the model does not need them", calls(method, &patterns)))
}

/// Calls that transpose `keys`, or the first of them, and none of the others that are `used`.
fn transposes(keys: &[String], used: &[String]) -> String {
    let wanted: HashSet<_> = keys.iter().collect();
    let mut patterns = distinct(keys.iter().map(String::as_str), template);
    let others = used.iter().filter(|key| !wanted.contains(key));
    if touches(&patterns[..patterns.len().min(PATTERNS)], others) {
        patterns = keys.iter().map(Pattern::new).collect();
    }
    let more = if patterns.len() > PATTERNS { " and so on" } else { "" };
    patterns.truncate(PATTERNS);
    calls("transpose", &patterns) + more
}

/// A few patterns that match none of `others`, and between them all of `keys` or else the first.
fn cover<'a>(
    keys: impl Iterator<Item = &'a str> + Clone,
    others: &[String],
) -> Option<Vec<Pattern>> {
    let distinct = |pattern: fn(&str) -> String| distinct(keys.clone(), pattern);
    let ending = |key: &str| key.rsplit_once('.').map_or(key.into(), |(_, it)| format!("*.{it}"));
    let top = |key: &str| key.split_once('.').map_or(key.into(), |(it, _)| format!("{it}.*"));
    let exact: Vec<_> = keys.clone().take(PATTERNS + 1).map(Pattern::new).collect();
    let first = exact[..exact.len().min(PATTERNS)].to_vec();
    [exact, distinct(template), distinct(ending), distinct(top), first]
        .into_iter()
        .find(|it| (1..=PATTERNS).contains(&it.len()) && !touches(it, others.iter()))
}

/// What `pattern` makes of `keys`, without repeats.
fn distinct<'a>(keys: impl Iterator<Item = &'a str>, pattern: fn(&str) -> String) -> Vec<Pattern> {
    Vec::from_iter(keys.map(pattern).map(Pattern::new).collect::<IndexSet<_>>())
}

fn touches<'a>(patterns: &[Pattern], mut keys: impl Iterator<Item = &'a String>) -> bool {
    keys.any(|key| patterns.iter().any(|pattern| pattern.matches(key)))
}

fn calls(method: &str, patterns: &[Pattern]) -> String {
    let call = |pattern: &Pattern| match pattern.as_str() {
        text if text.len() > renames::LONGEST_KEY => format!(".{method}(..)"),
        text => format!(".{method}({text:?})"),
    };
    patterns.iter().map(call).collect()
}
