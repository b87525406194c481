//! The order of a model's layers, from the keys of its tensors.
//!
//! Files often have their keys sorted as text, which puts `h.10` before `h.2` and the embedding last.
//!
//! ```
//! let keys = ["h.10.weight", "h.2.weight", "wte.weight"];
//! assert_eq!(paramtree::layers::order(keys), [1, 0, 2]);
//! assert_eq!(paramtree::layers::guess_order(keys), [2, 1, 0]);
//! ```

use std::collections::HashMap;

use indexmap::IndexSet;

use super::{index, prefixes};

/// Names that come first among their siblings, in this order, after any embedding.
const EARLY: &[&str] = &[
    "weight",
    "gamma",
    "bias",
    "beta",
    "running_mean",
    "running_var",
    "stem",
    "conv1",
    "bn1",
    "encoder",
    "ln_1",
    "input_layernorm",
    "self",
    "self_attn",
    "q",
    "q_proj",
    "query",
    "k",
    "k_proj",
    "key",
    "v",
    "v_proj",
    "value",
    "o",
    "o_proj",
    "attn",
    "ln_2",
    "post_attention_layernorm",
];

/// Names that come last, in this order.
const LATE: &[&str] = &[
    "layer_norm",
    "layernorm",
    "ln_f",
    "final_layer_norm",
    "pooler",
    "cls",
    "classifier",
    "fc",
    "head",
    "lm_head",
    "embed_out",
];

/// The positions of `keys`, with numbered siblings by their numbers and all else as it comes.
/// [`Placement`](crate::Placement) plans in this order.
pub fn order<'a>(keys: impl IntoIterator<Item = &'a str>) -> Vec<usize> {
    // Siblings rank by when they were first met, and the numbered ones of a parent share a rank.
    let mut first_met = HashMap::new();
    sorted(keys.into_iter().map(|key| {
        let steps = prefixes(key).zip(prefixes(key).skip(1)).zip(key.split('.'));
        let rank = |((parent, node), name)| {
            let (number, next) = (index(name), first_met.len());
            let place = if number.is_some() { (parent, true) } else { (node, false) };
            (*first_met.entry(place).or_insert(next), number)
        };
        steps.map(rank).collect::<Vec<_>>()
    }))
}

/// Like [`order`], for keys whose own order means nothing: siblings go by their usual roles.
pub fn guess_order<'a>(keys: impl IntoIterator<Item = &'a str>) -> Vec<usize> {
    let keys = Vec::from_iter(keys);
    // A sort key takes far more memory than its name, so each distinct name gets only one.
    let mut names: IndexSet<_> = keys.iter().flat_map(|key| key.split('.')).collect();
    names.sort_by_cached_key(|name| sort_key(name));
    sorted(
        keys.iter().map(|key| Vec::from_iter(key.split('.').flat_map(|it| names.get_index_of(it)))),
    )
}

/// The positions of `ranks`, from the least to the greatest. Equal ones keep their order.
fn sorted(ranks: impl Iterator<Item = impl Ord>) -> Vec<usize> {
    let mut ranked: Vec<_> = ranks.zip(0..).collect();
    ranked.sort_unstable();
    ranked.into_iter().map(|(_, position)| position).collect()
}

/// Whether one segment of a key is a usual name for an embedding, such as `wte` or `embed_tokens`.
pub fn is_embedding(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    matches!(&*name, "wte" | "wpe" | "shared" | "emb")
        || name.ends_with("_emb")
        || (name.contains("embed") && name != "embed_out")
}

/// Sorts by role, and then by name, with each run of digits as a number.
fn sort_key(name: &str) -> impl Ord + use<> {
    let name = name.to_ascii_lowercase();
    let place = |names: &[&str]| names.iter().position(|known| *known == name);
    let role = match (place(EARLY), place(LATE)) {
        _ if name.is_empty() => (0, 0),
        _ if is_embedding(&name) => (1, 0),
        (Some(place), _) => (2, place),
        (None, None) => (3, 0),
        (None, Some(place)) => (4, place),
    };
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let runs = runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec()));
    (role, runs.collect::<Vec<_>>())
}
