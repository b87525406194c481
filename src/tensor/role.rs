//! Telling a parameter from a buffer by its key, for tensors whose role nobody has declared.

use crate::dtype::DType;
use crate::path;

/// What a leaf is to its model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Role {
    /// A [`Param`](crate::Param).
    Parameter,
    /// A [`Tensor`](crate::Tensor) or an [`AnyTensor`](crate::AnyTensor).
    Buffer,
}

impl Role {
    /// The likely role of a stored tensor. No file format records it.
    ///
    /// A float is a parameter unless its key names optimizer state, a quantisation scale, a
    /// counter, a running statistic, a rotary table or a mask. A scalar is a parameter only under a
    /// name that is usually learned, such as `logit_scale`.
    ///
    /// ```
    /// use paramtree::{DType, Role};
    ///
    /// assert_eq!(Role::guess("h.0.mlp.weight", DType::F32, 2), Role::Parameter);
    /// assert_eq!(Role::guess("h.0.mlp.weight_scale_inv", DType::F32, 2), Role::Buffer);
    /// assert_eq!(Role::guess("optimizer.state.0.exp_avg", DType::F32, 2), Role::Buffer);
    /// ```
    pub fn guess(key: &str, dtype: DType, rank: usize) -> Self {
        let key = key.to_ascii_lowercase();
        let is_buffer = !dtype.is_real()
            || is_optimizer_state_or_scale(&key)
            || segments(&key).any(|segment| segment == "batch_stats")
            || is_buffer_name(last_name(&key), rank);
        if is_buffer { Self::Buffer } else { Self::Parameter }
    }
}

/// Whether `key` names what programs often hold as a `Param`, though no gradient reaches it.
pub(crate) fn is_optimizer_state_or_scale(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    // PyTorch's optimizers number their states, whatever they keep in them.
    let mut pairs = segments(&key).zip(segments(&key).skip(1));
    pairs.any(|(name, next)| name == "state" && path::index(next).is_some())
        || key.contains("fake_quant.")
        || segments(&key).any(is_of_optimizer)
        || is_quantisation_scale(last_name(&key))
}

/// TensorFlow joins segments with `/`, and ends a key with `:0`.
fn segments(key: &str) -> impl DoubleEndedIterator<Item = &str> {
    key.split(['.', '/', ':'])
}

/// The last segment that is not a number.
fn last_name(key: &str) -> &str {
    segments(key).rfind(|segment| !segment.bytes().all(|c| c.is_ascii_digit())).unwrap_or_default()
}

fn has_word(name: &str, words: &[&str]) -> bool {
    name.split('_').any(|word| words.contains(&word))
}

fn is_of_optimizer(segment: &str) -> bool {
    const WORDS: &[&str] = &[
        "adadelta",
        "adafactor",
        "adagrad",
        "adam",
        "adamw",
        "moment",
        "moments",
        "muon",
        "optim",
        "optimiser",
        "optimizer",
        "optimizers",
        "rmsprop",
        "scaler",
        "sgd",
    ];
    const NAMES: &[&str] = &[
        "acc_delta",
        "exp_inf",
        "grad_avg",
        "momentum",
        "momentum_buffer",
        "opt",
        "opt_state",
        "square_avg",
        "velocity",
    ];
    has_word(segment, WORDS) || NAMES.contains(&segment) || segment.contains("exp_avg")
}

fn is_quantisation_scale(name: &str) -> bool {
    const WORDS: &[&str] = &["absmax", "amax", "qzeros", "scales", "scb"];
    const ENDS: &[&str] = &["quant_map", "weight_offset", "zero_point"];
    // What stands beside `scale` in such names as `weight_scale_inv` and `k_scale`.
    const SCALED: &[&str] = &[
        "act",
        "activation",
        "fp8",
        "global",
        "input",
        "inv",
        "k",
        "kv",
        "output",
        "q",
        "quant",
        "v",
        "weight",
    ];
    has_word(name, WORDS)
        || ENDS.iter().any(|end| name.ends_with(end))
        || (has_word(name, &["scale"]) && has_word(name, SCALED))
}

fn is_buffer_name(name: &str, rank: usize) -> bool {
    const COUNTERS: &[&str] = &[
        "count",
        "epoch",
        "global_step",
        "iteration",
        "iterations",
        "num_batches_tracked",
        "num_steps",
        "num_updates",
        "step",
        "step_count",
        "steps",
        "train_step",
    ];
    // The last word of `inv_freq`, `running_var`, `attn_mask`, `cos_cached` and their kind.
    const LAST_WORDS: &[&str] = &[
        "buffer", "cache", "cached", "cos", "freq", "mask", "mean", "sin", "std", "var", "variance",
    ];
    const LEARNED_SCALARS: &[&str] =
        &["beta", "bias", "gain", "gamma", "gate", "logit", "temperature", "weight"];
    // Quantisers call their scales many things, and models learn only these.
    const LEARNED_SCALES: &[&str] = &["layer", "logit", "norm", "shift"];

    match (name, rank) {
        // GPT-2's causal mask, and what it fills the masked places with.
        ("bias", 4) | ("masked_bias", _) => true,
        // A diffusion model's schedule, in which `1 - alphas_cumprod` must not become 0.
        ("alphas" | "betas" | "sigmas" | "timesteps", 1) => true,
        _ if name.contains("cumprod") => true,
        // Flax's name for a norm's weight.
        ("scale", 1) => false,
        // The offsets of groups that MLX or GPTQ quantised.
        ("biases" | "zeros", 2..) => true,
        _ => {
            COUNTERS.contains(&name)
                || name.rsplit('_').next().is_some_and(|word| LAST_WORDS.contains(&word))
                || has_word(name, &["freqs", "moving", "running"])
                || name.contains("inv_freq")
                || (has_word(name, &["scale"]) && !has_word(name, LEARNED_SCALES))
                || (rank == 0 && !has_word(name, LEARNED_SCALARS))
        }
    }
}
