//! How Python nests what dotted keys name, so that a copy can be nested alike.

use std::collections::BTreeMap;

use super::Plain;
use crate::path::{below, joined, prefixes};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Container {
    Dict,
    /// With its attribute `_metadata`, in which a state dict has its layers' versions.
    OrderedDict(Option<Plain>),
    List,
    Tuple,
}

/// A key lies in the innermost container whose path it continues, and is called there by the rest.
#[derive(Clone, Debug, Default)]
pub(crate) struct Nesting {
    pub containers: BTreeMap<String, Container>,
    /// The exceptions: keys whose name is no string, or that lie further out. Each has that name,
    /// and its length as a part of the key.
    pub names: BTreeMap<String, (Plain, usize)>,
}

impl Nesting {
    /// The path of the container of `key`, and the name that it has there.
    pub fn place_of<'k>(
        &self,
        key: &'k str,
        is_container: impl Fn(&str) -> bool,
    ) -> (&'k str, Plain) {
        let named = self.names.get(key).and_then(|(name, len)| {
            let front = key.get(..key.len().checked_sub(*len)?)?;
            let parent = if front.is_empty() { front } else { front.strip_suffix('.')? };
            (parent.is_empty() || is_container(parent)).then(|| (parent, name.clone()))
        });
        named.unwrap_or_else(|| {
            let outer = prefixes(key).rev().skip(1).find(|path| is_container(path)).unwrap_or("");
            (outer, Plain::Str(below(key, outer).unwrap_or(key).into()))
        })
    }

    /// Adds `inner` as what lies at `path`.
    pub fn graft(&mut self, path: &str, inner: &Self) {
        let moved = inner.renamed(|key| Some(joined(path, key).into_owned()));
        self.containers.extend(moved.containers);
        self.names.extend(moved.names);
    }

    /// What is left of it under new keys.
    pub fn renamed(&self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let mut new = Self::default();
        // A rename such as `a.*` moves what a container holds, and does not match its own path.
        let moved = |path: &str| match rename(path) {
            Some(same) if same == path && !path.is_empty() => {
                let inner = rename(&format!("{path}.\0"));
                Some(inner.and_then(|it| Some(it.strip_suffix(".\0")?.into())).unwrap_or(same))
            }
            renamed => renamed,
        };
        // Where two paths become one, the outer container was there first, and the inner has the keys.
        new.containers.extend(
            self.containers.iter().filter_map(|(path, it)| Some((moved(path)?, it.clone()))),
        );
        new.names.extend(self.names.iter().filter_map(|(key, it)| {
            let name = key.get(key.len() - it.1..)?;
            Some((rename(key).filter(|key| key.ends_with(name))?, it.clone()))
        }));
        new
    }
}
