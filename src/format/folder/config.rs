//! What transformers' `config.json` says about the weights beside it.

use serde::Deserialize;
use serde_json::json;

use super::file_or_index;
use crate::catalog::Stored;
use crate::error::{Result, err};
use crate::store::StorePath;
use crate::store::index::{check_relative, without_bom};

#[derive(Default, Deserialize)]
pub(super) struct Config {
    #[serde(default)]
    model_type: serde_json::Value,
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
    pub diffusers_version: Option<String>,
}

impl Config {
    pub fn read(folder: &StorePath) -> Result<Self> {
        let path = folder.join("config.json");
        if !path.is_file() {
            return Ok(Self::default());
        }
        let bytes = path.read()?;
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
    pub fn named_weights(&self, folder: &StorePath) -> Result<Option<StorePath>> {
        let Some(name) = &self.transformers_weights else { return Ok(None) };
        let name = name.strip_prefix("./").unwrap_or(name);
        check_relative(&folder.join("config.json"), name)
            .map_err(|error| error.context("`transformers_weights` in `config.json`"))?;
        let single = name.strip_suffix(".index.json").map(|file| folder.join(file));
        let named = file_or_index(&folder.join(name));
        Ok(Some(single.filter(|file| !named.is_present() && file.is_present()).unwrap_or(named)))
    }
}

/// How the model in `folder` is quantised, or null.
pub(in crate::format) fn quantization_config(folder: &StorePath) -> Result<serde_json::Value> {
    let Config { quantization_config, compression_config, text_config, .. } = Config::read(folder)?;
    let stated =
        [quantization_config, compression_config, text_config["quantization_config"].clone()];
    // NVIDIA's Model Optimizer has a file of its own.
    let beside = || {
        folder
            .join("hf_quant_config.json")
            .is_present()
            .then(|| json!({"quant_method": "modelopt"}))
    };
    Ok(stated.into_iter().find(|config| !config.is_null()).or_else(beside).unwrap_or_default())
}

/// The ties that transformers restores by itself. It ignores the aliases in a safetensors file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DeclaredTies {
    None,
    /// Those of the word embeddings and the head.
    Embeddings,
    /// It is no model of transformers, so its reader is taken to know aliases.
    All,
}

impl DeclaredTies {
    pub fn of(folder: &StorePath) -> Result<Self> {
        let config = Config::read(folder)?;
        let stated = [&config.tie_word_embeddings, &config.text_config["tie_word_embeddings"]];
        Ok(if stated.iter().any(|it| **it == false) {
            Self::None
        } else if config.model_type.is_string() || stated.iter().any(|it| **it == true) {
            Self::Embeddings
        } else {
            Self::All
        })
    }

    /// Whether the aliases of `tensor` need no copies of their own.
    pub fn include(self, tensor: &Stored<'_>) -> bool {
        const EMBEDDINGS: [&str; 6] =
            ["embed_tokens", "word_embeddings", "embed_in", "embeddings", "wte", "shared"];
        const HEADS: [&str; 5] = ["lm_head", "embed_out", "proj_out", "vocab_projector", "decoder"];
        let is_one_of = |names: &[&str], key: &str| {
            key.strip_suffix(".weight")
                .and_then(|it| it.rsplit('.').next())
                .is_some_and(|it| names.contains(&it))
        };
        let is_usual = |key| is_one_of(&EMBEDDINGS, key) || is_one_of(&HEADS, key);
        match self {
            _ if tensor.aliases.is_empty() => true,
            Self::None => false,
            Self::Embeddings => {
                tensor.keys().all(is_usual) && tensor.keys().any(|key| is_one_of(&HEADS, key))
            }
            Self::All => true,
        }
    }
}
