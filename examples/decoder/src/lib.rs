//! What the `gpt2` and `llama` examples have in common: finding a model's files, attention, and
//! choosing one token after another.
//!
//! Activations are matrices with one row for each token.

mod attention;
mod embedding;
mod hub;
mod reference;

use anyhow::{Context, Error, Result, ensure};
use paramtree::ndarray::Array1;
pub use tokenizers::Tokenizer;

pub use self::attention::Cache;
pub use self::embedding::Embedding;
pub use self::hub::Pretrained;
pub use self::reference::check_against_reference;

/// What a model remembers of the tokens that it has read, so that it reads each only once.
#[derive(Debug, Default)]
pub struct History {
    /// How many there are.
    pub len: usize,
    caches: Vec<Cache>,
}

impl History {
    /// One for each of a model's `layers`.
    pub fn caches(&mut self, layers: usize) -> &mut [Cache] {
        self.caches.resize_with(layers, Cache::default);
        &mut self.caches
    }
}

/// A model that predicts the next token.
pub trait Decoder {
    /// The most tokens that it can read.
    fn context(&self) -> usize;

    /// Whether `token` ends a text.
    fn ends_text(&self, token: u32) -> bool;

    /// Reads `tokens`, of which there are some, after those in `history`. It returns the logits of
    /// the token to come next.
    fn forward(&self, tokens: &[u32], history: &mut History) -> Result<Array1<f32>>;

    /// Appends the likeliest token `count` times, or until the text ends, and returns those tokens.
    fn generate(&self, prompt: &[u32], count: usize) -> Result<Vec<u32>> {
        let context = self.context();
        ensure!(!prompt.is_empty(), "the prompt is empty");
        ensure!(
            prompt.len().saturating_add(count) <= context,
            "{} tokens of prompt and {count} more do not fit in the model's context of {context}",
            prompt.len(),
        );

        let (mut history, mut text) = (History::default(), prompt.to_vec());
        for _ in 0..count {
            let logits = self.forward(&text[history.len..], &mut history)?;
            history.len = text.len();
            let best = (0..).zip(logits).max_by(|(_, a), (_, b)| a.total_cmp(b));
            let (token, _) = best.context("the vocabulary is empty")?;
            if self.ends_text(token) {
                break;
            }
            text.push(token);
        }
        Ok(text.split_off(prompt.len()))
    }

    /// Prints the greedy continuation of `prompt`, of at most `count` tokens.
    fn print_continuation(&self, tokenizer: &Tokenizer, prompt: &str, count: usize) -> Result<()> {
        let tokens = tokenizer.encode(prompt, true).map_err(Error::from_boxed)?;
        let added = self.generate(tokens.get_ids(), count)?;
        let text = tokenizer.decode(&added, false).map_err(Error::from_boxed)?;
        // A terminal shows one text, and a pipe gets only the continuation.
        eprint!("{prompt}");
        println!("{text}");
        Ok(())
    }
}
