use paramtree::ndarray::{Ix0, Ix1, Ix2, Ix4};
use paramtree::{DeviceResident, Element, Param, Tensor};

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Model<T: Element = f32> {
    pub blocks: Vec<LinearOptionalBias<T>>,
    pub features: Features<T>,
    /// 2 × 4
    pub head: Linear<T>,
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
        model.blocks.resize_with(2, LinearOptionalBias::default);
        model.blocks[0].bias = Some(Param::default());
        model
    }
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
pub struct LinearOptionalBias<T: Element = f32> {
    pub weight: Param<T, Ix2>,
    pub bias: Option<Param<T, Ix1>>,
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
pub struct Linear<T: Element = f32> {
    pub weight: Param<T, Ix2>,
    pub bias: Param<T, Ix1>,
}
