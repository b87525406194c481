use paramtree::ndarray::{Ix0, Ix1, Ix2, Ix4};
use paramtree::{DeviceResident, Param, Tensor};

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Model {
    pub blocks: Vec<LinearOptionalBias>,
    pub features: Features,
    /// 2 × 4
    pub head: Linear,
}

impl Model {
    /// The model with its layers and ties, but no memory yet.
    ///
    /// `load(path)` gives each tensor its shape and its data.
    pub fn lazy() -> Self {
        let mut model = Self::default();
        model.blocks.resize_with(2, LinearOptionalBias::default);
        model.blocks[0].bias = Some(Param::default());
        model
    }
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
pub struct LinearOptionalBias {
    pub weight: Param<f32, Ix2>,
    pub bias: Option<Param<f32, Ix1>>,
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
pub struct Linear {
    pub weight: Param<f32, Ix2>,
    pub bias: Param<f32, Ix1>,
}
