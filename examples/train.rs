//! Trains with Adam, stops half way, and resumes from the checkpoint as a new process would.
//!
//! The model, the optimizer's state, a moving average and the step are one tree, so one `save` and
//! one `load` carry them all. The resumed run ends bit for bit where an uninterrupted one does.

use paramtree::ndarray::{Array1, Array2, Axis, Ix1, Ix2, Zip};
use paramtree::{DeviceResident, Error, Param, Result};

const INPUTS: usize = 2;
const HIDDEN: usize = 16;
const BATCH: usize = 32;
const STEPS: u32 = 400;

#[derive(DeviceResident, Default, Clone)]
struct Linear {
    weight: Param<f32, Ix2>,
    bias: Param<f32, Ix1>,
}

impl Linear {
    fn new(inputs: usize, outputs: usize, random: &mut Random) -> Self {
        let weight = random.matrix(outputs, inputs) / (inputs as f32).sqrt();
        Self { weight: weight.into(), bias: Array1::zeros(outputs).into() }
    }

    fn forward(&self, x: &Array2<f32>) -> Result<Array2<f32>> {
        Ok(x.dot(&self.weight.view()?.t()) + self.bias.view()?)
    }

    /// Sets the gradients, and returns that of the input.
    fn backward(&mut self, x: &Array2<f32>, grad: &Array2<f32>) -> Result<Array2<f32>> {
        self.weight.set_grad(grad.t().dot(x))?;
        self.bias.set_grad(grad.sum_axis(Axis(0)))?;
        Ok(grad.dot(&self.weight.view()?))
    }
}

#[derive(DeviceResident, Default, Clone)]
struct Net {
    hidden: Linear,
    output: Linear,
}

impl Net {
    /// Learns to multiply its two inputs. Sets the gradients, and returns the mean squared error.
    fn backward(&mut self, x: &Array2<f32>) -> Result<f32> {
        let hidden = self.hidden.forward(x)?.mapv(f32::tanh);
        let error = self.output.forward(&hidden)? - x.product_axis(Axis(1)).insert_axis(Axis(1));
        let grad = self.output.backward(&hidden, &(&error * 2.0 / x.nrows() as f32))?;
        self.hidden.backward(x, &(grad * (1.0 - hidden.pow2())))?;
        Ok(error.pow2().sum() / x.nrows() as f32)
    }
}

/// Its two moments are trees of the model's own type.
#[derive(DeviceResident, Default)]
struct Adam {
    mean: Net,
    variance: Net,
    #[resident(persistent)]
    step: u32,
}

impl Adam {
    const RATE: f32 = 0.02;
    const BETAS: (f32, f32) = (0.9, 0.999);

    fn new(model: &Net) -> Result<Self> {
        let mut zeros = model.deep_clone()?;
        zeros.for_each_leaf_mut(|_, mut leaf| leaf.view_mut().map(|mut view| view.fill(0_f32)))?;
        Ok(Self { mean: zeros.deep_clone()?, variance: zeros, step: 0 })
    }

    fn update(&mut self, model: &mut Net) -> Result<()> {
        self.step += 1;
        let (beta1, beta2) = Self::BETAS;
        for (moment, beta, power) in [(&mut self.mean, beta1, 1), (&mut self.variance, beta2, 2)] {
            moment.zip_leaves_mut(model, |_, mut moment, param| {
                let Some(grad) = param.grad() else { return Ok(()) };
                let blend = |m: &mut f32, g: &f32| *m = beta * *m + (1.0 - beta) * g.powi(power);
                moment.view_mut()?.zip_mut_with(&grad.view()?, blend);
                Ok(())
            })?;
        }

        let unbias = |beta: f32| 1.0 - beta.powf(self.step as f32);
        let rate = Self::RATE * unbias(beta2).sqrt() / unbias(beta1);
        let variances = self.variance.state_dict()?;
        model.zip_leaves_mut(&self.mean, |path, mut param, mean| {
            Zip::from(param.view_mut::<f32>()?)
                .and(mean.view::<f32>()?)
                .and(variances[path.as_str()].view::<f32>()?)
                .for_each(|p, m, v| *p -= rate * m / (v.sqrt() + 1e-8));
            Ok(())
        })
    }
}

/// Where the stream of training data stands.
#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Random(u64);

impl Random {
    /// Uniform between -1 and 1.
    fn matrix(&mut self, rows: usize, columns: usize) -> Array2<f32> {
        Array2::from_shape_simple_fn((rows, columns), || {
            self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (self.0 >> 40) as f32 / (1 << 23) as f32 - 1.0
        })
    }
}

/// `default()` is empty: its shapes and values all come from a checkpoint.
#[derive(DeviceResident, Default)]
struct Trainer {
    model: Net,
    average: Net,
    adam: Adam,
    #[resident(persistent)]
    data: Random,
}

impl Trainer {
    fn new() -> Result<Self> {
        let mut data = Random(7);
        let hidden = Linear::new(INPUTS, HIDDEN, &mut data);
        let model = Net { hidden, output: Linear::new(HIDDEN, 1, &mut data) };
        Ok(Self { average: model.deep_clone()?, adam: Adam::new(&model)?, model, data })
    }

    fn train_to(&mut self, step: u32) -> Result<()> {
        while self.adam.step < step {
            let loss = self.model.backward(&self.data.matrix(BATCH, INPUTS))?;
            self.adam.update(&mut self.model)?;
            self.average.zip_leaves_mut(&self.model, |_, mut average, param| {
                let blend = |a: &mut f32, p: &f32| *a = 0.95 * *a + 0.05 * p;
                average.view_mut()?.zip_mut_with(&param.view()?, blend);
                Ok(())
            })?;
            if self.adam.step == 1 || self.adam.step.is_multiple_of(100) {
                println!("  step {:3}  loss {loss:.6}", self.adam.step);
            }
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    println!("An uninterrupted run:");
    let mut whole = Trainer::new()?;
    whole.train_to(STEPS)?;

    println!("A run that stops half way:");
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("trainer.safetensors");
    let mut stopped = Trainer::new()?;
    stopped.train_to(STEPS / 2)?;
    stopped.save(&path)?;
    drop(stopped);

    let mut resumed = Trainer::default();
    println!("Resumed: {}", resumed.load(&path)?);
    resumed.train_to(STEPS)?;

    resumed.zip_leaves(&whole, |_, ours, theirs| {
        if ours.to_bytes()? != theirs.to_bytes()? {
            return Err(Error::other("the resumed run ended elsewhere"));
        }
        Ok(())
    })?;
    println!("Both runs end with the same model, average and Adam state, bit for bit.");
    Ok(())
}

#[test]
fn a_resumed_run_ends_where_an_uninterrupted_one_does() -> Result<()> {
    main()
}
