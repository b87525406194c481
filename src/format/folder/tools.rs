//! Which weights transformers, diffusers and PEFT load from a folder.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;

use super::{file_or_index, is_present, name_of};
use crate::error::{Result, bail, err};
use crate::limits;
use crate::store::index::{check_relative, without_bom};
use crate::store::{self, Index, Input, Kind};

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Transformers,
    Diffusers,
    Peft,
}

impl Tool {
    /// The stem and the extension of each name that it saves under, the preferred one first.
    fn files(self) -> [(&'static str, &'static str); 2] {
        let stems = match self {
            Self::Transformers => ["model", "pytorch_model"],
            Self::Diffusers => ["diffusion_pytorch_model"; 2],
            Self::Peft => ["adapter_model"; 2],
        };
        [(stems[0], "safetensors"), (stems[1], "bin")]
    }

    /// The files and indexes that it looks for, in order. A variant is the `fp16` of
    /// `model.fp16.safetensors`.
    fn names(self, variant: Option<&str>) -> Vec<String> {
        let forms = |(stem, extension): (&str, &str)| {
            let dotted = variant.map(|variant| format!(".{variant}")).unwrap_or_default();
            let file = format!("{stem}{dotted}.{extension}");
            let mut forms = vec![file.clone(), format!("{file}.index.json")];
            forms.extend(variant.map(|_| format!("{stem}.{extension}.index{dotted}.json")));
            // diffusers leaves the single file behind when it saves shards, and loads the shards.
            if self == Self::Diffusers {
                forms.reverse();
            }
            forms
        };
        self.files().into_iter().flat_map(forms).collect()
    }

    /// The tool that looks for a file or an index called `name`, and the variant in the name.
    fn of(name: &str) -> Option<(Self, Option<&str>)> {
        let mut parts = name.split('.');
        let stem = parts.next()?;
        let variant = parts.find(|it| !["safetensors", "bin", "index", "json"].contains(it));
        let mut tools = [Self::Transformers, Self::Diffusers, Self::Peft].into_iter();
        let tool = tools.find(|tool| tool.files().iter().any(|&(own, _)| own == stem))?;
        tool.names(variant).iter().any(|it| it == name).then_some((tool, variant))
    }
}

/// What a folder's `config.json` says about its weights.
#[derive(Default, Deserialize)]
struct Config {
    transformers_weights: Option<String>,
    #[serde(default)]
    tie_word_embeddings: serde_json::Value,
    /// Where a model of text and images keeps its language model's options.
    #[serde(default)]
    text_config: serde_json::Value,
    #[serde(default)]
    quantization_config: serde_json::Value,
    /// Its name in the first releases of compressed-tensors.
    #[serde(default)]
    compression_config: serde_json::Value,
    #[serde(rename = "_diffusers_version")]
    diffusers_version: Option<String>,
}

impl Config {
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        if store::kind(&path) != Some(Kind::File) {
            return Ok(Self::default());
        }
        let input = Input::open(&path)?;
        if input.len() > limits::HEADER_BYTES {
            bail!(Limit, "`config.json` may have at most {} bytes", limits::HEADER_BYTES);
        }
        let bytes = input.read_up_to(0, input.len())?;
        let text = String::from_utf8_lossy(without_bom(&bytes));
        // Python writes `NaN` and `Infinity`, which JSON lacks.
        let finite = || text.replace("NaN", "0").replace("Infinity", "0");
        match serde_json::from_str(&text).or_else(|_| serde_json::from_str(&finite())) {
            Ok(config) => Ok(config),
            Err(error) if text.contains("\"transformers_weights\"") => {
                Err(err!(Format, "cannot read `transformers_weights` in `config.json`: {error}"))
            }
            // Any program may keep a file of this name.
            Err(_) => Ok(Self::default()),
        }
    }

    /// The file or index that `transformers_weights` names. A save may have changed its form.
    fn named_weights(&self, folder: &Path) -> Result<Option<PathBuf>> {
        let Some(name) = &self.transformers_weights else { return Ok(None) };
        let name = name.strip_prefix("./").unwrap_or(name);
        check_relative(&folder.join("config.json"), name)
            .map_err(|error| error.context("`transformers_weights` in `config.json`"))?;
        let single = name.strip_suffix(".index.json").map(|file| folder.join(file));
        let named = file_or_index(&folder.join(name));
        Ok(Some(single.filter(|file| !is_present(&named) && is_present(file)).unwrap_or(named)))
    }

    /// The names of a whole model, in the order in which they are tried.
    fn model_names(&self) -> Vec<String> {
        let mut tools = [Tool::Transformers, Tool::Diffusers];
        if self.diffusers_version.is_some() {
            tools.reverse();
        }
        tools.into_iter().flat_map(|tool| tool.names(None)).collect()
    }
}

fn first_present(folder: &Path, names: impl IntoIterator<Item = String>) -> Option<PathBuf> {
    names.into_iter().map(|name| folder.join(name)).find(|path| is_present(path))
}

