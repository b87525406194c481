//! What a path means to a save: the folder, the name and the format.

use std::path::{self, Path};

use super::Options;
use super::queue::{self, Planned, Ticket};
use crate::error::{Result, bail};
use crate::format::Format;
use crate::store::{GivenPath, Index, Kind, StorePath, Target, is_scheme};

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

/// Where a save goes, and its place among the others that go there.
pub(super) struct Destination {
    pub folder: StorePath,
    pub target: Target,
    pub format: Format,
    /// The user named the folder, and not a file in it.
    pub is_named_by_folder: bool,
    pub ticket: Ticket,
}

pub(super) fn resolve(given: &GivenPath, options: &Options) -> Result<Destination> {
    let place = given.connect()?;
    let path = place.as_path();
    check_spelling(&place)?;
    // Absolute, so that it stays the same if the working folder changes.
    let mut file = if place.is_local() { path::absolute(path)? } else { path.into() };
    let sharding = options.max_shard_bytes.is_some();
    // The path means what it would if the saves that started earlier had ended.
    let planned = queue::planned(&file);
    let is_named_by_folder = planned == Some(Planned::Folder)
        || path.to_string_lossy().ends_with(path::is_separator)
        || place.is_folder()
        || (sharding && path.extension().is_none() && planned.is_none() && place.kind().is_err());
    if is_named_by_folder {
        file.push("model.safetensors");
    }
    let mut index_name = None;
    if let Some(single) = Index::file_of(&file) {
        index_name = file.file_name().map(Into::into);
        file = single;
    }

    let (Some(folder), Some(name)) = (file.parent(), file.file_name()) else {
        bail!(InvalidInput, "the path names no file");
    };
    let format = format_of(&file)?;
    if matches!(format, Format::Npz | Format::Gguf) && (sharding || index_name.is_some()) {
        bail!(InvalidInput, "an .npz or .gguf file cannot be sharded; use .safetensors");
    }
    // A rename would put a file in place of a device or a pipe.
    if place.is_local() && place.with(&file).kind().is_ok_and(|kind| kind != Kind::File) {
        bail!(Io, "{} is not a regular file", file.display());
    }
    let Options { overwrite: may_replace, atomic, sync, .. } = *options;
    let target =
        Target { folder: folder.into(), name: name.into(), index_name, may_replace, atomic, sync };
    let (folder, ticket) = (place.with(folder), Ticket::take(&file)?);
    place.confirm(Ok(Destination { folder, target, format, is_named_by_folder, ticket }))
}

/// Refuses a path that would make a folder where the user meant none.
pub(super) fn check_spelling(place: &StorePath) -> Result<()> {
    let path = place.as_path();
    if place.is_local() && is_damaged_url(&path.to_string_lossy()) {
        bail!(
            InvalidInput,
            "this looks like a URL that was joined to a folder, or has lost a slash"
        );
    }
    if path.starts_with("~") && !Path::new("~").exists() {
        bail!(InvalidInput, "only a shell expands `~`; give the home folder's own path");
    }
    Ok(())
}

/// Whether `path` was like `s3://bucket/x`, before it was joined to a folder or lost a slash.
fn is_damaged_url(path: &str) -> bool {
    let mut colons = path.match_indices(":/").map(|(at, _)| path.split_at(at));
    colons.any(|(before, after)| {
        let scheme = before.rsplit(['/', '\\', ':']).next().unwrap_or_default();
        is_scheme(scheme) && (scheme == before || after.starts_with("://"))
    })
}

fn is_of_another_format(extension: &str) -> bool {
    let mut others = OTHER_EXTENSIONS.iter().flat_map(|group| group.split(' '));
    others.any(|other| other == extension)
}

pub(super) fn format_of(file: &Path) -> Result<Format> {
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
