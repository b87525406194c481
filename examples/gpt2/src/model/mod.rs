//! GPT-2 as plain structs. The path to a field is its key in the checkpoint, such as
//! `h.0.attn.c_attn.weight`, so there is no loading code to write for each layer.

mod attention;
mod config;
mod layers;

use anyhow::{Context, Result, ensure};
use decoder::{Cache, Decoder, Embedding, History};
use paramtree::ndarray::{Array1, Array2};
use paramtree::{Checkpoint, Device, DeviceResident, Load, Location, Placement, Planner, Prefetch};

use attention::Attention;
pub use config::Config;
use layers::{LayerNorm, Mlp};

/// The head has no matrix of its own: `lm_head` is another name for the table of tokens.
#[derive(DeviceResident)]
#[resident(tie("lm_head", "wte"))]
pub struct Gpt2 {
    #[resident(rename = "wte")]
    tokens: Embedding,
    #[resident(rename = "wpe")]
    positions: Embedding,
    #[resident(rename = "h")]
    blocks: Vec<Block>,
    ln_f: LayerNorm,
    /// A plain setting, which a load never changes.
    end_of_text: Option<u32>,
    /// Fetches the blocks that were left on disk, if any were.
    #[resident(skip)]
    prefetch: Option<Prefetch>,
}

#[derive(DeviceResident, Clone)]
#[resident(unsplit)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
}

impl Gpt2 {
    /// A model with shapes and no memory yet.
    pub fn lazy(config: &Config) -> Result<Self> {
        config.check()?;
        Ok(Self {
            tokens: Embedding::lazy(config.vocab_size, config.n_embd),
            positions: Embedding::lazy(config.n_positions, config.n_embd),
            blocks: (0..config.n_layer).map(|_| Block::lazy(config)).collect(),
            ln_f: LayerNorm::lazy(config),
            end_of_text: config.eos_token_id,
            prefetch: None,
        })
    }

    /// Fills the model, on whichever device it is.
    pub fn load_pretrained(&mut self, weights: &Checkpoint) -> Result<()> {
        let load = Load::new(weights)
            // Some checkpoints have this prefix and some do not.
            .strip_prefix("transformer.")
            // Older ones store the causal mask, which `Attention` does not need.
            .ignore("h.*.attn.bias")
            .ignore("h.*.attn.masked_bias");
        self.load(load)?;
        Ok(())
    }

    /// Loads what fits in `bytes` of host memory. The other blocks are read again for each token.
    pub fn load_within(&mut self, bytes: u64, weights: &Checkpoint) -> Result<Placement> {
        // One streamed block is in use while the next is read.
        let planner = Planner::new(&[(Device::CPU, bytes)]).allow_disk().keep_room_for(2);
        let too_little = "--max-memory must hold the embeddings and two blocks";
        let planned = planner.fit(self).context(too_little)?;
        let stays = |path| planned.locate(path) != Some(Location::Disk);
        ensure!(["wte", "wpe", "ln_f"].into_iter().all(stays), too_little);

        Device::CPU.set_memory_limit(Some(bytes));
        self.place(&planned)?.load_pretrained(weights)?;
        self.prefetch = Some(Prefetch::new(Device::CPU)?);
        Ok(planned)
    }
}

impl Decoder for Gpt2 {
    fn context(&self) -> usize {
        self.positions.rows()
    }

    fn ends_text(&self, token: u32) -> bool {
        Some(token) == self.end_of_text
    }

    fn forward(&self, tokens: &[u32], history: &mut History) -> Result<Array1<f32>> {
        let positions = history.len..history.len + tokens.len();
        let caches = history.caches(self.blocks.len());
        let mut x = self.tokens.look_up(tokens.iter().map(|&token| token as usize))?;
        x += &self.positions.look_up(positions)?;
        if let Some(prefetch) = &self.prefetch {
            for (block, cache) in prefetch.layers(&self.blocks)?.zip(caches) {
                x = block?.forward(x, cache)?;
            }
        } else {
            for (block, cache) in self.blocks.iter().zip(caches) {
                x = block.forward(x, cache)?;
            }
        }
        self.tokens.score(self.ln_f.forward(&x)?.row(tokens.len() - 1))
    }
}

impl Block {
    fn lazy(config: &Config) -> Self {
        Self {
            ln_1: LayerNorm::lazy(config),
            attn: Attention::lazy(config),
            ln_2: LayerNorm::lazy(config),
            mlp: Mlp::lazy(config),
        }
    }

    fn forward(&self, mut x: Array2<f32>, cache: &mut Cache) -> Result<Array2<f32>> {
        x += &self.attn.forward(&self.ln_1.forward(&x)?, cache)?;
        x += &self.mlp.forward(&self.ln_2.forward(&x)?)?;
        Ok(x)
    }
}
