//! What a path means to a save: the folder, the format, and the names of the files.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{self, Path, PathBuf};

use super::Options;
use super::queue::{self, Planned};
use crate::error::{Error, Result, bail};
use crate::format::{FOREIGN_EXTENSIONS, Format, Index};

/// The extensions of formats that cannot be written, besides [`FOREIGN_EXTENSIONS`]. Their tools
/// would find safetensors under such a name, and call it damaged.
const OTHER_EXTENSIONS: [&str; 4] = [
    // Other frameworks' weights and compiled models.
    "bpk caffemodel distcp engine eqx flax ggml keras llamafile mlmodel mlpackage mpk nemo ort ot \
     params pb pbtxt pdmodel pdopt pdparams pt2 pte ptl t7 tflite torchscript trt",
    // Serialised objects and arrays.
    "arrow bson cbor dill feather hdf jld2 joblib mat msgpack nc npy parquet pickle pkl rds zarr",
    // Archives.
    "7z bz2 gz lz4 tgz xz zip zst",
    // Text.
    "csv jsonl toml txt xml yaml yml",
];

/// The place of one checkpoint, which is either the file `name` or an index and its shards.
#[derive(Debug)]
pub(super) struct Target {
    pub folder: PathBuf,
    pub name: OsString,
    pub format: Format,
    /// The user gave the index's path, and will look for it there.
    pub named_by_index: bool,
    /// An earlier checkpoint may be replaced.
    pub may_replace: bool,
}

impl Target {
    pub fn resolve(path: &Path, options: &Options) -> Result<Self> {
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
            || path.is_dir()
            || path.to_string_lossy().ends_with(path::is_separator)
            || (sharding && path.extension().is_none() && planned.is_none() && !path.exists());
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
        if format == Format::Npz && (sharding || named_by_index) {
            bail!(InvalidInput, "an .npz file cannot be sharded; use .safetensors");
        }
        // A rename would put a file in place of a device or a pipe.
        if file.metadata().is_ok_and(|found| !found.is_file()) {
            bail!(Io, "{} is not a regular file", file.display());
        }
        let may_replace = options.overwrite;
        Ok(Self { folder: folder.into(), name: name.into(), format, named_by_index, may_replace })
    }

    /// Makes the folder and its missing parents. Returns the folders that gained an entry.
    pub fn create_folder(&self) -> Result<Vec<&Path>> {
        let missing = self.folder.ancestors().take_while(|folder| !folder.is_dir());
        let changed: Vec<_> = missing.filter_map(Path::parent).collect();
        if !changed.is_empty() {
            std::fs::create_dir_all(&self.folder).map_err(|error| {
                // To a caller, `AlreadyExists` means that a checkpoint is there.
                let in_the_way = error.kind() == io::ErrorKind::AlreadyExists;
                let error = if in_the_way { io::ErrorKind::NotADirectory.into() } else { error };
                Error::from(error).context(format_args!("cannot create {}", self.folder.display()))
            })?;
        }
        Ok(changed)
    }

    pub fn file(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    pub fn index(&self) -> PathBuf {
        Index::beside(&self.file())
    }

    /// Hugging Face's names for `count` shards, with `suffix` before the extension.
    pub fn shard_names(&self, count: usize, suffix: &str) -> Vec<String> {
        let (stem, extension) = split(&self.name);
        (1..=count).map(|n| format!("{stem}-{n:05}-of-{count:05}{suffix}{extension}")).collect()
    }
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

/// Whether `shard` is named as a shard of the checkpoint called `name`.
///
/// An index may list any file, such as weights that several models share. Only these are its own.
pub(super) fn is_shard_of(shard: &str, name: &OsStr) -> bool {
    let (stem, extension) = split(name);
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|c| c.is_ascii_digit());
    let middle = shard.strip_prefix(&stem).and_then(|rest| rest.strip_suffix(&extension));
    match middle.map(|middle| middle.split('-').collect::<Vec<_>>()).as_deref() {
        Some(["", n, "of", count] | ["", n, "of", count, _]) => {
            is_number(n) && is_number(count) && !shard.contains(path::is_separator)
        }
        _ => false,
    }
}

/// Splits a name before the dot of its extension. Shards are named in JSON, so a byte that is not
/// UTF-8 is spelt as `%E8`. So is a backslash, which in an index could lead to another folder.
fn split(name: &OsStr) -> (String, String) {
    let mut stem = String::new();
    for chunk in name.as_encoded_bytes().utf8_chunks() {
        stem += &chunk.valid().replace('\\', "%5C");
        stem.extend(chunk.invalid().iter().map(|byte| format!("%{byte:02X}")));
    }
    let extension = stem.split_off(stem.rfind('.').unwrap_or(stem.len()));
    (stem, extension)
}

fn is_of_another_format(extension: &str) -> bool {
    let mut others = OTHER_EXTENSIONS.iter().flat_map(|group| group.split(' '));
    FOREIGN_EXTENSIONS.contains(&extension) || others.any(|other| other == extension)
}

fn format_of(file: &Path) -> Result<Format> {
    let extension = file.extension().unwrap_or_default().to_string_lossy();
    Ok(match extension.to_ascii_lowercase().as_str() {
        "pt" | "pth" | "bin" | "ckpt" | "tar" => Format::Torch,
        "npz" => Format::Npz,
        other if is_of_another_format(other) => {
            bail!(Format, ".{extension} files cannot be written; use .safetensors, .pt or .npz")
        }
        "json" => bail!(InvalidInput, "a .json path must be an index, named `FILE.index.json`"),
        "safetensors" | "" => Format::Safetensors,
        // `model.pt.tmp` is about to be renamed.
        _ => format_of(&file.with_extension("")).unwrap_or(Format::Safetensors),
    })
}
