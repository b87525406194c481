//! Finding the file that a path stands for.
//!
//! A folder gives what the tool that wrote it would load (`tools`). Failing that it gives its only
//! checkpoint (`listing`). The age of a file never counts, because copies do not keep it.

mod companions;
mod config;
mod listing;
mod ties;
mod tools;

use std::path::PathBuf;

pub(crate) use self::companions::Companions;
pub(super) use self::config::quantization_config;
pub(super) use self::listing::{is_checkpoint_name, is_export_name, is_training_state};
pub(crate) use self::ties::{DeclaredTies, implied_ties};
pub(crate) use self::tools::shadowing;
#[cfg(feature = "mpi")]
pub(crate) use self::tools::weights;
use crate::error::{Result, err};
use crate::store::{Index, StorePath};

/// Formats that a model is exported to. A folder gives one only if it has no other checkpoint.
const EXPORT_EXTENSIONS: [&str; 8] =
    ["gguf", "h5", "hdf5", "keras", "msgpack", "nemo", "onnx", "ot"];

/// The checkpoint or index to open for `path`. If there is none, opening the result says so.
pub(super) fn resolve(path: &StorePath, variant: Option<&str>) -> Result<StorePath> {
    let found = match (path.is_folder(), variant) {
        (false, None) => Ok(file_or_index(path)),
        (false, Some(_)) => {
            Err(err!(InvalidInput, "a variant is chosen in a folder, and this is none"))
        }
        (true, Some(variant)) => listing::variant(path, variant),
        (true, None) => {
            // One request then answers all the questions that follow.
            let _ = path.is_local() || path.list().is_ok();
            tools::weights(path).transpose().unwrap_or_else(|| listing::only_checkpoint(path))
        }
    };
    found.map_err(|error| error.context(path))
}

/// The file, or else the index of the shards that were saved in its place.
fn file_or_index(path: &StorePath) -> StorePath {
    let indexes = Index::names_for(path.as_path()).into_iter().map(|index| path.with(index));
    std::iter::once(path.clone())
        .chain(indexes)
        .find(StorePath::is_present)
        .unwrap_or_else(|| path.clone())
}

/// The usual name of the index, if `name` is like `model-00001-of-00002.safetensors`.
pub(crate) fn index_of_shard(name: &str) -> Option<PathBuf> {
    let digit = |c: char| c.is_ascii_digit();
    let (part, all) = name.split_once("-of-")?;
    let stem = part.strip_suffix(digit).filter(|_| all.starts_with(digit))?;
    let stem = stem.trim_end_matches(digit).trim_end_matches('-');
    let extension = all.rfind('.').map_or("", |dot| &all[dot..]);
    Some(Index::beside(format!("{stem}{extension}").as_ref()))
}
