//! Checkpoints whose tensors are spread over the files of several ranks, as those of
//! `torch.distributed.checkpoint` (DCP) are.
//!
//! `native` reads DCP's own format, and `ranks` safetensors files, for which `unlisted` stands in
//! where there is no manifest. `boxes` joins what they find.

mod boxes;
mod native;
pub(crate) mod ranks;
mod unlisted;

use super::{Budget, Format};
use crate::catalog::Catalog;
use crate::error::{Error, Result, err};
use crate::store::StorePath;

pub(super) const NATIVE_INDEX: &str = ".metadata";

/// Reads the checkpoint that `path` stands for, if it is named as the index of one. PyTorch's
/// safetensors files have none, and a manifest that is absent stands for those in its folder.
pub(super) fn read(
    path: &StorePath,
    ranks: Option<usize>,
    budget: &Budget,
) -> Option<Result<(Format, Catalog)>> {
    let (format, catalog) = match &*path.name() {
        NATIVE_INDEX => (Format::Distributed, native::read(path, budget)),
        ranks::MANIFEST if path.is_present() => {
            (Format::Safetensors, ranks::read_listed(path, budget))
        }
        ranks::MANIFEST => (Format::Safetensors, unlisted::read(&path.parent(), ranks, budget)),
        _ => return None,
    };
    Some(catalog.map(|catalog| (format, catalog)).map_err(|error| error.context(path.parent())))
}

/// Whether a file is named like `__0_0.distcp` or `shard-00001-model-00001-of-00001.safetensors`.
pub(super) fn is_rank_file(name: &str) -> bool {
    name.ends_with(".distcp") || ranks::rank_of(name).is_some()
}

/// `subject` names the file, and ends in "is".
pub(super) fn refusal(subject: &str) -> Error {
    err!(Format, "{subject} one rank's part of a distributed checkpoint; open the whole folder")
}
