//! Trains a small language model with AdamW, and resumes bit for bit wherever it was stopped.
//!
//! The model, the optimizer, a moving average and the step are one tree, so each checkpoint has them
//! all. Give it a folder, kill it, and run it again: `cargo run --example train -- run/`.

use std::path::Path;

use paramtree::init::{self, Init};
use paramtree::ndarray::{Array2, Axis, Ix1, Ix2, Zip};
use paramtree::{Better, CheckpointManager, DeviceResident, Filter, Param, Result, StateDict};

const WORDS: usize = 11;
const WIDTH: usize = 8;
const BATCH: usize = 16;
const STEPS: u64 = 600;

#[derive(DeviceResident, Clone)]
struct Linear {
    weight: Param<f32, Ix2>,
    bias: Param<f32, Ix1>,
}

impl Linear {
    fn lazy() -> Self {
        Self { weight: Param::lazy((WIDTH, WIDTH)), bias: Param::lazy(WIDTH) }
    }

    fn forward(&self, x: &Array2<f32>) -> Result<Array2<f32>> {
        Ok(x.dot(&self.weight.view()?.t()) + self.bias.view()?)
    }

    /// Adds to the gradients unless it is frozen, and returns that of the input.
    fn backward(&mut self, x: &Array2<f32>, grad: &Array2<f32>) -> Result<Array2<f32>> {
        if self.weight.is_trainable() {
            self.weight.grad_or_zeros()?.view_mut()?.scaled_add(1.0, &grad.t().dot(x));
            self.bias.grad_or_zeros()?.view_mut()?.scaled_add(1.0, &grad.sum_axis(Axis(0)));
        }
        Ok(grad.dot(&self.weight.view()?))
    }
}

/// The head is the embedding, so both add to one gradient.
#[derive(DeviceResident, Clone)]
#[resident(tie("head.weight", "embed.weight"))]
pub(crate) struct Lm {
    #[resident(rename = "embed.weight")]
    embed: Param<f32, Ix2>,
    fixed: Linear,
    mix: Linear,
}

impl Lm {
    pub(crate) fn new() -> Result<Self> {
        let mut model =
            Self { embed: Param::lazy((WORDS, WIDTH)), fixed: Linear::lazy(), mix: Linear::lazy() };
        paramtree::manual_seed_all(7);
        init::fill(&mut model, |_, _| Some(Init::normal(0.0, 0.5)))?;
        model.part_mut("fixed.*")?.set_trainable(false)?;
        Ok(model)
    }

    /// Learns which word follows which. Adds to the gradients, and returns the cross-entropy.
    fn backward(&mut self, words: &[usize]) -> Result<f32> {
        let embedded = self.embed.view()?.select(Axis(0), words);
        let hidden = self.fixed.forward(&embedded)?.mapv(f32::tanh);
        let mixed = self.mix.forward(&hidden)?;
        let (mut grad, mut loss) = (mixed.dot(&self.embed.view()?.t()), 0.0);
        for (mut row, next) in
            grad.rows_mut().into_iter().zip(words.iter().map(|word| (word * 5 + 1) % WORDS))
        {
            let largest = row.fold(f32::MIN, |a, &b| a.max(b));
            row.mapv_inplace(|logit| (logit - largest).exp());
            row /= row.sum();
            loss -= row[next].ln() / BATCH as f32;
            row[next] -= 1.0;
            row /= BATCH as f32;
        }
        let into_mix = self.mix.backward(&hidden, &grad.dot(&self.embed.view()?))?;
        let into_embed = self.fixed.backward(&embedded, &(into_mix * (1.0 - hidden.pow2())))?;
        let mut table = self.embed.grad_or_zeros()?.view_mut()?;
        table += &grad.t().dot(&mixed);
        words
            .iter()
            .zip(into_embed.rows())
            .for_each(|(&word, row)| table.row_mut(word).scaled_add(1.0, &row));
        Ok(loss)
    }

    /// Scales the gradients down to a norm of at most `limit`.
    fn clip(&mut self, limit: f32) -> Result<()> {
        let mut squares = 0.0;
        self.for_each_leaf(|_, leaf| {
            leaf.grad().map_or(Ok(()), |it| it.view::<f32>().map(|it| squares += it.pow2().sum()))
        })?;
        let scale = (limit / (squares.sqrt() + 1e-6)).min(1.0);
        self.for_each_leaf_mut(|_, mut leaf| match leaf.value_and_grad() {
            (_, Some(mut grad)) => grad.view_mut::<f32>().map(|mut grad| grad *= scale),
            _ => Ok(()),
        })
    }
}

/// Biases do not decay.
pub(crate) fn groups() -> [Filter; 2] {
    [Filter::trainable().except("*.bias"), Filter::trainable().matching("*.bias")]
}

#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
struct Group {
    lr: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
}

