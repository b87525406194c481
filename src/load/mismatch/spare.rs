//! Which of the keys that a model does not use it can do without.
//!
//! Nothing in a file says so, and a model that lacks a scale, an adapter or a layer loads cleanly
//! and gives wrong answers. So a key counts as needed unless its name is known to be spare.

use super::Key;
use crate::path::parent_and_name;

/// Constants that a model can compute, and counters that it never reads.
const SPARE_NAMES: [&str; 10] = [
    "attention_mask",
    "attn_mask",
    "causal_mask",
    "cos_cached",
    "inv_freq",
    "masked_bias",
    "num_batches_tracked",
    "position_ids",
    "sin_cached",
    "token_type_ids",
];

/// The state of a training run, and heads that only read what the rest of a model gives.
const SPARE_PARTS: [&str; 10] = [
    "classifier",
    "cls",
    "lr_scheduler",
    "lr_schedulers",
    "optimizer",
    "optimizer_states",
    "pooler",
    "rng",
    "rng_state",
    "scheduler",
];

/// Whether results are the same without `key`. `has_part` tells whether the model has a path.
pub(super) fn is_spare(key: &Key, has_part: impl Fn(&str) -> bool) -> bool {
    let (parent, name) = parent_and_name(&key.name);
    let in_attention = parent.ends_with("attn") || parent.ends_with("attention");
    // GPT-2 calls its causal mask `bias`.
    let is_square = key.shape.as_ref().is_some_and(|shape| shape.len() == 4);
    let mut end = 0;
    let in_spare_part = key.name.split('.').take(2).any(|segment| {
        end += segment.len() + 1;
        // Alone, `cls` is a vision transformer's class token.
        let is_token = segment == "cls" && end > key.name.len();
        SPARE_PARTS.contains(&segment) && !is_token && !has_part(&key.name[..end - 1])
    });
    SPARE_NAMES.contains(&name)
        || (in_attention && (name == "mask" || (name == "bias" && is_square)))
        || in_spare_part
}

/// What a needed key is for, if its name tells.
pub(super) fn purpose(key: &str) -> Option<&'static str> {
    let (_, name) = parent_and_name(key);
    let is_any = |names: &[&str]| names.contains(&name);
    if is_any(&["weight_g", "weight_v", "weight_orig", "weight_u", "weight_mask"])
        || key.contains("parametrizations.")
    {
        Some("is one of the parts from which PyTorch computes a weight")
    } else if is_any(&["qweight", "qzeros", "scales", "absmax", "zero_point", "SCB"])
        || ["_scale", "_scale_inv", "_scales", "_zero_point"].iter().any(|end| name.ends_with(end))
    {
        Some("belongs to a quantised weight, whose numbers are wrong without it")
    } else if key.contains("lora_") {
        Some("is an adapter, which changes the weight beside it")
    } else {
        None
    }
}
