//! What a checkpoint says about itself in named strings: aliases, and this library's records.

use std::collections::HashMap;
use std::mem;

use super::Budget;
use crate::checkpoint::catalog::{Catalog, Entry};
use crate::checkpoint::plain::Plain;
use crate::error::{Quoted, Result, bail};

/// The name of the record that holds [`VERSION`].
pub(crate) const VERSION_NAME: &str = "paramtree.version";
/// The version of the records that this release writes, and the highest that it reads.
pub(crate) const VERSION: u32 = 1;
/// Followed by a key, names a persistent value in the form of [`Plain::to_text`].
pub(crate) const VALUE_PREFIX: &str = "paramtree.value.";
/// Followed by a name, holds the user's metadata where a format has no place for it.
pub(crate) const METADATA_PREFIX: &str = "paramtree.metadata.";

/// Turns each metadata entry whose value is a stored key, and whose name is not, into an alias.
pub(super) fn link_aliases(catalog: &mut Catalog) {
    let Catalog { entries, metadata, .. } = catalog;
    if metadata.iter().all(|(name, text)| is_reserved(name, text)) {
        return;
    }
    let stored: HashMap<&str, usize> = entries.iter().map(|e| e.key.as_str()).zip(0..).collect();
    let mut aliases = Vec::new();
    metadata.retain(|name, text| {
        let is_alias = is_alias(name, text, |key| stored.contains_key(key));
        let kept = stored.get(text.as_str()).filter(|_| is_alias);
        aliases.extend(kept.map(|&kept| Entry {
            key: name.clone(),
            view: entries[kept].view.clone(),
            alias_of: entries[kept].alias_of.or(Some(kept)),
        }));
        kept.is_none()
    });
    entries.append(&mut aliases);
}

pub(super) fn is_alias(name: &str, text: &str, is_stored: impl Fn(&str) -> bool) -> bool {
    is_stored(text) && !is_stored(name) && !is_reserved(name, text)
}

/// Whether an entry has a meaning of its own, even if a tensor happens to be called `pt` or `1`.
fn is_reserved(name: &str, text: &str) -> bool {
    is_record(name) || name == "format" && ["pt", "tf", "np", "flax", "mlx"].contains(&text)
}

/// Whether a name is one that this library keeps for its records.
pub(crate) fn is_record(name: &str) -> bool {
    name == VERSION_NAME || name.starts_with(VALUE_PREFIX) || name.starts_with(METADATA_PREFIX)
}

/// Files a string under the metadata if it is one of our records, and all else under the values.
pub(super) fn push_value(catalog: &mut Catalog, key: String, value: Plain) {
    match value {
        Plain::Str(text) if is_record(&key) => drop(catalog.metadata.insert(key, text)),
        value => catalog.values.push((key, value)),
    }
}

/// Replaces our records in the metadata with what they stand for.
pub(super) fn unpack(catalog: &mut Catalog, budget: &Budget) -> Result<()> {
    if let Some(version) = catalog.metadata.remove(VERSION_NAME)
        && !version.parse().is_ok_and(|version| (1..=VERSION).contains(&version))
    {
        bail!(
            Format,
            "its records have version {}, and this release reads up to {VERSION}; \
             use a newer paramtree",
            Quoted(&version)
        );
    }
    for (name, text) in mem::take(&mut catalog.metadata) {
        if let Some(key) = name.strip_prefix(VALUE_PREFIX) {
            let value = (budget.spend(Plain::parsing_cost(&text)))
                .and_then(|()| Plain::from_text(&text))
                .map_err(|error| error.context(format_args!("the value {}", Quoted(key))))?;
            catalog.values.push((key.into(), value));
        } else {
            let name = name.strip_prefix(METADATA_PREFIX).unwrap_or(&name);
            catalog.metadata.insert(name.into(), text);
        }
    }
    Ok(())
}
