//! A safetensors file for each rank, whose metadata says where each of its tensors starts in the whole.
//!
//! That is all that PyTorch writes. A group's save adds a [`Manifest`], which is its commit point.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::boxes::{self, Tile};
use super::refusal;
use crate::catalog::{Catalog, Entry};
use crate::dtype::Shape;
use crate::error::{Quoted, Result, bail, err};
use crate::format::records::VERSION_NAME;
use crate::format::shards::{self, Repeats};
use crate::format::{Budget, safetensors};
use crate::store::StorePath;
use crate::store::index::without_bom;

pub(crate) const MANIFEST: &str = "paramtree.ranks.json";

/// The metadata that holds a [`Place`] for each key.
pub(crate) const PLACES: &str = "DCP_SHARDING_INFO";
pub(crate) const DCP_VERSION: &str = "DCP_VERSION";
/// The metadata that marks a group's file.
pub(crate) const RANK: &str = "paramtree.rank";

#[derive(Deserialize, Serialize)]
pub(crate) struct Place {
    pub saved_offsets: Shape,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Manifest {
    pub version: u32,
    pub files: Vec<String>,
    /// The whole shape of each tensor.
    pub shapes: IndexMap<String, Shape>,
}

impl Manifest {
    pub const VERSION: u32 = 1;

    pub fn read(path: &StorePath) -> Result<Self> {
        let manifest: Self = serde_json::from_slice(without_bom(&path.read()?))
            .map_err(|error| err!(Format, "`{MANIFEST}` is damaged: {error}"))?;
        if manifest.version != Self::VERSION {
            bail!(Format, "`{MANIFEST}` has version {}; use a newer paramtree", manifest.version);
        }
        Ok(manifest)
    }
}

/// The number, from 1, in a name like `shard-00001-model-00001-of-00001.safetensors`.
pub(crate) fn rank_of(name: &str) -> Option<usize> {
    name.strip_prefix("shard-")?.split_once("-model-")?.0.parse().ok()
}

pub(super) fn read_listed(path: &StorePath, budget: &Budget) -> Result<Catalog> {
    let Manifest { files, shapes, .. } = Manifest::read(path)?;
    let (mut catalog, mut tiles) =
        read_files(path, files.iter().map(String::as_str).collect(), budget)?;
    for (key, shape) in shapes {
        let own =
            tiles.swap_remove(&key).ok_or_else(|| err!(Format, "{} is missing", Quoted(&key)))?;
        boxes::add(&mut catalog, key, Some(shape), own, budget)?;
    }
    match tiles.first() {
        Some((key, _)) => bail!(Format, "{} is not in `{MANIFEST}`", Quoted(key)),
        None => Ok(catalog),
    }
}

/// A catalog with all but its entries, and the parts of each key.
pub(super) fn read_files(
    beside: &StorePath,
    names: BTreeSet<&str>,
    budget: &Budget,
) -> Result<(Catalog, IndexMap<String, Vec<Tile>>)> {
    let (mut set, mut tiles, mut repeats) =
        (Catalog::default(), IndexMap::<_, Vec<_>>::new(), Repeats::default());
    for (name, input) in shards::open_all(beside, names, budget)? {
        let mut file = safetensors::read(&input).map_err(|error| error.at(name))?;
        file.inputs.push(input);
        file.validate().map_err(|error| error.at(name))?;
        let mut places = places_in(&file)
            .ok_or_else(|| err!(Format, "{} has no valid `{PLACES}`", Quoted(name)))?;
        file.metadata.retain(|name, _| ![PLACES, DCP_VERSION, RANK].contains(&&**name));
        repeats.add_metadata(name, mem::take(&mut file.metadata));
        shards::append(&mut set, file, |_| true);
        for Entry { key, recipe, .. } in mem::take(&mut set.entries) {
            let unplaced = || {
                err!(
                    Format,
                    "{} does not say where its part of {} lies",
                    Quoted(name),
                    Quoted(&key)
                )
            };
            let start = places.remove(&key).ok_or_else(unplaced)?.saved_offsets;
            tiles.entry(key).or_default().push(Tile { start, recipe });
        }
    }
    repeats.finish(&mut set)?;
    Ok((set, tiles))
}

fn places_in(catalog: &Catalog) -> Option<BTreeMap<String, Place>> {
    serde_json::from_str(catalog.metadata.get(PLACES)?).ok()
}

/// Fails if the file called `name`, which `catalog` lists, may hold only parts of its tensors.
///
/// The first rank's parts start at 0 as whole tensors do, and no file gives the whole shape. There
/// only the name tells: PyTorch calls a file of whole tensors `model-00001-of-00001.safetensors`.
pub(in crate::format) fn check_whole(catalog: &Catalog, name: &str) -> Result<()> {
    if !catalog.metadata.contains_key(PLACES) {
        return Ok(());
    }
    let start_at_zero = places_in(catalog)
        .is_some_and(|places| places.values().flat_map(|it| &it.saved_offsets).all(|&at| at == 0));
    let is_part = catalog.metadata.contains_key(RANK);
    // A converted copy keeps the metadata under any name.
    let is_copy = catalog.metadata.contains_key(VERSION_NAME);
    if !is_part && (is_copy || start_at_zero && name.starts_with("model")) {
        return Ok(());
    }
    Err(refusal(match start_at_zero && !is_part && rank_of(name).is_none() {
        true => "unless it was written as `model-*.safetensors` and renamed, this is",
        false => "this is",
    }))
}
