//! PyTorch's own safetensors parts, which record neither the number of ranks nor the whole shapes.
//!
//! Without its last files, such a set looks like a whole one of smaller tensors. So it is read only if
//! its tensors visibly end, or if the user knows the number of ranks.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::boxes::{self, Tile};
use super::ranks::{MANIFEST, rank_of, read_files};
use crate::catalog::Catalog;
use crate::error::{Quoted, Result, bail};
use crate::format::Budget;
use crate::format::records::VERSION_NAME;
use crate::store::StorePath;

pub(super) fn read(folder: &StorePath, stated: Option<usize>, budget: &Budget) -> Result<Catalog> {
    let mut names: Vec<_> = folder.list()?.iter().map(StorePath::name).collect();
    names.retain(|name| name.ends_with(".safetensors") && rank_of(name).is_some());
    let names: BTreeSet<_> = names.iter().map(String::as_str).collect();
    let ranks: BTreeSet<_> = names.iter().filter_map(|name| rank_of(name)).collect();
    // Number 0 is the mark that a group's save is under way.
    let read = ranks.first().filter(|&&first| first > 0);
    let read =
        read.map(|_| read_files(&folder.join(MANIFEST), names.clone(), budget)).transpose()?;
    let Some((mut catalog, tiles)) = read.filter(|(it, _)| !it.metadata.contains_key(VERSION_NAME))
    else {
        bail!(Format, "`{MANIFEST}` is missing, so the save of these ranks' files did not finish");
    };

    let found = ranks.len();
    if let Some(number) = (1..=stated.unwrap_or(0).max(found)).find(|it| !ranks.contains(it)) {
        bail!(Format, "a rank's file is missing: none is named `shard-{number:05}-*`");
    }
    let cut: Vec<_> = tiles.values().filter(|parts| parts.len() > 1).collect();
    let has_visible_end = !cut.is_empty() && cut.iter().all(|parts| ends_short(parts));
    match stated {
        Some(stated) if stated < found => bail!(Format, "{found} ranks wrote it, not {stated}"),
        None if !has_visible_end => bail!(
            Format,
            "PyTorch does not record how many ranks wrote it, so the last files may be missing; give \
             the size of that job with `--ranks N` or `Checkpoint::options().ranks(N)`, and not a \
             count of the files: too low a number gives truncated tensors"
        ),
        _ => {}
    }
    if let Some(lost) =
        lost_number(&names).or_else(|| lost_of_last(&catalog, &tiles, &names, found))
    {
        bail!(
            Format,
            "{} is missing; if it was never written, have PyTorch consolidate the folder",
            Quoted(&lost)
        );
    }
    tiles
        .into_iter()
        .try_for_each(|(key, own)| boxes::add(&mut catalog, key, None, own, budget))?;
    Ok(catalog)
}

/// A rank may have several files, as in `model-00002-of-00003`. Some rank has each number.
fn lost_number(names: &BTreeSet<&str>) -> Option<String> {
    let numbers = |name: &&str| {
        let (number, count) = name.split_once("-model-")?.1.split_once("-of-")?;
        Some((number.parse::<u32>().ok()?, count.split('.').next()?.parse::<u32>().ok()?))
    };
    let (present, counts): (BTreeSet<_>, BTreeSet<_>) = names.iter().filter_map(numbers).unzip();
    let count = *counts.last()?;
    let lost = (1..=count).find(|number| !present.contains(number))?;
    Some(format!("shard-*-model-{lost:05}-of-{count:05}.safetensors"))
}

/// The parts of a tensor are in files of one number. Unless ranks hold different layers, the last rank
/// has that number too. A single part may be the first of several, unless the second rank has that number.
fn lost_of_last(
    catalog: &Catalog,
    tiles: &IndexMap<String, Vec<Tile>>,
    names: &BTreeSet<&str>,
    ranks: usize,
) -> Option<String> {
    tiles.values().find(|parts| parts.len() == ranks)?;
    tiles.values().find_map(|parts| {
        let path = catalog.input_of(parts[0].recipe.first_view()).to_string();
        let ending = path.rsplit_once("-model-")?.1;
        let file = |rank: usize| format!("shard-{rank:05}-model-{ending}");
        let has = |rank| names.contains(&*file(rank));
        let may_be_cut = parts.len() > 1 || (path.ends_with(&file(1)) && !has(2));
        (may_be_cut && !has(ranks)).then(|| file(ranks))
    })
}

/// PyTorch cuts into equal parts until the tensor runs out, so nothing follows a shorter one.
fn ends_short(parts: &[Tile]) -> bool {
    (0..parts[0].start.len()).all(|axis| {
        let span = |it: &Tile| Some((*it.start.get(axis)?, *it.recipe.shape().get(axis)?));
        let spans = || parts.iter().filter_map(span);
        let longest = spans().map(|(_, len)| len).max();
        spans().max().is_some_and(|(start, len)| start == 0 || Some(len) < longest)
    })
}
