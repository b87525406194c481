//! Packs a model, and then updates all of it with one ndarray call for each step.
//!
//! `cargo run --example flat_update`. On a GPU, `cuda_mut(&stream)` takes the place of `view_mut()`,
//! and one kernel that of `scaled_add`.

use paramtree::ndarray::{Array1, Array2, Ix1, Ix2, array};
use paramtree::{DeviceResident, Param, Result};

#[derive(DeviceResident)]
struct Linear {
    weight: Param<f32, Ix2>,
    bias: Param<f32, Ix1>,
}

impl Linear {
    /// Sets the gradients of half the mean squared error, and gives that error.
    fn backward(&mut self, x: &Array2<f32>, y: &Array2<f32>) -> Result<f32> {
        let errors = x.dot(&self.weight.view()?) + self.bias.view()? - y;
        let rows = x.nrows() as f32;
        self.weight.set_grad(x.t().dot(&errors) / rows)?;
        self.bias.set_grad(Array1::ones(x.nrows()).dot(&errors) / rows)?;
        Ok(errors.pow2().sum() / rows / 2.0)
    }
}

fn train() -> Result<f32> {
    let x = Array2::from_shape_fn((32, 3), |(row, column)| ((row * (column + 1)) as f32).sin());
    let y = x.dot(&array![[1.0, -2.0], [0.5, 0.0], [-1.0, 3.0]]) + array![0.25, -0.75];
    let mut model = Linear { weight: Param::zeros((3, 2))?, bias: Param::zeros(2)? };

    model.pack()?.for_each_flat(|flat| {
        flat.offsets().for_each(|(path, elements)| println!("{path} is at {elements:?}"));
        Ok(())
    })?;
    for _ in 0..200 {
        model.backward(&x, &y)?;
        model.for_each_flat(|mut flat| {
            let (mut values, grads) = flat.values_and_grads();
            values.view_mut::<f32>()?.scaled_add(-0.5, &grads.view()?);
            Ok(())
        })?;
    }
    model.backward(&x, &y)
}

fn main() -> Result<()> {
    println!("the loss ends at {:.1e}", train()?);
    Ok(())
}

#[test]
fn it_learns_the_line() {
    assert!(train().unwrap() < 1e-9);
}
