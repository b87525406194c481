//! Plain values and metadata, which some writers repeat in every shard.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};

use crate::catalog::Catalog;
use crate::error::{Error, Quoted, Result, err};
use crate::format::records;
use crate::value::Plain;

/// The first copy of each, with the name of the file that holds it.
#[derive(Default)]
pub(in crate::format) struct Repeats<'a> {
    values: BTreeMap<String, (Plain, &'a str)>,
    metadata: BTreeMap<String, (String, &'a str)>,
    /// Later copies of metadata that differ. Only the whole set tells whether they are aliases.
    differing: Vec<(String, String, &'a str)>,
}

impl<'a> Repeats<'a> {
    pub fn add_values(
        &mut self,
        file: &'a str,
        values: impl IntoIterator<Item = (String, Plain)>,
    ) -> Result<()> {
        for (key, value) in values {
            match self.values.entry(key) {
                Entry::Vacant(vacant) => _ = vacant.insert((value, file)),
                // As text, so that a NaN equals itself.
                Entry::Occupied(first) if first.get().0.to_text() == value.to_text() => {}
                Entry::Occupied(first) => return Err(disagree(first.get().1, file, first.key())),
            }
        }
        Ok(())
    }

    pub fn add_metadata(
        &mut self,
        file: &'a str,
        items: impl IntoIterator<Item = (String, String)>,
    ) {
        for (name, text) in items {
            match self.metadata.get(&name) {
                None => _ = self.metadata.insert(name, (text, file)),
                Some((first, _)) if *first != text => self.differing.push((name, text, file)),
                Some(_) => {}
            }
        }
    }

    /// Puts one copy of each in `set`, which has all its tensors by now.
    ///
    /// Records and aliases decide what is loaded, so they must agree. Other metadata may well differ,
    /// as the time at which each shard was written does.
    pub fn finish(self, set: &mut Catalog) -> Result<()> {
        if let Some((name, ..)) = self.differing.first() {
            let stored: HashSet<_> = set.entries.iter().map(|entry| entry.key.as_str()).collect();
            let is_alias = |name, text| records::is_alias(name, text, |key| stored.contains(key));
            for (name, text, file) in &self.differing {
                let (first, first_file) = &self.metadata[name];
                if records::is_record(name) || is_alias(name, first) || is_alias(name, text) {
                    let key = name.strip_prefix(records::VALUE_PREFIX).unwrap_or(name);
                    return Err(disagree(first_file, file, key));
                }
            }
            let (name, file) = (Quoted(name), Quoted(self.metadata[name].1));
            log::warn!("the shards differ in metadata such as {name}; it is taken from {file}");
        }
        set.values.extend(self.values.into_iter().map(|(key, (value, _))| (key, value)));
        set.metadata.extend(self.metadata.into_iter().map(|(name, (text, _))| (name, text)));
        Ok(())
    }
}

fn disagree(first: &str, second: &str, key: &str) -> Error {
    let (first, second, key) = (Quoted(first), Quoted(second), Quoted(key));
    err!(Format, "{first} and {second} disagree on {key}; they may be from different saves")
}
