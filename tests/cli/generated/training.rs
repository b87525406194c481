use paramtree::ndarray::{Ix0, Ix1, Ix2, Ix4, IxDyn};
use paramtree::{DeviceResident, Element, Param, StateDict, Tensor};

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Model<T: Element = f32> {
    pub model: InnerModel<T>,
    pub optimizer: Optimizer,
    #[resident(persistent)]
    pub epoch: i64,
    /// Plain values that fit no field. `values.value(key)` reads one.
    #[resident(flatten)]
    pub values: StateDict,
}

impl Model {
    /// The model with its layers, but no memory yet.
    ///
    /// `load(path)` gives each tensor its shape and its data.
    /// For any number of layers, use `load(Load::new(path).grow())`.
    pub fn lazy() -> Self {
        Self::lazy_as()
    }

    /// The same with weights of another float type, such as `paramtree::half::bf16`.
    pub fn lazy_as<T: Element>() -> Model<T> {
        let mut model = Model::<T>::default();
        let blocks = &mut model.model.blocks;
        blocks.resize_with(2, LinearOptionalBias::default);
        blocks[0].bias = Some(Param::default());
        model.optimizer.state.resize_with(9, State::default);
        let values = &mut model.values;
        values.insert_value("optimizer.param_groups", ()).unwrap();
        model
    }
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct InnerModel<T: Element = f32> {
    pub features: Features<T>,
    pub blocks: Vec<LinearOptionalBias<T>>,
    /// 2 × 4
    pub head: Linear<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Features<T: Element = f32> {
    /// 4 × 3 × 3 × 3
    #[resident(rename = "0")]
    pub conv2d_0: Conv2d<T>,
    #[resident(rename = "1")]
    pub batch_norm_1: BatchNorm<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Optimizer {
    pub state: Vec<State>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct State {
    pub step: Tensor<f32, Ix0>,
    pub exp_avg: Tensor<f32, IxDyn>,
    pub exp_avg_sq: Tensor<f32, IxDyn>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Conv2d<T: Element = f32> {
    pub weight: Param<T, Ix4>,
    pub bias: Param<T, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct BatchNorm<T: Element = f32> {
    pub weight: Param<T, Ix1>,
    pub bias: Param<T, Ix1>,
    pub running_mean: Tensor<f32, Ix1>,
    pub running_var: Tensor<f32, Ix1>,
    pub num_batches_tracked: Tensor<i64, Ix0>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct LinearOptionalBias<T: Element = f32> {
    pub weight: Param<T, Ix2>,
    pub bias: Option<Param<T, Ix1>>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Linear<T: Element = f32> {
    pub weight: Param<T, Ix2>,
    pub bias: Param<T, Ix1>,
}
