//! Recognising the files of `torch.distributed.checkpoint`, each of which holds one rank's part of
//! the tensors and would pass for a whole checkpoint.

use std::collections::HashMap;
use std::fmt::Display;

use serde::Deserialize;

use super::records::VERSION_NAME;
use crate::catalog::Catalog;
use crate::error::{Error, Result, err};

/// The safetensors metadata that says where in its whole tensor each stored part belongs.
const SHARDING_INFO: &str = "DCP_SHARDING_INFO";

#[derive(Deserialize)]
struct Part {
    saved_offsets: Vec<u64>,
}

/// Whether a file is named like `__0_0.distcp` or `shard-00001-model-00001-of-00001.safetensors`.
pub(super) fn is_rank_file(name: &str) -> bool {
    let rank = name.strip_prefix("shard-").and_then(|rest| rest.split_once("-model-"));
    name.ends_with(".distcp") || rank.is_some_and(|(rank, _)| rank.parse::<u32>().is_ok())
}

/// Fails if the file called `name`, which `catalog` lists, may hold only parts of its tensors.
///
/// The first rank's parts start at 0 as whole tensors do, and no file gives the whole shape. There
/// only the name tells: the writer calls a file of whole tensors `model-00001-of-00001.safetensors`.
pub(super) fn check_whole(catalog: &Catalog, name: &str) -> Result<()> {
    let Some(info) = catalog.metadata.get(SHARDING_INFO) else { return Ok(()) };
    let start_at_zero = serde_json::from_str::<HashMap<String, Part>>(info)
        .is_ok_and(|parts| parts.values().flat_map(|part| &part.saved_offsets).all(|&at| at == 0));
    // A converted copy keeps the metadata under any name.
    let is_ours = catalog.metadata.contains_key(VERSION_NAME);
    if is_ours || start_at_zero && name.starts_with("model") {
        return Ok(());
    }
    Err(refusal(match start_at_zero && !is_rank_file(name) {
        true => "unless it was written as `model-*.safetensors` and renamed, this is",
        false => "this is",
    }))
}

/// `subject` names the file, and ends in "is".
pub(super) fn refusal(subject: impl Display) -> Error {
    err!(
        Format,
        "{subject} one rank's part of a distributed checkpoint (DCP), which cannot be read; join \
         the parts in Python, with `dcp_to_torch_save` for .distcp files or \
         `consolidate_safetensors_files` for safetensors"
    )
}
