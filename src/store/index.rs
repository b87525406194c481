//! A shard index: Hugging Face's JSON map from each key to the file that holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::{Quoted, Result, bail, err};
use crate::limits;
use crate::store::{Input, StorePath};

/// What Hugging Face's libraries call a model's weights, before the first dot.
const STEMS: [&str; 4] = ["model", "pytorch_model", "diffusion_pytorch_model", "adapter_model"];

fn name_parts(path: &Path) -> Vec<&str> {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default().split('.').collect()
}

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
        let [usual, _] = Self::names_for(path);
        usual
    }

    /// The names under which that index is looked for. They differ for a variant, such as
    /// `model.fp16.safetensors`: transformers calls its index `model.safetensors.index.fp16.json`.
    pub fn names_for(path: &Path) -> [PathBuf; 2] {
        let plain = path.with_added_extension("index.json");
        let usual = match name_parts(path)[..] {
            [stem, variant, extension @ ("safetensors" | "bin")] if STEMS.contains(&stem) => {
                path.with_file_name(format!("{stem}.{extension}.index.{variant}.json"))
            }
            _ => plain.clone(),
        };
        [usual, plain]
    }

    /// The single file that an index at `path` would stand for.
    pub fn file_of(path: &Path) -> Option<PathBuf> {
        let file = match name_parts(path)[..] {
            [stem, extension, "index", variant, "json"] => {
                path.with_file_name(format!("{stem}.{variant}.{extension}"))
            }
            _ => path.with_extension("").with_extension(""),
        };
        Self::names_for(&file).iter().any(|name| name == path).then_some(file)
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
pub(crate) fn check_relative(beside: &StorePath, name: &str) -> Result<()> {
    check_plain(name)?;
    let folders = name.match_indices('/').map(|(slash, _)| beside.sibling(&name[..slash]));
    if folders.take_while(StorePath::is_present).any(|it| it.is_link()) {
        bail!(Format, "{} passes through a link, and could lie outside the folder", Quoted(name));
    }
    Ok(())
}

pub(super) fn check_plain(name: &str) -> Result<()> {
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
