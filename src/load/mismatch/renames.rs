//! Finding the renames that would turn unused keys into missing ones.
//!
//! A few missing keys are each compared with the unused keys most like them. Every difference
//! suggests a rule, and the rule that pairs up the most keys wins.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use super::groups::template;
use super::{Key, spare};
use crate::error::Quoted;
use crate::load::rename::Rename;
use crate::path::{Pattern, index};

/// Bounds on the search, so that the error about a huge checkpoint comes quickly.
const MISSING_SAMPLES: usize = 16;
const UNUSED_SAMPLES: usize = 5_000;
const RULES_PER_SAMPLE: usize = 3;
pub(super) const LONGEST_KEY: usize = 200;

/// What TensorFlow, Flax, Chainer and PyTorch call one thing.
const SYNONYMS: [&[&str]; 5] = [
    &["weight", "gamma", "kernel", "scale", "embedding", "embeddings", "W", "w", "g"],
    &["bias", "beta", "b"],
    &["running_mean", "avg_mean", "moving_mean", "mean"],
    &["running_var", "avg_var", "moving_variance", "var"],
    &["num_batches_tracked", "N"],
];

/// Finds the best rename and why it helps, and applies it to the keys.
pub(super) fn next(
    missing: &mut Vec<Key>,
    unused: &mut Vec<Key>,
    used: &mut Vec<String>,
) -> Option<(Rename, String)> {
    let wanted: HashMap<_, _> = missing.iter().map(|key| (&*key.name, key)).collect();
    let sample = &unused[..unused.len().min(UNUSED_SAMPLES)];
    let pairs = |rule: &Rule| {
        let fits = |key: &&Key| {
            let renamed = rule.rename.apply((*key.name).into());
            renamed.and_then(|name| wanted.get(&*name)).is_some_and(|wanted| agree(key, wanted))
        };
        sample.iter().filter(fits).count()
    };
    let harmless = |rule: &Rule| {
        used.iter().all(|key| rule.rename.apply(key.into()).is_some_and(|new| new == *key))
    };
    // Of equals, `max_by_key` takes the last, and the most general rules come first.
    let scored = candidates(missing, sample).into_iter().rev().map(|rule| (pairs(&rule), rule));
    let (_, Rule { mut rename, example: (from, to), .. }) = scored
        .filter(|(pairs, rule)| *pairs >= rule.evidence && harmless(rule))
        .max_by_key(|(pairs, _)| *pairs)?;

    let mut reason = format!("{} would be {}", Quoted(&from), Quoted(&to));
    if from.ends_with("kernel") && !to.ends_with("kernel") {
        reason += "; a kernel needs `transpose` too, even a square one";
    }
    if let (Rename::StripPrefix(prefix), []) = (&rename, &used[..]) {
        if unused.iter().all(|key| key.name.starts_with(prefix)) {
            reason = format!("every key in the file starts with {}", Quoted(prefix));
        } else if !missing.iter().any(|key| is_offered_outside(key, prefix, sample))
            && sample
                .iter()
                .all(|key| key.name.starts_with(prefix) || spare::purpose(&key.name).is_none())
        {
            reason = format!("the model's keys are those that start with {}", Quoted(prefix));
            let rivals = sample.iter().filter_map(|key| key.name.strip_suffix(&to));
            if let Some(rival) = rivals.filter(|it| it.ends_with('.')).find(|it| it != prefix) {
                reason += &format!(", or with {}", Quoted(rival));
            }
            rename = Rename::Select(prefix.trim_end_matches('.').into());
        }
    }

    let wanted: HashSet<_> = missing.iter().map(|key| key.name.clone()).collect();
    let mut found = HashSet::new();
    unused.retain_mut(|key| {
        let Some(name) = rename.apply((*key.name).into()) else { return false };
        key.name = name.into_owned();
        !(wanted.contains(&key.name) && found.insert(key.name.clone()))
    });
    missing.retain(|key| !found.contains(&key.name));
    used.extend(found);
    Some((rename, reason))
}

/// Whether a key without `prefix` is in the same top-level node as `missing`, so that selecting
/// the prefix might drop what the model needs.
fn is_offered_outside(missing: &Key, prefix: &str, unused: &[Key]) -> bool {
    let top = missing.name.split('.').next();
    unused.iter().any(|key| !key.name.starts_with(prefix) && key.name.split('.').next() == top)
}

/// Whether the shapes could be those of one tensor, transposed or not.
fn agree(a: &Key, b: &Key) -> bool {
    let (Some(a), Some(b)) = (&a.shape, &b.shape) else { return true };
    a == b || a.iter().eq(b.iter().rev())
}

struct Rule {
    rename: Rename,
    /// An unused key and the missing one that it becomes.
    example: (String, String),
    /// How many keys it must pair up to be more than chance.
    evidence: usize,
}