/// What a tool would load from `folder` if it were given no options.
pub(super) fn weights(folder: &Path) -> Result<Option<PathBuf>> {
    let config = Config::read(folder)?;
    let names = config.model_names().into_iter().chain(Tool::Peft.names(None));
    Ok(config.named_weights(folder)?.or_else(|| first_present(folder, names)))
}

/// Whether transformers would leave the head of the model in `folder` untied.
pub(crate) fn denies_ties(folder: &Path) -> bool {
    Config::read(folder).is_ok_and(|config| {
        config.tie_word_embeddings == false || config.text_config["tie_word_embeddings"] == false
    })
}

/// How the model in `folder` is quantised, or null.
pub(in crate::format) fn quantization_config(folder: &Path) -> Result<serde_json::Value> {
    let Config { quantization_config, compression_config, text_config, .. } = Config::read(folder)?;
    let stated =
        [quantization_config, compression_config, text_config["quantization_config"].clone()];
    // NVIDIA's Model Optimizer has a file of its own.
    let beside = || {
        is_present(&folder.join("hf_quant_config.json"))
            .then(|| json!({"quant_method": "modelopt"}))
    };
    Ok(stated.into_iter().find(|config| !config.is_null()).or_else(beside).unwrap_or_default())
}

/// The one that a tool would load, if all of `names` are forms of one variant of its weights.
pub(super) fn only_variant(folder: &Path, names: &[String]) -> Option<PathBuf> {
    let (tool, variant) = Tool::of(names.first()?)?;
    let forms = tool.names(variant);
    names.iter().all(|name| forms.contains(name)).then(|| first_present(folder, forms))?
}

/// The other weights that a load of the folder would take, once a save has written `file` there,
/// whole or as shards. `file` is the single file's path in both cases.
///
/// Only a name that a tool looks for stands for the folder's model, so no other can be shadowed:
/// `step-200.safetensors` and `optimizer.pt` may lie beside anything. The folder is not listed.
/// `is_coming` tells whether an earlier save is about to write a file.
pub(crate) fn shadowing(file: &Path, is_coming: impl Fn(&Path) -> bool) -> Result<Option<PathBuf>> {
    let (folder, name) = (file.parent().unwrap_or(Path::new("")), name_of(file));
    // The save replaces both forms.
    let is_own = |path: &Path| path == file || path == Index::beside(file);
    let names = match Tool::of(&name) {
        None => return Ok(None),
        Some((Tool::Transformers | Tool::Diffusers, None)) => {
            let config = Config::read(folder)?;
            if let Some(named) = config.named_weights(folder)? {
                return Ok(Some(named).filter(|named| !is_own(named)));
            }
            config.model_names()
        }
        // An adapter or a variant is asked for as such, so only its own other forms can hide it.
        Some((tool, variant)) => tool.names(variant),
    };
    let mut preferred = names.iter().map(|name| folder.join(name)).take_while(|path| !is_own(path));
    Ok(preferred.find(|path| is_present(path) || is_coming(path)))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const DIFFUSERS: &str = "diffusion_pytorch_model.safetensors";

    /// The name of what would shadow `saved`, in a folder with `config` and these `others`.
    fn shadow(saved: &str, others: &[&str], config: &str) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        others.iter().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
        fs::write(folder.path().join("config.json"), config).unwrap();
        shadowing(&folder.path().join(saved), |_| false).unwrap().map(|path| name_of(&path))
    }

    #[test]
    fn a_save_is_shadowed_by_what_its_tool_prefers() {
        for (saved, other, config) in [
            ("pytorch_model.bin", "model.safetensors", "{}"),
            ("pytorch_model.bin", "model.safetensors.index.json", "{}"),
            ("adapter_model.bin", "adapter_model.safetensors", "{}"),
            ("pytorch_model.fp16.bin", "model.safetensors.index.fp16.json", "{}"),
            (DIFFUSERS, "model.safetensors", "{}"),
            ("model.safetensors", DIFFUSERS, r#"{"_diffusers_version": "0.43.0"}"#),
            ("model.safetensors", "a.safetensors", r#"{"transformers_weights": "a.safetensors"}"#),
        ] {
            assert_eq!(shadow(saved, &[other], config).as_deref(), Some(other), "{saved}");
        }
    }

    #[test]
    fn a_save_is_not_shadowed_by_what_it_replaces_outranks_or_accompanies() {
        let named = r#"{"transformers_weights": "model.safetensors.index.json"}"#;
        for (saved, other, config) in [
            ("model.safetensors", "model.safetensors", "{}"),
            ("model.safetensors", "model.safetensors.index.json", named),
            ("model.safetensors", "pytorch_model.bin", "not JSON"),
            (DIFFUSERS, "diffusion_pytorch_model.safetensors.index.json", "{}"),
            ("step-200.safetensors", "step-100.safetensors", "{}"),
            ("optimizer.pt", "model.safetensors", named),
            ("model.fp16.safetensors", "model.safetensors", "{}"),
            ("adapter_model.safetensors", "model.safetensors", "{}"),
        ] {
            assert_eq!(shadow(saved, &[other], config), None, "{saved} beside {other}");
        }
    }
}
