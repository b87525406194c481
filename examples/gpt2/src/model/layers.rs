//! The layers that treat each token on its own. `view()` lends a parameter to plain ndarray code.

use std::f32::consts::FRAC_2_PI;

use anyhow::{Result, ensure};
use paramtree::ndarray::{Array1, Array2, ArrayView1, Ix1, Ix2};
use paramtree::{DeviceResident, Param};

use super::Config;

/// A table with a row for each token or position.
#[derive(DeviceResident, Clone)]
pub struct Embedding {
    weight: Param<f32, Ix2>,
}

impl Embedding {
    pub fn lazy(rows: usize, width: usize) -> Self {
        Self { weight: Param::lazy((rows, width)) }
    }

    pub fn rows(&self) -> usize {
        self.weight.shape()[0]
    }

    pub fn look_up(&self, indices: impl Iterator<Item = usize>) -> Result<Array2<f32>> {
        let table = self.weight.view()?;
        let mut found = Array2::zeros((0, table.ncols()));
        for index in indices {
            ensure!(index < table.nrows(), "an embedding of {} rows has no {index}", table.nrows());
            found.push_row(table.row(index))?;
        }
        Ok(found)
    }

    /// How well `x` matches each row.
    pub fn score(&self, x: ArrayView1<f32>) -> Result<Array1<f32>> {
        Ok(self.weight.view()?.dot(&x))
    }
}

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
