//! The layers that treat each token on its own. `view()` lends a parameter to plain ndarray code.

use std::f32::consts::FRAC_2_PI;

use anyhow::Result;
use paramtree::ndarray::{Array2, Ix1, Ix2};
use paramtree::{DeviceResident, Param};

use super::Config;

#[derive(DeviceResident, Clone)]
pub struct Linear {
    /// Inputs by outputs: GPT-2 stores the transpose of what `torch.nn.Linear` does.
    weight: Param<f32, Ix2>,
    bias: Param<f32, Ix1>,
}

impl Linear {
    pub fn lazy(inputs: usize, outputs: usize) -> Self {
        Self { weight: Param::lazy((inputs, outputs)), bias: Param::lazy(outputs) }
    }

    pub fn forward(&self, x: &Array2<f32>) -> Result<Array2<f32>> {
        Ok(x.dot(&self.weight.view()?) + self.bias.view()?)
    }
}

#[derive(DeviceResident, Clone)]
pub struct LayerNorm {
    weight: Param<f32, Ix1>,
    bias: Param<f32, Ix1>,
    epsilon: f32,
}

impl LayerNorm {
    pub fn lazy(config: &Config) -> Self {
        Self {
            weight: Param::lazy(config.n_embd),
            bias: Param::lazy(config.n_embd),
            epsilon: config.layer_norm_epsilon,
        }
    }

    pub fn forward(&self, x: &Array2<f32>) -> Result<Array2<f32>> {
        let mut normal = x.clone();
        for mut row in normal.rows_mut() {
            let width = row.len() as f32;
            row -= row.sum() / width;
            row /= (row.dot(&row) / width + self.epsilon).sqrt();
        }
        Ok(normal * self.weight.view()? + self.bias.view()?)
    }
}

#[derive(DeviceResident, Clone)]
pub struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
}

impl Mlp {
    pub fn lazy(config: &Config) -> Self {
        let (width, inner) = (config.n_embd, config.n_inner.unwrap_or(4 * config.n_embd));
        Self { c_fc: Linear::lazy(width, inner), c_proj: Linear::lazy(inner, width) }
    }

    pub fn forward(&self, x: &Array2<f32>) -> Result<Array2<f32>> {
        self.c_proj.forward(&self.c_fc.forward(x)?.mapv_into(gelu))
    }
}

/// The tanh approximation, which GPT-2 was trained with.
fn gelu(x: f32) -> f32 {
    0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}
