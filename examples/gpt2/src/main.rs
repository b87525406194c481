//! Loads GPT-2 into derived structs and prints its greedy continuation of a prompt.
//!
//! ```text
//! cargo run --release -p gpt2 -- --model distilbert/distilgpt2 --prompt "Rust is" --tokens 12
//! ```

mod model;
#[cfg(test)]
mod reference;

use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use decoder::{Decoder, Pretrained};
use paramtree::{ByteSize, Device, DeviceResident, get_device};

use model::{Config, Gpt2};

/// Prints GPT-2's greedy continuation of a prompt.
#[derive(Parser)]
struct Options {
    /// A name on the Hugging Face Hub, or a model's folder
    #[arg(long, default_value = "distilbert/distilgpt2")]
    model: String,
    /// The text to continue
    #[arg(long)]
    prompt: String,
    /// How many tokens to add, at most
    #[arg(long, default_value_t = 12)]
    tokens: usize,
    /// Load onto this device first, such as cuda:0, and report the times
    #[arg(long, value_name = "SPEC")]
    device: Option<String>,
    /// Keep at most this much of the weights in memory, such as 220MB, and stream the rest
    #[arg(long, value_name = "SIZE", conflicts_with = "device")]
    max_memory: Option<ByteSize>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    // A missing GPU should be reported before a download, not after it.
    let device = options.device.as_deref().map(get_device).transpose()?;
    let pretrained = Pretrained::open(&options.model)?;

    let mut model = Gpt2::lazy(&pretrained.config)?;
    match (device, options.max_memory) {
        (Some(device), _) => load_through(device, &mut model, &pretrained)?,
        (_, Some(size)) => eprintln!("{}\n", model.load_within(size.bytes(), &pretrained.weights)?),
        _ => model.load_pretrained(&pretrained.weights)?,
    }

    model.print_continuation(&pretrained.tokenizer, &options.prompt, options.tokens)
}

/// Loads from the file straight to `device`, then moves to the CPU, where ndarray computes.
fn load_through(device: Device, model: &mut Gpt2, pretrained: &Pretrained<Config>) -> Result<()> {
    model.to_device(device)?; // A lazy model has no bytes to copy: this only says where they will go.

    let start = Instant::now();
    model.load_pretrained(&pretrained.weights)?;
    let megabytes = device.allocated_bytes() / 1_000_000;
    eprintln!("Loaded {megabytes} MB onto {device} in {:.1?}", start.elapsed());

    let start = Instant::now();
    model.to_cpu()?;
    eprintln!("Moved to {} in {:.1?}", model.device(), start.elapsed());
    Ok(())
}
