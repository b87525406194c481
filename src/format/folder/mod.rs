//! Finding the file that a path stands for.
//!
//! A folder gives what the tool that wrote it would load (`tools`). Failing that it gives its only
//! checkpoint (`listing`). The age of a file never counts, because copies do not keep it.

mod listing;
mod tools;

use std::path::{Path, PathBuf};

pub(super) use self::listing::{is_checkpoint_name, is_export_name, is_training_state};
pub(super) use self::tools::quantization_config;
pub(crate) use self::tools::{denies_ties, shadowing};
use crate::error::Result;
use crate::store::{Index, is_folder, is_present};

/// Formats that a model is exported to. A folder gives one only if it has no other checkpoint.
const EXPORT_EXTENSIONS: [&str; 8] =
    ["gguf", "h5", "hdf5", "keras", "msgpack", "nemo", "onnx", "ot"];

/// The checkpoint or index to open for `path`. If there is none, opening the result says so.
pub(super) fn resolve(path: &Path) -> Result<PathBuf> {
    if !is_folder(path) {
        return Ok(file_or_index(path));
    }
    let found = tools::weights(path).transpose().unwrap_or_else(|| listing::only_checkpoint(path));
    found.map_err(|error| error.context(path.display()))
}

/// The file, or else the index of the shards that were saved in its place.
fn file_or_index(path: &Path) -> PathBuf {
    let index = Index::beside(path);
    if !is_present(path) && is_present(&index) { index } else { path.into() }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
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
