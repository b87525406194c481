//! Finds a pretrained model's files, in a folder or on the Hugging Face Hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use hf_hub::{HFClientSync, split_id};
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

/// A model's files.
#[derive(Debug)]
pub struct Pretrained<Config> {
    /// What `config.json` says.
    pub config: Config,
    /// What `tokenizer.json` says.
    pub tokenizer: Tokenizer,
    /// A checkpoint, or a folder that holds one in any format that paramtree reads.
    pub weights: PathBuf,
}

impl<Config: DeserializeOwned> Pretrained<Config> {
    /// Opens the folder `model`, or else downloads the model of that name into the Hub's cache.
    pub fn open(model: &str) -> Result<Self> {
        let folder = Path::new(model);
        if folder.is_dir() {
            let config = read_config(&folder.join("config.json"))?;
            let tokenizer = read_tokenizer(&folder.join("tokenizer.json"))?;
            return Ok(Self { config, tokenizer, weights: folder.into() });
        }

        ensure!(
            is_hub_name(model),
            "{model:?} is neither a folder nor a Hub name such as distilbert/distilgpt2"
        );
        let (owner, name) = split_id(model);
        let repository = HFClientSync::new()?.model(owner, name);
        let download = |file: &str| {
            let path = repository.download_file().filename(file).send();
            path.with_context(|| {
                format!("no folder is named {model:?}, and the Hub gave no {file}")
            })
        };
        Ok(Self {
            config: read_config(&download("config.json")?)?,
            tokenizer: read_tokenizer(&download("tokenizer.json")?)?,
            weights: download("model.safetensors")?,
        })
    }
}

fn is_hub_name(model: &str) -> bool {
    model.split('/').count() <= 2
        && model.split('/').all(|part| part.starts_with(char::is_alphanumeric))
        && !Path::new(model).exists()
}

fn read_config<Config: DeserializeOwned>(path: &Path) -> Result<Config> {
    let json = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_slice(&json)
        .with_context(|| format!("{} is of another kind of model", path.display()))
}

fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let tokenizer = Tokenizer::from_file(path).map_err(Error::from_boxed);
    tokenizer.with_context(|| format!("cannot read {}", path.display()))
}
