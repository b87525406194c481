//! Between tokens and vectors.

use anyhow::{Result, ensure};
use paramtree::ndarray::{Array1, Array2, ArrayView1, Ix2};
use paramtree::{DeviceResident, Param};

/// A table with a row for each token or position.
#[derive(DeviceResident, Clone, Debug)]
pub struct Embedding {
    weight: Param<f32, Ix2>,
}

impl Embedding {
    /// One with a shape and no memory yet.
    pub fn lazy(rows: usize, width: usize) -> Self {
        Self { weight: Param::lazy((rows, width)) }
    }

    /// How many tokens or positions it has.
    pub fn rows(&self) -> usize {
        self.weight.shape()[0]
    }

    /// The rows at `indices`.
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
