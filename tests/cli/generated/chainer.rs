use paramtree::ndarray::{Ix0, Ix1, Ix2, Ix4};
use paramtree::{DeviceResident, Element, Param, Tensor};

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Model<T: Element = f32> {
    pub bn: BatchNorm<T>,
    /// 2 × 3
    pub head: Linear<T>,
    pub blocks: Vec<Linear<T>>,
    /// 3 × 3 × 3 × 3
    pub conv: Conv2d<T>,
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
        model.blocks.resize_with(3, Linear::default);
        model
    }
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct BatchNorm<T: Element = f32> {
    pub beta: Param<T, Ix1>,
    pub gamma: Param<T, Ix1>,
    pub avg_mean: Tensor<f32, Ix1>,
    #[resident(rename = "N")]
    pub n: Tensor<i64, Ix0>,
    pub avg_var: Tensor<f32, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Linear<T: Element = f32> {
    pub b: Param<T, Ix1>,
    #[resident(rename = "W")]
    pub w: Param<T, Ix2>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Conv2d<T: Element = f32> {
    pub b: Param<T, Ix1>,
    #[resident(rename = "W")]
    pub w: Param<T, Ix4>,
}
