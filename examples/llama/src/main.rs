//! Loads a Llama into derived structs and prints its greedy continuation of a prompt.
//!
//! ```text
//! cargo run --release -p llama -- --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Rust is" --tokens 12
//! ```
//!
//! The structs hold `f32`, so a quantised checkpoint is expanded while it is read.

mod config;
mod gguf;
mod model;

use std::path::Path;

use anyhow::Result;
use clap::Parser;
use decoder::{Decoder, Pretrained, Tokenizer};
use paramtree::{Checkpoint, DeviceResident, Load};

use model::Llama;

/// Prints a Llama's greedy continuation of a prompt.
#[derive(Parser)]
struct Options {
    /// A name on the Hugging Face Hub, a model's folder, or a GGUF file
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The text to continue
    #[arg(long)]
    prompt: String,
    /// How many tokens to add, at most
    #[arg(long, default_value_t = 12)]
    tokens: usize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let (model, tokenizer) = open(&options.model)?;
    model.print_continuation(&tokenizer, &options.prompt, options.tokens)
}

fn open(name: &str) -> Result<(Llama, Tokenizer)> {
    let (config, tokenizer, load) = if name.ends_with(".gguf") || Path::new(name).is_file() {
        let file = Checkpoint::open(name)?;
        (gguf::config(&file)?, gguf::tokenizer(&file)?, gguf::load(&file))
    } else {
        let Pretrained { config, tokenizer, weights } = Pretrained::open(name)?;
        (config, tokenizer, Load::new(weights).strip_prefix("model."))
    };
    let mut model = Llama::lazy(&config)?;
    model.load(load)?;
    Ok((model, tokenizer))
}

/// `.ci/steps/65-llama` runs these.
#[cfg(test)]
mod tests {
    use std::{env, fs};

    use decoder::check_against_reference;

    const NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

    #[test]
    #[ignore = "downloads 269 MB"]
    fn a_model_from_the_hub_matches_transformers() {
        let (model, tokenizer) = super::open(NAME).unwrap();
        check_against_reference(
            &model,
            &tokenizer,
            NAME,
            include_str!("../reference/smollm2.json"),
        );
    }

    #[test]
    #[ignore = "needs a GGUF file at $LLAMA_GGUF, and its record beside it"]
    fn a_quantised_file_matches_transformers_on_the_reference_expansion() {
        let file = env::var("LLAMA_GGUF").unwrap();
        let record = fs::read_to_string(format!("{file}.json")).unwrap();
        let (model, tokenizer) = super::open(&file).unwrap();
        check_against_reference(&model, &tokenizer, NAME, &record);
    }
}
