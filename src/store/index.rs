//! A shard index: Hugging Face's JSON map from each key to the file that holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::{Quoted, Result, bail, err};
use crate::limits;
use crate::store::{self, Input};

/// An index whose every shard is named as a file in or below the index's own folder.
#[derive(Debug, Deserialize)]
pub(crate) struct Index {
    /// The name of each key's shard.
    pub weight_map: BTreeMap<String, String>,
    /// Left as text: parsed, arbitrary JSON can take a hundred times its length.
    metadata: Option<BTreeMap<String, Box<RawValue>>>,
}

impl Index {
    /// Where the index is for shards that were saved to `path`.
    pub fn beside(path: &Path) -> PathBuf {
        path.with_added_extension("index.json")
    }

    pub fn read(input: &Input) -> Result<Self> {
        Self::parse(input).map_err(|error| error.context(input))
    }

    fn parse(input: &Input) -> Result<Self> {
        if input.len() > limits::HEADER_BYTES {
            bail!(Limit, "a shard index may have at most {} bytes", limits::HEADER_BYTES);
        }
        let text = input.read_up_to(0, input.len())?;
        let mut index: Self = serde_json::from_slice(without_bom(&text)).map_err(|error| {
            let fault = if error.is_eof() { "truncated" } else { "not a shard index" };
            err!(Format, "this JSON is {fault}: {error}")
        })?;
        for name in index.weight_map.values_mut() {
            if name.starts_with("./") {
                name.drain(..2);
            }
            check_plain(name)?;
        }
        Ok(index)
    }

    /// The names of the shards, each once.
    pub fn shards(&self) -> BTreeSet<&str> {
        self.weight_map.values().map(String::as_str).collect()
    }

    /// The strings in the index's metadata. `huggingface_hub` keeps a set's aliases there.
    pub fn metadata(&self) -> impl Iterator<Item = (String, String)> {
        let fields = self.metadata.iter().flatten();
        fields.filter_map(|(name, value)| {
            Some((name.clone(), serde_json::from_str(value.get()).ok()?))
        })
    }
}

/// Refuses a `name` that could lead out of the folder of `beside`, the file that gives it.
pub(crate) fn check_relative(beside: &Path, name: &str) -> Result<()> {
    check_plain(name)?;
    let folders = name.match_indices('/').map(|(slash, _)| beside.with_file_name(&name[..slash]));
    if folders.take_while(|it| store::is_present(it)).any(|it| store::of(beside).is_link(&it)) {
        bail!(Format, "{} passes through a link, and could lie outside the folder", Quoted(name));
    }
    Ok(())
}

fn check_plain(name: &str) -> Result<()> {
    if !name.split('/').all(is_file_name) {
        let name = Quoted(name);
        bail!(Format, "{name} is not a plain relative path, and could lie outside the folder");
    }
    Ok(())
}

fn is_file_name(name: &str) -> bool {
    !name.contains(['\\', '\0'])
        && matches!(Path::new(name).components().next(), Some(Component::Normal(_)))
}

/// Editors on Windows put a byte-order mark before UTF-8 text.
pub(crate) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
