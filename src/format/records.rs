//! What a checkpoint says about itself in named strings: aliases, and this library's records.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem;

use super::Budget;
use crate::catalog::Catalog;
use crate::error::{Error, ErrorKind, Quoted, Result};
use crate::path::parent_and_name;
use crate::value::Plain;

/// The name of the record that holds [`VERSION`].
pub(super) const VERSION_NAME: &str = "paramtree.version";
/// The version of the records that this release writes, and the highest that it reads.
pub(super) const VERSION: u32 = 1;
/// Followed by a key, names a persistent value in the form of [`Plain::to_text`].
pub(super) const VALUE_PREFIX: &str = "paramtree.value.";
/// Followed by a name, holds the user's metadata where a format has no place for it.
pub(super) const METADATA_PREFIX: &str = "paramtree.metadata.";
/// The name of the record that holds a tree's settings, as one map from their paths.
pub(super) const SETTINGS_NAME: &str = "paramtree.settings";

/// Turns each metadata entry whose value is a stored key, and whose name is not, into an alias.
///
/// Our own files have a record for any such entry that is no alias. In another file
/// `{"type": "embedding"}` is more likely a remark, so there the name has to look like a key too.
pub(super) fn link_aliases(catalog: &mut Catalog) {
    let Catalog { entries, metadata, .. } = catalog;
    if metadata.iter().all(|(name, text)| is_reserved(name, text)) {
        return;
    }
    let stored: HashMap<&str, usize> = entries.iter().map(|e| e.key.as_str()).zip(0..).collect();
    let is_ours = metadata.contains_key(VERSION_NAME);
    let endings: HashSet<_> = stored.keys().map(|key| parent_and_name(key).1).collect();
    let parents: HashSet<_> = stored.keys().filter_map(|key| parent(key)).collect();
    let looks_like_a_key = |name: &str| {
        endings.contains(parent_and_name(name).1)
            || ["weight", "bias"].contains(&parent_and_name(name).1)
            || parent(name).is_some_and(|parent| parents.contains(parent))
    };
    let is_listed = |name: &String, text| match is_ours {
        true => metadata.get(&format!("{METADATA_PREFIX}{name}")) != Some(text),
        false => looks_like_a_key(name),
    };
    let aliases = metadata.iter().filter(|&(name, text)| {
        is_alias(name, text, |key| stored.contains_key(key)) && is_listed(name, text)
    });
    let aliases: Vec<_> = aliases.map(|(name, text)| (name.clone(), stored[&**text])).collect();
    for (alias, entry) in aliases {
        catalog.metadata.remove(&alias);
        catalog.push_alias(alias, entry);
    }
}

fn parent(key: &str) -> Option<&str> {
    key.rsplit_once('.').map(|(parent, _)| parent)
}

pub(super) fn is_alias(name: &str, text: &str, is_stored: impl Fn(&str) -> bool) -> bool {
    is_stored(text) && !is_stored(name) && !is_reserved(name, text)
}

/// Whether an entry has a meaning of its own, even if a tensor happens to be called `pt` or `1`.
fn is_reserved(name: &str, text: &str) -> bool {
    is_record(name) || name == "format" && ["pt", "tf", "np", "flax", "mlx"].contains(&text)
}

/// Whether a name is one that this library keeps for its records.
pub(super) fn is_record(name: &str) -> bool {
    [VERSION_NAME, SETTINGS_NAME].contains(&name)
        || name.starts_with(VALUE_PREFIX)
        || name.starts_with(METADATA_PREFIX)
}

/// Files a string under the metadata if it is one of our records, and all else under the values.
pub(super) fn push_value(catalog: &mut Catalog, key: String, value: Plain) {
    match value {
        Plain::Str(text) if is_record(&key) => drop(catalog.metadata.insert(key, text)),
        value => catalog.values.push((key, value)),
    }
}

/// The cause of the error for a file that is whole, and has records of this version.
#[derive(Debug)]
pub(crate) struct TooNew(String);

impl std::error::Error for TooNew {}

impl std::fmt::Display for TooNew {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let version = Quoted(&self.0);
        write!(
            f,
            "its records have version {version}, and this release reads up to {VERSION}; use a newer paramtree"
        )
    }
}

/// Replaces our records in the metadata with what they stand for.
pub(super) fn unpack(catalog: &mut Catalog, budget: &Budget) -> Result<()> {
    if let Some(version) = catalog.metadata.remove(VERSION_NAME)
        && !version.parse().is_ok_and(|version| (1..=VERSION).contains(&version))
    {
        return Err(Error::caused(ErrorKind::Format, Box::new(TooNew(version))));
    }
    for (name, text) in mem::take(&mut catalog.metadata) {
        if let Some(key) = name.strip_prefix(VALUE_PREFIX) {
            let value = (budget.spend(Plain::parsing_cost(&text)))
                .and_then(|()| Plain::from_text(&text))
                .map_err(|error| error.context(format_args!("the value {}", Quoted(key))))?;
            catalog.values.push((key.into(), value));
        } else if name == SETTINGS_NAME
            && let Some(settings) = read_settings(&text, budget)?
        {
            catalog.settings = settings;
        } else {
            let name = name.strip_prefix(METADATA_PREFIX).unwrap_or(&name);
            catalog.metadata.insert(name.into(), text);
        }
    }
    Ok(())
}

/// `None` for any other text: the first release let users' metadata have the record's name.
fn read_settings(text: &str, budget: &Budget) -> Result<Option<BTreeMap<String, Plain>>> {
    budget.spend(Plain::parsing_cost(text))?;
    let Ok(Plain::Map(entries)) = Plain::from_text(text) else { return Ok(None) };
    let settings = entries.into_iter().map(|entry| match entry {
        (Plain::Str(key), value) if value.is_setting() => Some((key, value)),
        _ => None,
    });
    Ok(settings.collect())
}
