//! A GGUF file holds the config and the tokenizer as values, and has its own names for the weights.

use anyhow::{Context, Error, Result, ensure};
use decoder::Tokenizer;
use paramtree::{Checkpoint, Load, StateDict};
use serde::de::DeserializeOwned;
use serde_json::{Map, json};

use crate::config::Config;

const NAMES: [(&str, &str); 12] = [
    ("token_embd.*", "embed_tokens.*"),
    ("output_norm.*", "norm.*"),
    ("output.*", "lm_head.*"),
    ("blk.*.attn_norm.*", "layers.*.input_layernorm.*"),
    ("blk.*.attn_q.*", "layers.*.self_attn.q_proj.*"),
    ("blk.*.attn_k.*", "layers.*.self_attn.k_proj.*"),
    ("blk.*.attn_v.*", "layers.*.self_attn.v_proj.*"),
    ("blk.*.attn_output.*", "layers.*.self_attn.o_proj.*"),
    ("blk.*.ffn_norm.*", "layers.*.post_attention_layernorm.*"),
    ("blk.*.ffn_gate.*", "layers.*.mlp.gate_proj.*"),
    ("blk.*.ffn_up.*", "layers.*.mlp.up_proj.*"),
    ("blk.*.ffn_down.*", "layers.*.mlp.down_proj.*"),
];

pub fn load(file: &Checkpoint) -> Load {
    NAMES.into_iter().fold(Load::new(file), |load, (theirs, ours)| load.rename(theirs, ours))
}

fn value<T: DeserializeOwned>(file: &Checkpoint, key: &str) -> Result<T> {
    file.value(key)?.with_context(|| format!("the file has no `{key}`, as a Llama's GGUF would"))
}

pub fn config(file: &Checkpoint) -> Result<Config> {
    let scaling: Option<String> = file.value("llama.rope.scaling.type")?;
    Ok(Config {
        model_type: value(file, "general.architecture")?,
        vocab_size: value::<Vec<String>>(file, "tokenizer.ggml.tokens")?.len(),
        max_position_embeddings: value(file, "llama.context_length")?,
        hidden_size: value(file, "llama.embedding_length")?,
        intermediate_size: value(file, "llama.feed_forward_length")?,
        num_hidden_layers: value(file, "llama.block_count")?,
        num_attention_heads: value(file, "llama.attention.head_count")?,
        num_key_value_heads: file.value("llama.attention.head_count_kv")?,
        head_dim: file.value("llama.attention.key_length")?,
        rms_norm_eps: value(file, "llama.attention.layer_norm_rms_epsilon")?,
        rope_theta: file.value("llama.rope.freq_base")?,
        rope_scaling: scaling.filter(|kind| kind != "none").into(),
        tie_word_embeddings: !StateDict::scan(file)?.contains_key("output.weight"),
        eos_token_id: file.value::<u32>("tokenizer.ggml.eos_token_id")?.into(),
        rotates_neighbours: true,
        ..Config::default()
    })
}

/// The file names its way of splitting text. This knows SmolLM's and GPT-2's, which merge bytes.
pub fn tokenizer(file: &Checkpoint) -> Result<Tokenizer> {
    const CONTROL: i32 = 3;
    let splitting = file.value::<String>("tokenizer.ggml.pre")?.unwrap_or_default();
    ensure!(
        ["smollm", "gpt-2"].contains(&&*splitting),
        "this example builds the tokenizers \"smollm\" and \"gpt-2\", and the file has {splitting:?}"
    );
    let tokens: Vec<String> = value(file, "tokenizer.ggml.tokens")?;
    let kinds: Vec<i32> = value(file, "tokenizer.ggml.token_type")?;
    let controls = tokens.iter().zip(kinds).enumerate().filter(|(_, (_, kind))| *kind == CONTROL);
    let controls = controls.map(|(id, (token, _))| {
        json!({"id": id, "content": token, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let digits =
        (splitting == "smollm").then(|| json!({"type": "Digits", "individual_digits": true}));
    let description = json!({
        "added_tokens": controls.collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": Vec::from_iter(digits.iter().chain([&bytes]))},
        "decoder": bytes,
        "model": {
            "type": "BPE",
            "vocab": tokens.iter().enumerate().map(|(id, it)| (it.clone(), id.into())).collect::<Map<_, _>>(),
            "merges": value::<Vec<String>>(file, "tokenizer.ggml.merges")?,
        },
    });
    description.to_string().parse().map_err(Error::from_boxed)
}
