use paramtree::ndarray::{Ix0, Ix1, Ix2, Ix4, IxDyn};
use paramtree::{DeviceResident, Param, StateDict, Tensor};

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Model {
    pub model: InnerModel,
    pub optimizer: Optimizer,
    #[resident(persistent)]
    pub epoch: i64,
    /// Plain values that fit no field. `values.value(key)` reads one.
    #[resident(flatten)]
    pub values: StateDict,
}

impl Model {
    /// The model with its layers and ties, but no memory yet.
    ///
    /// `load(path)` gives each tensor its shape and its data.
    pub fn lazy() -> Self {
        let mut model = Self::default();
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
pub struct InnerModel {
    pub features: Features,
    pub blocks: Vec<LinearOptionalBias>,
    /// 2 × 4
    pub head: Linear,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Features {
    /// 4 × 3 × 3 × 3
    #[resident(rename = "0")]
    pub conv2d_0: Conv2d,
    #[resident(rename = "1")]
    pub batch_norm_1: BatchNorm,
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
pub struct Conv2d {
    pub weight: Param<f32, Ix4>,
    pub bias: Param<f32, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct BatchNorm {
    pub weight: Param<f32, Ix1>,
    pub bias: Param<f32, Ix1>,
    pub running_mean: Tensor<f32, Ix1>,
    pub running_var: Tensor<f32, Ix1>,
    pub num_batches_tracked: Tensor<i64, Ix0>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct LinearOptionalBias {
    pub weight: Param<f32, Ix2>,
    pub bias: Option<Param<f32, Ix1>>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Linear {
    pub weight: Param<f32, Ix2>,
    pub bias: Param<f32, Ix1>,
}