/// Its fields have PyTorch's names, so `ParamGroups` can carry it there and back.
#[derive(DeviceResident)]
pub(crate) struct AdamW {
    exp_avg: StateDict,
    exp_avg_sq: StateDict,
    #[resident(persistent)]
    step: u64,
    #[resident(persistent)]
    param_groups: [Group; 2],
}

impl AdamW {
    pub(crate) fn new(model: &Lm) -> Result<Self> {
        let group = |weight_decay| Group { lr: 0.02, betas: (0.9, 0.99), eps: 1e-8, weight_decay };
        let (exp_avg, exp_avg_sq) =
            (model.zeros_like_parameters()?, model.zeros_like_parameters()?);
        Ok(Self { exp_avg, exp_avg_sq, step: 0, param_groups: [0.1, 0.0].map(group) })
    }

    fn update(&mut self, model: &mut Lm) -> Result<()> {
        self.step += 1;
        for (filter, Group { lr, betas, eps, weight_decay }) in
            groups().into_iter().zip(self.param_groups)
        {
            let unbias = |beta: f64| 1.0 - beta.powf(self.step as f64);
            let [rate, root, decay] =
                [lr / unbias(betas.0), unbias(betas.1).sqrt(), 1.0 - lr * weight_decay]
                    .map(|it| it as f32);
            let moments = [&mut self.exp_avg as _, &mut self.exp_avg_sq as _];
            model.part_mut(filter)?.zip_many_mut(moments, |_, mut leaf, [mut m, mut v]| {
                let (mut param, Some(grad)) = leaf.value_and_grad() else { return Ok(()) };
                let all = Zip::from(param.view_mut::<f32>()?).and(grad.view::<f32>()?);
                all.and(m.view_mut::<f32>()?).and(v.view_mut::<f32>()?).for_each(|p, g, m, v| {
                    *m += (1.0 - betas.0) as f32 * (g - *m);
                    *v += (1.0 - betas.1) as f32 * (g * g - *v);
                    *p = *p * decay - rate * *m / (v.sqrt() / root + eps as f32);
                });
                Ok(())
            })?;
        }
        Ok(())
    }
}

/// One step, on a batch that follows from its number.
pub(crate) fn step(model: &mut Lm, optimizer: &mut AdamW) -> Result<f32> {
    let words: Vec<_> = (0..BATCH).map(|n| (optimizer.step as usize * 7 + n * 3) % WORDS).collect();
    model.zero_grads()?;
    let loss = model.backward(&words)?;
    model.clip(1.0)?;
    optimizer.update(model).map(|()| loss)
}

#[derive(DeviceResident)]
struct Run {
    model: Lm,
    average: Lm,
    optimizer: AdamW,
}

fn train(folder: &Path) -> Result<Run> {
    let model = Lm::new()?;
    let mut run = Run { average: model.deep_clone()?, optimizer: AdamW::new(&model)?, model };
    let mut saves = CheckpointManager::new(folder).keep_last(2).keep_best(1, Better::Lower);
    if let Some(step) = saves.resume(&mut run)? {
        println!("Resumed at step {step}");
    }
    while run.optimizer.step < STEPS {
        let loss = step(&mut run.model, &mut run.optimizer)?;
        run.average.zip_leaves_mut(&run.model, |_, mut average, param| {
            average
                .view_mut()?
                .zip_mut_with(&param.view()?, |a: &mut f32, p: &f32| *a += 0.05 * (p - *a));
            Ok(())
        })?;
        if run.optimizer.step.is_multiple_of(30) {
            println!("step {:3}  loss {loss:.6}", run.optimizer.step);
            saves.save(&run, run.optimizer.step, f64::from(loss))?;
        }
    }
    println!("Kept steps {:?}", saves.steps()?);
    Ok(run)
}

fn main() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    train(&std::env::args_os().nth(1).map_or(scratch.path().into(), std::path::PathBuf::from))
        .map(drop)
}

#[test]
fn a_run_that_is_killed_at_random_moments_ends_where_an_uninterrupted_one_does() -> Result<()> {
    use std::hash::{BuildHasher, RandomState};
    use std::process::{Command, Stdio};

    if let Some(folder) = std::env::var_os("TRAIN_IN") {
        return train(folder.as_ref()).map(drop);
    }
    let (first, second, began) =
        (tempfile::tempdir()?, tempfile::tempdir()?, std::time::Instant::now());
    let (whole, time) = (train(first.path())?, began.elapsed());
    for attempt in 0..6 {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command.env("TRAIN_IN", second.path()).stdout(Stdio::null()).spawn()?;
        std::thread::sleep(time * (50 + RandomState::new().hash_one(attempt) as u32 % 150) / 1000);
        child.kill().and_then(|()| child.wait())?;
    }
    let bytes = |run: Run| {
        let mut bytes = Vec::new();
        run.save_to(&mut bytes, "run.safetensors").map(|()| bytes)
    };
    assert!(bytes(train(second.path())?)? == bytes(whole)?);
    Ok(())
}
