//! What a path means to a save: the folder, the name and the format.

use std::path::{self, Path};

use super::Options;
use super::queue::{self, Planned};
use crate::error::{Result, bail};
use crate::format::Format;
use crate::store::{self, Index, Kind, Target};

/// The extensions of formats that cannot be written. Their tools
/// would find safetensors under such a name, and call it damaged.
const OTHER_EXTENSIONS: [&str; 4] = [
    // Other frameworks' weights and compiled models.
    "bpk caffemodel distcp engine eqx flax ggml keras llamafile mlmodel mlpackage mpk nemo onnx ort ot \
     params pb pbtxt pdmodel pdopt pdparams pt2 pte ptl t7 tflite torchscript trt",
    // Serialised objects and arrays.
    "arrow bson cbor dill feather h5 hdf hdf5 jld2 joblib mat msgpack nc npy parquet pickle pkl rds zarr",
    // Archives.
    "7z bz2 gz lz4 tgz xz zip zst",
    // Text.
    "csv jsonl toml txt xml yaml yml",
];

pub(super) fn resolve(path: &Path, options: &Options) -> Result<(Target, Format)> {
    if is_url(&path.to_string_lossy()) {
        bail!(InvalidInput, "this is a URL, and only a local path can be saved to");
    }
    if path.starts_with("~") && !Path::new("~").exists() {
        bail!(InvalidInput, "only a shell expands `~`; give the home folder's own path");
    }
    // Absolute, so that it stays the same if the working folder changes.
    let mut file = path::absolute(path)?;
    let sharding = options.max_shard_bytes.is_some();
    // The path means what it would if the saves that started earlier had ended.
    let planned = queue::planned(&file);
    let named_by_folder = planned == Some(Planned::Folder)
        || store::is_folder(path)
        || path.to_string_lossy().ends_with(path::is_separator)
        || (sharding
            && path.extension().is_none()
            && planned.is_none()
            && store::kind(path).is_none());
    if named_by_folder {
        file.push("model.safetensors");
    }
    let bare = file.with_extension("").with_extension("");
    let named_by_index = Index::beside(&bare) == file;
    if named_by_index {
        file = bare;
    }

    let (Some(folder), Some(name)) = (file.parent(), file.file_name()) else {
        bail!(InvalidInput, "the path names no file");
    };
    let format = format_of(&file)?;
    if matches!(format, Format::Npz | Format::Gguf) && (sharding || named_by_index) {
        bail!(InvalidInput, "an .npz or .gguf file cannot be sharded; use .safetensors");
    }
    // A rename would put a file in place of a device or a pipe.
    if store::kind(&file).is_some_and(|kind| kind != Kind::File) {
        bail!(Io, "{} is not a regular file", file.display());
    }
    let (folder, name) = (folder.into(), name.into());
    let Options { overwrite: may_replace, atomic, sync, .. } = *options;
    Ok((Target { folder, name, named_by_index, may_replace, atomic, sync }, format))
}

/// Whether `path` is like `s3://bucket/x`, even after it was joined to a folder or lost a slash.
fn is_url(path: &str) -> bool {
    let mut colons = path.match_indices(":/").map(|(at, _)| path.split_at(at));
    colons.any(|(before, after)| {
        // One letter is a drive on Windows.
        let scheme = before.rsplit(['/', '\\', ':']).next().unwrap_or_default();
        let is_scheme = scheme.len() > 1
            && scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c));
        is_scheme && (scheme == before || after.starts_with("://"))
    })
}

fn is_of_another_format(extension: &str) -> bool {
    let mut others = OTHER_EXTENSIONS.iter().flat_map(|group| group.split(' '));
    others.any(|other| other == extension)
}

fn format_of(file: &Path) -> Result<Format> {
    let extension = file.extension().unwrap_or_default().to_string_lossy();
    Ok(match extension.to_ascii_lowercase().as_str() {
        "pt" | "pth" | "bin" | "ckpt" | "tar" => Format::Torch,
        "npz" => Format::Npz,
        "gguf" => Format::Gguf,
        other if is_of_another_format(other) => {
            bail!(
                Format,
                ".{extension} files cannot be written; use .safetensors, .pt, .npz or .gguf"
            )
        }
        "json" => bail!(InvalidInput, "a .json path must be an index, named `FILE.index.json`"),
        "safetensors" | "" => Format::Safetensors,
        // `model.pt.tmp` is about to be renamed.
        _ => format_of(&file.with_extension("")).unwrap_or(Format::Safetensors),
    })
}
