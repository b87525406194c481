//! Trains on several ranks, each with a part of the batch and of the optimizer's state.
//!
//! ```sh
//! cargo build --release --features mpi --example data_parallel
//! mpirun -n 4 target/release/examples/data_parallel run/ 20   # to step 20
//! mpirun -n 3 target/release/examples/data_parallel run/ 40   # and on, with fewer ranks
//! ```

use paramtree::distributed::Group;
use paramtree::init::{self, Init};
use paramtree::ndarray::{Array2, Axis, Ix2, Slice};
use paramtree::{DeviceResident, Error, Load, Param, Result, Sharding, StateDict, Tensor};

const INPUTS: usize = 6;
const HIDDEN: usize = 10;
const BATCH: usize = 48;

#[derive(DeviceResident)]
struct Net {
    hidden: Param<f32, Ix2>,
    output: Param<f32, Ix2>,
}

impl Net {
    /// Learns to add up its inputs. Sets the gradients, and returns the mean squared error.
    fn backward(&mut self, x: &Array2<f32>) -> Result<f32> {
        let hidden = x.dot(&self.hidden.view()?.t()).mapv(f32::tanh);
        let error = hidden.dot(&self.output.view()?.t()) - x.sum_axis(Axis(1)).insert_axis(Axis(1));
        let grad = &error * 2.0 / x.nrows() as f32;
        self.hidden
            .set_grad((grad.dot(&self.output.view()?) * (1.0 - hidden.pow2())).t().dot(x))?;
        self.output.set_grad(grad.t().dot(&hidden))?;
        Ok(error.pow2().sum() / x.nrows() as f32)
    }
}

#[derive(DeviceResident)]
struct Run {
    model: Net,
    /// Only this rank's rows of each parameter.
    momentum: StateDict,
    #[resident(persistent)]
    step: usize,
}

impl Run {
    fn new(group: &Group) -> Result<Self> {
        let mut model =
            Net { hidden: Param::lazy((HIDDEN, INPUTS)), output: Param::lazy((1, HIDDEN)) };
        if group.rank() == 0 {
            paramtree::manual_seed_all(7);
            init::fill(&mut model, |_, _| Some(Init::normal(0.0, 0.4)))?;
        }
        group.broadcast(&mut model, 0)?;
        let mut momentum = StateDict::new();
        model.for_each_leaf(|path, leaf| {
            let rows = Sharding::chunk(leaf.shape()[0], group.rank(), group.size());
            momentum.insert(path.as_str(), Tensor::<f32, _>::zeros((rows.len(), leaf.shape()[1]))?);
            Ok(())
        })?;
        Ok(Self { model, momentum, step: 0 })
    }

    fn step(&mut self, group: &Group) -> Result<f32> {
        let own = Sharding::chunk(BATCH, group.rank(), group.size());
        let input =
            |(n, column)| (((self.step * BATCH + own.start + n) * INPUTS + column) as f32).sin();
        let loss = self.model.backward(&Array2::from_shape_fn((own.len(), INPUTS), input))?;
        group.average_gradients(&mut self.model)?;

        // Each rank turns its rows of the gradient into their update, and a second mean joins those.
        self.model.for_each_leaf_mut(|path, mut leaf| {
            let rows = Slice::from(Sharding::chunk(leaf.shape()[0], group.rank(), group.size()));
            let (Some(mut grad), Some(momentum)) =
                (leaf.value_and_grad().1, self.momentum.get_mut(path.as_str()))
            else {
                return Ok(());
            };
            let (mut grad, mut momentum) = (grad.view_mut::<f32>()?, momentum.view_mut::<f32>()?);
            momentum.zip_mut_with(&grad.slice_axis(Axis(0), rows), |m, g| *m = 0.9 * *m + g);
            grad.fill(0.0);
            grad.slice_axis_mut(Axis(0), rows).scaled_add(group.size() as f32, &momentum);
            Ok(())
        })?;
        group.average_gradients(&mut self.model)?;
        self.model.for_each_leaf_mut(|_, mut leaf| match leaf.value_and_grad() {
            (mut value, Some(update)) => update
                .view()
                .and_then(|it| value.view_mut().map(|mut own| own.scaled_add(-0.01_f32, &it))),
            _ => Ok(()),
        })?;
        self.step += 1;
        Ok(loss)
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments.next().ok_or(Error::other("give a folder, and the step to stop at"))?;
    let last = arguments.next().map_or(Ok(20), |text| text.parse()).map_err(Error::other)?;
    let (group, rows) = (Group::world()?, Sharding::new().split("momentum.*", 0));
    if !BATCH.is_multiple_of(group.size()) {
        return Err(Error::other(format!("a batch of {BATCH} cannot be shared evenly")));
    }

    let mut run = Run::new(&group)?;
    if group.is_saved(&folder)? {
        group.load(&mut run, Load::new(&folder).shard(group.rank(), group.size(), &rows))?;
    }
    while run.step < last {
        let loss = run.step(&group)?;
        if group.rank() == 0 && run.step % 10 == 0 {
            println!("step {:3}  loss {loss:.5} on rank 0 of {}", run.step, group.size());
        }
    }
    group.save(&run, &folder, &rows)
}
