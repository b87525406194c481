//! What a path means to a save: the folder, the format, and the names of the files.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{self, Path, PathBuf};

use super::Options;
use crate::checkpoint::format::FOREIGN_EXTENSIONS;
use crate::checkpoint::format::index::Index;
use crate::error::{Result, bail};

/// A format that can be written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Safetensors,
    Torch,
    Npz,
}

/// The place of one checkpoint, which is either the file `name` or an index and its shards.
#[derive(Debug)]
pub(super) struct Target {
    pub folder: PathBuf,
    pub name: OsString,
    pub kind: Kind,
    /// The user gave the index's path, and will look for it there.
    pub named_by_index: bool,
    /// The user gave the folder's path.
    named_by_folder: bool,
}

impl Target {
    pub fn resolve(path: &Path, options: Options) -> Result<Self> {
        let sharding = options.max_shard_bytes.is_some();
        let named_by_folder = path.is_dir()
            || path.to_string_lossy().ends_with(path::is_separator)
            || (sharding && path.extension().is_none() && !path.exists());
        // Absolute, so that it stays the same if another thread changes the working folder.
        let mut file = path::absolute(path)?;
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
        let kind = Kind::of(&file)?;
        if kind == Kind::Npz && (sharding || named_by_index) {
            bail!(InvalidInput, "an .npz file cannot be sharded; use .safetensors");
        }
        // A rename would put a file in place of a device or a pipe.
        if file.metadata().is_ok_and(|found| !found.is_file()) {
            bail!(Io, "{} is not a regular file", file.display());
        }
        Ok(Self { folder: folder.into(), name: name.into(), kind, named_by_index, named_by_folder })
    }

    /// Makes a folder that the user named as such. A file's missing folder is more likely a slip.
    pub fn create_folder(&self) -> io::Result<()> {
        if self.named_by_folder { std::fs::create_dir_all(&self.folder) } else { Ok(()) }
    }

    /// Fails if a checkpoint is here, as one file or as shards.
    pub fn check_vacant(&self) -> io::Result<()> {
        let taken = [self.file(), self.index()].into_iter().find(|p| p.symlink_metadata().is_ok());
        taken.map_or(Ok(()), |path| {
            Err(io::Error::new(io::ErrorKind::AlreadyExists, format!("{} exists", path.display())))
        })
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
/// UTF-8 is spelt as `%E8`.
fn split(name: &OsStr) -> (String, String) {
    let mut stem = String::new();
    for chunk in name.as_encoded_bytes().utf8_chunks() {
        stem += chunk.valid();
        stem.extend(chunk.invalid().iter().map(|byte| format!("%{byte:02X}")));
    }
    let extension = stem.split_off(stem.rfind('.').unwrap_or(stem.len()));
    (stem, extension)
}

impl Kind {
    fn of(file: &Path) -> Result<Self> {
        let extension = file.extension().unwrap_or_default().to_string_lossy();
        Ok(match extension.to_ascii_lowercase().as_str() {
            "pt" | "pth" | "bin" | "ckpt" | "tar" => Self::Torch,
            "npz" => Self::Npz,
            other if other == "npy" || FOREIGN_EXTENSIONS.contains(&other) => {
                bail!(Format, ".{extension} files cannot be written; use .safetensors, .pt or .npz")
            }
            "json" => bail!(InvalidInput, "a .json path must be an index, named `FILE.index.json`"),
            _ => Self::Safetensors,
        })
    }
}
