//! Opens a pretrained model, in a folder, on the Hugging Face Hub or in a bucket.

use std::path::Path;

use anyhow::{Context, Error, Result};
use paramtree::Checkpoint;
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

/// A model's files.
#[derive(Debug)]
pub struct Pretrained<Config> {
    /// What `config.json` says.
    pub config: Config,
    /// What `tokenizer.json` says.
    pub tokenizer: Tokenizer,
    /// Only its headers have been read so far.
    pub weights: Checkpoint,
}

impl<Config: DeserializeOwned> Pretrained<Config> {
    /// Opens a folder or a URL, or else the model of that name on the Hub.
    pub fn open(model: &str) -> Result<Self> {
        let is_path = Path::new(model).exists() || !model.starts_with(char::is_alphanumeric);
        let weights = match is_path || model.contains("://") {
            true => Checkpoint::open(model)?,
            false => Checkpoint::open(format!("hf://{model}"))?,
        };
        let config = serde_json::from_slice(&weights.read_file("config.json")?)
            .with_context(|| format!("{weights} is another kind of model"))?;
        let tokenizer = Tokenizer::from_bytes(weights.read_file("tokenizer.json")?)
            .map_err(Error::from_boxed)
            .with_context(|| format!("cannot read the tokenizer of {weights}"))?;
        Ok(Self { config, tokenizer, weights })
    }
}
