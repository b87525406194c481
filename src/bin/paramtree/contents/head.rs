//! The head that transformers ties to the embedding, and so leaves out of the file.

use paramtree::Result;
use serde_json::Value;

use super::Contents;

const EMBEDDINGS: [&str; 5] = ["embed_tokens", "word_embeddings", "embed_in", "wte", "shared"];

impl Contents {
    /// Adds the head as an alias, if `config.json` describes a language model that has a tied one.
    pub fn tie_head(&mut self) -> Result<()> {
        let config = self.checkpoint.read_file("config.json").unwrap_or_default();
        let config = String::from_utf8_lossy(&config);
        let config: Value =
            serde_json::from_str(config.trim_start_matches('\u{feff}')).unwrap_or_default();
        let is_embedding = |key: &&str| {
            let name = key.strip_suffix(".weight").and_then(|layer| layer.rsplit('.').next());
            name.is_some_and(|name| EMBEDDINGS.contains(&name))
        };
        let embedding = self.dict.keys().filter(is_embedding).min_by_key(|key| key.len());
        let Some(embedding) = embedding.map(str::to_owned) else { return Ok(()) };

        let head = head_of(&config).and_then(|head| self.load.key_for(head));
        let mut aliases = Vec::from_iter(head.map(String::from));
        // Both halves of T5, BART and their kind have a name for it too.
        if let Some(outer) = embedding.strip_suffix("shared.weight") {
            let halves = ["encoder.", "decoder."].map(|half| format!("{outer}{half}"));
            let is_there = |half: &&String| self.dict.keys().any(|key| key.starts_with(*half));
            let halves =
                halves.iter().filter(is_there).filter(|_| config["model_type"].is_string());
            aliases.extend(halves.map(|half| format!("{half}embed_tokens.weight")));
        }
        aliases.retain(|alias| !self.dict.contains_key(alias));
        aliases.into_iter().try_for_each(|alias| self.dict.tie(alias, &embedding))
    }
}

fn head_of(config: &Value) -> Option<&'static str> {
    let stated = [&config["tie_word_embeddings"], &config["text_config"]["tie_word_embeddings"]];
    let architecture = config["architectures"][0].as_str()?;
    let generates = ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];
    if stated.iter().any(|it| **it == false)
        || !generates.iter().any(|it| architecture.ends_with(it))
    {
        return None;
    }
    Some(match config["model_type"].as_str() {
        Some("whisper") => "proj_out.weight",
        Some("gpt_neox") => "embed_out.weight",
        _ => "lm_head.weight",
    })
}
