//! The patterns of one option.

use std::borrow::Borrow;

use foldhash::HashSet;
use indexmap::IndexSet;

use crate::path::Pattern;

/// Programs name keys one by one, by the thousand, so those that have no wildcard are looked up.
#[derive(Clone, Debug, Default)]
pub(super) struct Patterns {
    exact: IndexSet<String>,
    general: Vec<Pattern>,
}

impl Patterns {
    pub fn add(&mut self, text: String) {
        match Pattern::new(text) {
            pattern if pattern.is_exact() => _ = self.exact.insert(pattern.as_str().into()),
            pattern => self.general.push(pattern),
        }
    }

    /// Adds a key, whatever characters it has.
    pub fn add_exact(&mut self, key: String) {
        self.exact.insert(key);
    }

    pub fn is_empty(&self) -> bool {
        self.exact.is_empty() && self.general.is_empty()
    }

    pub fn matches(&self, key: &str) -> bool {
        self.exact.contains(key) || self.general.iter().any(|pattern| pattern.matches(key))
    }

    /// Those that match none of `keys`.
    pub fn unmatched(&self, keys: impl Iterator<Item = impl Borrow<str>>) -> Vec<&str> {
        if self.is_empty() {
            return Vec::new();
        }
        let (mut met, mut general) = (HashSet::default(), Vec::from_iter(&self.general));
        for key in keys {
            met.extend(self.exact.get(key.borrow()));
            general.retain(|pattern| !pattern.matches(key.borrow()));
        }
        let exact = self.exact.iter().filter(|key| !met.contains(key)).map(String::as_str);
        exact.chain(general.into_iter().map(Pattern::as_str)).collect()
    }
}
