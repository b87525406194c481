//! What transformers' `config.json` says about the weights beside it.

use serde::Deserialize;
use serde_json::{Value, json};

use super::file_or_index;
use crate::error::{Result, err};
use crate::store::StorePath;
use crate::store::index::{check_relative, without_bom};

/// Python writes these words, which JSON lacks. The numbers stand in for them, inside strings too.
const NOT_FINITE: [(&str, &str); 2] =
    [("Infinity", "9223372036854775701"), ("NaN", "9223372036854775702")];

pub(super) fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    let text = String::from_utf8_lossy(without_bom(bytes)).into_owned();
    let masked =
        |text: String| NOT_FINITE.iter().fold(text, |it, (word, mask)| it.replace(word, mask));
    serde_json::from_str(&text).or_else(|_| serde_json::from_str(&masked(text)))
}

/// The text of a config that [`parse`] gave.
pub(super) fn print(config: &Value) -> String {
    NOT_FINITE.iter().fold(format!("{config:#}\n"), |text, (word, mask)| text.replace(mask, word))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    pub architectures: Value,
    pub model_type: Value,
    transformers_weights: Option<String>,
    tie_word_embeddings: Value,
    /// Where a model of text and images keeps its language model's options.
    text_config: Value,
    quantization_config: Value,
    /// Its name in the first releases of compressed-tensors.
    compression_config: Value,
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
        match parse(&bytes).and_then(Self::deserialize) {
            Ok(config) => Ok(config),
            Err(error) if String::from_utf8_lossy(&bytes).contains("\"transformers_weights\"") => {
                Err(err!(Format, "cannot read `transformers_weights` in `config.json`: {error}"))
            }
            // Any program may keep a file of this name.
            Err(_) => Ok(Self::default()),
        }
    }

    /// Whether the head is tied to the word embeddings, if the config says.
    pub fn ties_embeddings(&self) -> Option<bool> {
        let stated = [&self.tie_word_embeddings, &self.text_config["tie_word_embeddings"]];
        stated.into_iter().filter_map(Value::as_bool).min()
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
pub(in crate::format) fn quantization_config(folder: &StorePath) -> Result<Value> {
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
