//! The part of Hugging Face's `config.json` that shapes the model.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

#[derive(Default, Deserialize)]
pub struct Config {
    pub model_type: String,
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub rms_norm_eps: f32,
    pub hidden_act: Option<String>,
    pub rope_theta: Option<f32>,
    /// Newer configs have `rope_theta` in here.
    #[serde(default)]
    pub rope_parameters: Value,
    #[serde(default)]
    pub rope_scaling: Value,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    /// A number or a list of them.
    #[serde(default)]
    pub eos_token_id: Value,
    /// llama.cpp reorders the rows of the queries and keys, so that rotation pairs neighbours.
    #[serde(skip)]
    pub rotates_neighbours: bool,
}

impl Config {
    /// Refuses the variants whose weights would load, and then give wrong answers.
    pub fn check(&self) -> Result<()> {
        let Self { model_type, num_attention_heads: heads, .. } = self;
        ensure!(model_type == "llama", "this example computes llama, not {model_type:?}");
        ensure!(
            self.hidden_act.as_ref().is_none_or(|it| it == "silu"),
            "this example computes silu"
        );
        let rope = &self.rope_parameters["rope_type"];
        ensure!(
            self.rope_scaling.is_null() && (rope.is_null() || rope == "default"),
            "this example does not scale its rotary positions"
        );
        ensure!(
            *heads > 0
                && heads.is_multiple_of(self.key_heads())
                && self.head_width() > 0
                && self.head_width().is_multiple_of(2),
            "a width of {} cannot be split into {heads} heads that share {}",
            self.hidden_size,
            self.key_heads(),
        );
        Ok(())
    }

    pub fn key_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn rope_base(&self) -> f32 {
        let nested = self.rope_parameters["rope_theta"].as_f64().map(|base| base as f32);
        self.rope_theta.or(nested).unwrap_or(10_000.0)
    }

    pub fn end_tokens(&self) -> Vec<u32> {
        let one = std::slice::from_ref(&self.eos_token_id);
        let all = self.eos_token_id.as_array().map_or(one, Vec::as_slice);
        all.iter().filter_map(|token| token.as_u64()?.try_into().ok()).collect()
    }
}
