//! The ties that transformers makes by itself. It ignores the aliases in a safetensors file.

use super::config::Config;
use crate::catalog::Stored;
use crate::error::Result;
use crate::store::StorePath;

const EMBEDDINGS: [&str; 6] =
    ["embed_tokens", "word_embeddings", "embed_in", "embeddings", "wte", "shared"];
const HEADS: [&str; 5] = ["lm_head", "embed_out", "proj_out", "vocab_projector", "decoder"];

/// Whether `key` is the weight of a layer that has one of `names`.
fn is_weight_of(names: &[&str], key: &str) -> bool {
    let layer = key.strip_suffix(".weight").and_then(|layer| layer.rsplit('.').next());
    layer.is_some_and(|layer| names.contains(&layer))
}

/// The ties that a reader of a folder restores.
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
        Ok(match config.ties_embeddings() {
            Some(false) => Self::None,
            None if !config.model_type.is_string() => Self::All,
            _ => Self::Embeddings,
        })
    }

    /// Whether the aliases of `tensor` need no copies of their own.
    pub fn include(self, tensor: &Stored<'_>) -> bool {
        let is_usual = |key| is_weight_of(&EMBEDDINGS, key) || is_weight_of(&HEADS, key);
        match self {
            _ if tensor.aliases.is_empty() => true,
            Self::None => false,
            Self::Embeddings => {
                tensor.keys().all(is_usual) && tensor.keys().any(|key| is_weight_of(&HEADS, key))
            }
            Self::All => true,
        }
    }
}

/// Each tied name that the model in `folder` has and `keys` lack, with the key that is stored.
pub(crate) fn implied_ties(folder: &StorePath, keys: &[&str]) -> Result<Vec<(String, String)>> {
    let embeddings = keys.iter().filter(|key| is_weight_of(&EMBEDDINGS, key));
    let Some(&embedding) = embeddings.min_by_key(|key| key.len()) else { return Ok(Vec::new()) };
    let config = Config::read(folder)?;
    let has = |key: &str| keys.contains(&key);
    let mut ties = Vec::new();
    // BERT's and RoBERTa's heads have several layers, and keep the last one's bias under their own name.
    let layered = [("cls.predictions", "transform.dense"), ("lm_head", "dense")].into_iter().find(
        |(head, layer)| has(&format!("{head}.{layer}.weight")) && has(&format!("{head}.bias")),
    );
    match layered {
        _ if config.ties_embeddings() == Some(false) => {}
        Some((head, _)) if config.model_type.is_string() => {
            ties.push((format!("{head}.decoder.weight"), embedding.into()));
            ties.push((format!("{head}.decoder.bias"), format!("{head}.bias")));
        }
        _ if keys.iter().any(|key| is_weight_of(&HEADS, key)) => {}
        _ => ties.extend(plain_head(&config).map(|head| (head.into(), embedding.into()))),
    }
    // Both halves of T5, BART and their kind have a name for it too.
    if let Some(outer) = embedding.strip_suffix("shared.weight")
        && config.model_type.is_string()
    {
        let halves = ["encoder.", "decoder."].map(|half| format!("{outer}{half}"));
        let halves = halves.iter().filter(|half| keys.iter().any(|key| key.starts_with(*half)));
        ties.extend(halves.map(|half| (format!("{half}embed_tokens.weight"), embedding.into())));
    }
    ties.retain(|(alias, _)| !has(alias));
    Ok(ties)
}

fn plain_head(config: &Config) -> Option<&'static str> {
    const WITH_HEAD: [&str; 3] = ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];
    let architecture = config.architectures[0].as_str()?;
    let has_head = WITH_HEAD.iter().any(|ending| architecture.ends_with(ending));
    let head = match config.model_type.as_str() {
        Some("whisper") => "proj_out.weight",
        Some("gpt_neox") => "embed_out.weight",
        _ => "lm_head.weight",
    };
    has_head.then_some(head)
}
