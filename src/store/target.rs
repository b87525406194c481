//! The names of the files of one checkpoint.

use std::ffi::{OsStr, OsString};
use std::path::{self, PathBuf};

use super::Index;

/// The place of one checkpoint, which is either the file `name` or an index and its shards.
#[derive(Debug, Default)]
pub(crate) struct Target {
    pub folder: PathBuf,
    pub name: OsString,
    /// The user gave the index's path, and will look for it there.
    pub index_name: Option<OsString>,
    /// An earlier checkpoint may be replaced.
    pub may_replace: bool,
    pub atomic: bool,
    pub sync: bool,
}

impl Target {
    pub fn file(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    pub fn index(&self) -> PathBuf {
        let named = self.index_name.as_ref().map(|name| self.folder.join(name));
        named.unwrap_or_else(|| Index::beside(&self.file()))
    }

    /// The other name that a variant's index may have.
    pub fn other_index(&self) -> Option<PathBuf> {
        Index::names_for(&self.file()).into_iter().find(|name| *name != self.index())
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
