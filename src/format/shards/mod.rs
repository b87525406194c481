//! Joining the shards that an index names into one catalog.

mod repeats;
pub(crate) mod write;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::ErrorKind::NotFound;
use std::mem;

pub(super) use self::repeats::Repeats;
use super::Budget;
use crate::catalog::Catalog;
use crate::error::{Error, Quoted, Result, bail, first_few};
use crate::format::Format;
use crate::store::index::check_relative;
use crate::store::{Index, Input, StorePath};
use crate::sys;

/// Lists the set whose index is at `path`.
pub(super) fn read(index: &Index, path: &StorePath, budget: &Budget) -> Result<(Format, Catalog)> {
    let blame = |error: Error| error.context(path);
    let (mut format, mut set, mut repeats) =
        (Format::Safetensors, Catalog::default(), Repeats::default());
    // Each file counts towards the limits as it is read.
    for (name, input) in open_all(path, index.shards(), &Budget::default()).map_err(blame)? {
        let mut shard;
        (format, shard) = super::read(input, Some(&path.sibling(name)), budget)?;
        let keep = |key: &str| index.weight_map.get(key).is_none_or(|home| home == name);
        let values = mem::take(&mut shard.values).into_iter().filter(|(key, _)| keep(key));
        repeats.add_values(name, values).map_err(blame)?;
        repeats.add_metadata(name, mem::take(&mut shard.metadata));
        append(&mut set, shard, keep);
    }
    let index_name = path.name();
    repeats.add_metadata(&index_name, index.metadata());
    repeats.finish(&mut set).and_then(|()| check_complete(&set, index)).map_err(blame)?;
    Ok((format, set))
}

/// Opens the files that the index at `path` names, in order.
pub(super) fn open_all<'a>(
    path: &StorePath,
    names: BTreeSet<&'a str>,
    budget: &Budget,
) -> Result<Vec<(&'a str, Input)>> {
    names.iter().try_for_each(|name| check_relative(path, name))?;
    // Links stay unresolved: in the Hub's cache, only the links have the shards' names.
    let is_missing =
        |name: &&str| path.sibling(name).kind().is_err_and(|error| error.kind() == NotFound);
    check_present(names.iter().copied().filter(is_missing))?;

    let (mut inputs, mut files) = (Vec::new(), HashMap::new());
    // The rest of the program needs descriptors too, perhaps for other sets.
    let held_open = sys::open_file_limit() / 4;
    for name in names {
        let file = path.sibling(name);
        let mut input = file.open()?;
        // Each name would raise the limits, which grow with the length of the files.
        if let Some(other) = file.identity().and_then(|identity| files.insert(identity, name)) {
            bail!(Format, "the shards {} and {} are one file", Quoted(other), Quoted(name));
        }
        if inputs.len() >= held_open {
            input.close()?;
        }
        budget.add_file(input.len());
        inputs.push((name, input));
    }
    Ok(inputs)
}

fn check_present<'a>(missing: impl Iterator<Item = &'a str>) -> Result<()> {
    let message = match &missing.collect::<Vec<_>>()[..] {
        [] => return Ok(()),
        [name] => format!("the shard {} is missing", Quoted(name)),
        names => format!("the shards {} are missing", first_few(names.iter(), 8)),
    };
    Err(std::io::Error::new(NotFound, message).into())
}

/// Adds a shard's tensors to the set. Where several shards hold a key, `keep` picks the index's choice.
pub(super) fn append(set: &mut Catalog, shard: Catalog, keep: impl Fn(&str) -> bool) {
    let (first_input, first_blob) = (set.inputs.len(), set.blobs.len());
    set.inputs.extend(shard.inputs);
    for mut blob in shard.blobs {
        blob.input += first_input;
        set.blobs.push(blob);
    }

    let mut firsts = vec![None; shard.entries.len()];
    for mut entry in shard.entries.into_iter().filter(|entry| keep(&entry.key)) {
        entry.tensor = *firsts[entry.tensor].get_or_insert(set.entries.len());
        entry.recipe.renumber_blobs(first_blob);
        set.entries.push(entry);
    }
    set.skipped.extend(shard.skipped);
}

fn check_complete(set: &Catalog, index: &Index) -> Result<()> {
    let mut found: HashSet<&String> = set.entries.iter().map(|entry| &entry.key).collect();
    let aliases: Vec<_> = set.metadata.iter().filter(|(_, kept)| found.contains(kept)).collect();
    found.extend(aliases.into_iter().map(|(alias, _)| alias));
    found.extend(set.values.iter().map(|(key, _)| key));
    found.extend(set.skipped.iter().map(|skipped| &skipped.key));
    if let Some((key, shard)) = index.weight_map.iter().find(|(key, _)| !found.contains(key)) {
        bail!(Format, "the index puts {} in {}, which lacks it", Quoted(key), Quoted(shard));
    }
    Ok(())
}
