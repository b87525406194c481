//! The file formats. Each turns a file's headers into a [`Catalog`], and reads no tensor data.

mod budget;
mod distributed;
mod folder;
pub(super) mod index;
pub(super) mod numpy;
pub(super) mod pickle;
pub(super) mod records;
mod repeats;
pub(super) mod safetensors;
mod shards;
mod sniff;
pub(super) mod torch;
mod zip;

use std::path::Path;
use std::sync::Arc;

use self::budget::Budget;
pub(super) use self::folder::{FOREIGN_EXTENSIONS, denies_ties, index_of_shard, shadowing};
use self::index::Index;
use self::sniff::Content;
use super::catalog::Catalog;
use super::input::{Input, Stamp};
use crate::error::{Result, bail};
use crate::limits;

/// A checkpoint format that the library reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// Hugging Face's safetensors.
    Safetensors,
    /// The zip archive that `torch.save` writes.
    Torch,
    /// What `torch.save` wrote before PyTorch 1.6.
    TorchLegacy,
    /// One NumPy array.
    Npy,
    /// A zip archive of NumPy arrays, as Chainer writes too.
    Npz,
}

/// Opens a file, a shard index or a model's folder. `limit` is the user's, if there is one.
pub(crate) fn open(path: &Path, limit: Option<u64>) -> Result<Catalog> {
    // A save that commits meanwhile removes the earlier files, and the next may reuse their names.
    const ATTEMPTS: usize = 100;
    for _ in 0..ATTEMPTS {
        let found = folder::resolve(path)?;
        let stamp = || found.metadata().ok().map(Stamp::from);
        let before = stamp();
        let outcome = open_resolved(&found, limit);
        let is_one_file = outcome.as_ref().is_ok_and(|catalog| catalog.inputs.len() == 1);
        let is_same = || folder::resolve(path).is_ok_and(|now| now == found);
        if is_one_file || (is_same() && stamp() == before) {
            return outcome;
        }
    }
    bail!(Io, "cannot open {}: it keeps being replaced", path.display())
}

fn open_resolved(path: &Path, limit: Option<u64>) -> Result<Catalog> {
    let (input, budget) = (Input::open(path)?, Budget::new(limit));
    let catalog = match sniff::content(&input) {
        Ok(Content::Json) => {
            budget.add_file(input.len());
            shards::read(&Index::read(&input)?, path, &budget)
        }
        _ => read(input, &path.file_name().unwrap_or_default().to_string_lossy(), &budget),
    };
    finish(catalog?, &budget).map_err(|error| error.context(path.display()))
}

/// Opens a single file that is already in memory.
pub(crate) fn open_bytes(
    bytes: Arc<dyn AsRef<[u8]> + Send + Sync>,
    limit: Option<u64>,
) -> Result<Catalog> {
    let input = Input::from_bytes(bytes);
    let (name, budget) = (input.to_string(), Budget::new(limit));
    finish(read(input, "", &budget)?, &budget).map_err(|error| error.context(name))
}

/// Lists the file called `name`. Aliases and our records stay in its metadata, for they may span
/// shards.
fn read(input: Input, name: &str, budget: &Budget) -> Result<Catalog> {
    budget.add_file(input.len());
    let parsed = match name.ends_with(".distcp") {
        true => Err(distributed::refusal("this is")),
        false => parse(&input, budget),
    };
    let whole = parsed.and_then(|it| distributed::check_whole(&it, name).map(|()| it));
    let mut catalog = whole.map_err(|error| error.context(&input))?;
    catalog.inputs.push(input);
    Ok(catalog)
}

fn parse(input: &Input, budget: &Budget) -> Result<Catalog> {
    match sniff::content(input)? {
        Content::Safetensors => safetensors::read(input),
        Content::Zip => {
            let members = zip::members(input)?;
            match torch::root(&members)? {
                Some(root) => torch::read_zip(input, &members, root, budget),
                None => numpy::read_npz(input, members, budget),
            }
        }
        Content::TorchLegacy => torch::read_legacy(input, budget),
        Content::Npy => numpy::read_npy(input, budget),
        Content::Json => bail!(
            Format,
            "this is JSON and holds no tensors; a shard index is opened by its own path"
        ),
    }
}

fn finish(mut catalog: Catalog, budget: &Budget) -> Result<Catalog> {
    // Before the aliases are made: each takes far more memory than its line of metadata.
    if catalog.entries.len() + catalog.metadata.len() > limits::TENSORS {
        bail!(Limit, "it has more than the limit of {} keys", limits::TENSORS);
    }
    records::link_aliases(&mut catalog);
    records::unpack(&mut catalog, budget)?;
    budget.spend(catalog.values.iter().map(|(_, value)| value.reading_cost()).sum())?;
    catalog.validate()?;
    catalog.limit = budget.user_limit;
    Ok(catalog)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn metadata_counts_towards_the_limit_on_keys() {
        let mut catalog = Catalog::new(Format::Safetensors);
        let names = (0..=limits::TENSORS).map(|n| (format!("{n:07}"), String::new()));
        catalog.metadata = names.collect();
        assert_eq!(finish(catalog, &Budget::default()).unwrap_err().kind(), ErrorKind::Limit);
    }
}
