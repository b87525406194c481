//! Causal self-attention.

use anyhow::Result;
use decoder::Cache;
use paramtree::DeviceResident;
use paramtree::ndarray::{Array2, s};

use super::Config;
use super::layers::Linear;

#[derive(DeviceResident, Clone)]
pub struct Attention {
    /// Gives each token's query, key and value, side by side.
    c_attn: Linear,
    c_proj: Linear,
    width: usize,
    head_width: usize,
}

impl Attention {
    pub fn lazy(config: &Config) -> Self {
        let width = config.n_embd;
        Self {
            c_attn: Linear::lazy(width, 3 * width),
            c_proj: Linear::lazy(width, width),
            width,
            head_width: width / config.n_head,
        }
    }

    /// `x` holds only the new tokens, which follow those in `cache`.
    pub fn forward(&self, x: &Array2<f32>, cache: &mut Cache) -> Result<Array2<f32>> {
        let projected = self.c_attn.forward(x)?;
        let third =
            |index: usize| projected.slice(s![.., index * self.width..(index + 1) * self.width]);
        self.c_proj.forward(&cache.attend([0, 1, 2].map(third), self.head_width)?)
    }
}
