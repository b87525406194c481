//! The steps that turn a checkpoint's keys into a model's paths.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::path::{Pattern, below};

/// One change to every key. It prints as the builder call that makes it.
#[derive(Clone)]
pub(super) enum Rename {
    StripPrefix(String),
    AddPrefix(String),
    Select(String),
    Pattern(Pattern, Pattern),
    Exact(ExactRenames),
    With(Arc<dyn Fn(&str) -> String + Send + Sync>),
}

/// Successive renames of one key each. A key looks up those that concern it, and skips the rest.
#[derive(Clone, Default)]
pub(super) struct ExactRenames {
    /// For each old name, the position of each call that changes it, and the new name.
    by_name: HashMap<String, Vec<(usize, String)>>,
    calls: usize,
}

impl ExactRenames {
    pub fn push(&mut self, from: &str, to: &str) {
        self.by_name.entry(from.into()).or_default().push((self.calls, to.into()));
        self.calls += 1;
    }

    /// What the calls make of `key`, one after another, if any concerns it.
    fn apply(&self, key: &str) -> Option<&str> {
        let next = |key: &str, earliest: usize| {
            let calls = self.by_name.get(key)?;
            calls.get(calls.partition_point(|&(position, _)| position < earliest))
        };
        let steps = std::iter::successors(next(key, 0), |(position, key)| next(key, position + 1));
        steps.last().map(|(_, key)| &**key)
    }
}

impl Rename {
    /// The new key, or `None` if this step drops it.
    pub fn apply<'a>(&self, key: Cow<'a, str>) -> Option<Cow<'a, str>> {
        Some(match self {
            Self::StripPrefix(prefix) => {
                // `module` stands for `module.`, and leaves `module_list` alone.
                let rest = match prefix.ends_with(char::is_alphanumeric) {
                    true => below(&key, prefix).filter(|rest| !rest.is_empty()),
                    false => key.strip_prefix(prefix),
                };
                let start = key.len() - rest.unwrap_or(&key).len();
                skip(key, start)
            }
            Self::AddPrefix(prefix) => format!("{prefix}{key}").into(),
            Self::Select(path) => {
                let start = key.len() - below(&key, path)?.len();
                skip(key, start)
            }
            Self::Pattern(from, to) => {
                let renamed = from.captures(&key).map(|captures| to.fill(&captures));
                renamed.map_or(key, Cow::Owned)
            }
            Self::Exact(renames) => renames.apply(&key).map_or(key, |new| new.to_owned().into()),
            Self::With(rename) => rename(&key).into(),
        })
    }
}

fn skip(key: Cow<'_, str>, bytes: usize) -> Cow<'_, str> {
    match key {
        Cow::Borrowed(key) => key[bytes..].into(),
        Cow::Owned(mut key) => key.split_off(bytes).into(),
    }
}

impl fmt::Debug for Rename {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StripPrefix(prefix) => write!(f, ".strip_prefix({prefix:?})"),
            Self::AddPrefix(prefix) => write!(f, ".add_prefix({prefix:?})"),
            Self::Select(path) => write!(f, ".select({path:?})"),
            Self::Pattern(from, to) => write!(f, ".rename({:?}, {:?})", from.as_str(), to.as_str()),
            Self::Exact(renames) => write!(f, ".rename(..) for {} keys", renames.calls),
            Self::With(_) => f.write_str(".rename_with(..)"),
        }
    }
}