fn candidates(missing: &[Key], unused: &[Key]) -> Vec<Rule> {
    fn segments(key: &Key) -> Option<(&Key, Vec<&str>)> {
        (key.name.len() <= LONGEST_KEY).then(|| (key, key.name.split('.').collect()))
    }
    let unused: Vec<_> = unused.iter().filter_map(segments).collect();
    let mut seen = HashSet::new();
    let samples = missing.iter().filter(|key| seen.insert(template(&key.name)));

    let mut rules = IndexMap::new();
    for (wanted, to) in samples.filter_map(segments).take(MISSING_SAMPLES) {
        let mut alike: Vec<_> = (unused.iter().filter(|(key, _)| agree(key, wanted)))
            // A scale or an adapter is no weight, even if its shape is the same.
            .filter(|(key, _)| spare::purpose(&key.name) == spare::purpose(&wanted.name))
            .filter_map(|(key, from)| Some((Difference::new(from, &to)?, key)))
            .collect();
        alike.sort_by_key(|(d, _)| (d.evidence, d.to.len(), d.from.len()));
        for (difference, key) in alike.into_iter().take(RULES_PER_SAMPLE) {
            for rename in difference.renames(&key.name, &wanted.name) {
                let (example, evidence) =
                    ((key.name.clone(), wanted.name.clone()), difference.evidence);
                rules.entry(format!("{rename:?}")).or_insert(Rule { rename, example, evidence });
            }
        }
    }
    rules.into_values().collect()
}

/// The segments in which two keys differ, and whether they share any before and after those.
struct Difference<'a> {
    before: bool,
    from: &'a [&'a str],
    to: &'a [&'a str],
    after: bool,
    evidence: usize,
}

impl<'a> Difference<'a> {
    /// `None` if the two are unlikely to name one tensor.
    fn new(from: &'a [&'a str], to: &'a [&'a str]) -> Option<Self> {
        let after = from.iter().rev().zip(to.iter().rev()).take_while(|(a, b)| a == b).count();
        let (from, to) = (&from[..from.len() - after], &to[..to.len() - after]);
        let before = from.iter().zip(to).take_while(|(a, b)| a == b).count();
        let (from, to) = (&from[before..], &to[before..]);
        let evidence = match (from, to) {
            // Another layer is another tensor, however alike the names are.
            _ if from.iter().chain(to).any(|segment| index(segment).is_some()) && before > 0 => {
                None
            }
            (_, to) if to.iter().any(|segment| index(segment).is_some()) => None,
            ([], _) | (_, []) => Some(1),
            ([from], [to]) if are_alike(from, to) => Some(1),
            _ => (after > 0).then_some(2),
        }?;
        Some(Self { before: before > 0, from, to, after: after > 0, evidence })
    }

    /// The renames that make this change to `key`, from the most general to the most exact.
    fn renames(&self, key: &str, wanted: &str) -> [Rename; 3] {
        let pattern = |from, to| Rename::Pattern(Pattern::new(from), Pattern::new(to));
        let around = |middle: &[&str]| {
            let (before, after) = (self.before.then_some(&"*"), self.after.then_some(&"*"));
            before.into_iter().chain(middle).chain(after).copied().collect::<Vec<_>>().join(".")
        };
        let general = match (self.before, self.from, self.to) {
            (false, from, []) => Rename::StripPrefix(from.join(".") + "."),
            (false, [], to) => Rename::AddPrefix(to.join(".") + "."),
            (_, from, to) => pattern(around(from), around(to)),
        };
        [general, pattern(template(key), template(wanted)), pattern(key.into(), wanted.into())]
    }
}

fn are_alike(a: &str, b: &str) -> bool {
    if SYNONYMS.iter().any(|names| names.contains(&a) && names.contains(&b)) {
        return true;
    }
    let (a, b) = (a.to_lowercase(), b.to_lowercase());
    let (ours, theirs): (Vec<_>, Vec<_>) = (a.split('_').collect(), b.split('_').collect());
    // A word more makes another tensor: `weight_g` is only a part of `weight`.
    ours.concat() == theirs.concat()
        || (ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| is_slip(a, b)))
}

/// Whether two words differ by no more than a slip of the hand.
fn is_slip(a: &str, b: &str) -> bool {
    // `fc1` is no misspelling of `fc2`, nor `qweight` of `weight`.
    let digits = |word: &str| word.replace(|c: char| !c.is_ascii_digit(), "");
    digits(a) == digits(b)
        && a.chars().next() == b.chars().next()
        && a.len().abs_diff(b.len()) <= 2
        && strsim::osa_distance(a, b) <= (a.len().max(b.len()) / 4).min(2)
}
