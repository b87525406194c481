//! Joining the shards that an index names into one catalog.

mod repeats;
pub(crate) mod write;

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind::NotFound;
use std::mem;

use self::repeats::Repeats;
use super::Budget;
use crate::catalog::Catalog;
use crate::error::{Error, Quoted, Result, bail, first_few};
use crate::format::Format;
use crate::store::index::check_relative;
use crate::store::{Index, StorePath};
use crate::sys;

/// Lists the set whose index is at `path`.
pub(super) fn read(index: &Index, path: &StorePath, budget: &Budget) -> Result<(Format, Catalog)> {
    // Links stay unresolved: in the Hub's cache, only the links have the shards' names.
    let shard_path = |name: &str| path.sibling(name);
    let blame = |error: Error| error.context(path);
    let names = index.shards();
    let kind = |name| shard_path(name).kind().map_err(|error| error.kind());
    let missing = names.iter().copied().filter(|name| kind(name) == Err(NotFound));
    (names.iter().try_for_each(|name| check_relative(path, name)))
        .and_then(|()| check_present(missing))
        .map_err(blame)?;

    let (mut format, mut set) = (Format::Safetensors, Catalog::default());
    let (mut repeats, mut files) = (Repeats::default(), HashMap::new());
    // The rest of the program needs descriptors too, perhaps for other sets.
    let held_open = sys::open_file_limit() / 4;
    for name in names {
        let file = shard_path(name);
        let input = file.open()?;
        // Each name would raise the limits, which grow with the length of the files.
        if let Some(other) = file.identity().and_then(|identity| files.insert(identity, name)) {
            let (other, name) = (Quoted(other), Quoted(name));
            bail!(Format, "{path}: the shards {other} and {name} are one file");
        }
        let mut shard;
        (format, shard) = super::read(input, Some(&file), budget)?;
        if set.inputs.len() >= held_open {
            shard.inputs[0].close()?;
        }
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
