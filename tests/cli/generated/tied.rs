use paramtree::ndarray::{Ix1, Ix2};
use paramtree::{DeviceResident, Element, Param};

#[derive(Clone, Debug, Default, DeviceResident)]
#[resident(tie("lm_head.weight", "embed.weight"))]
pub struct Model<T: Element = f32> {
    /// 11 × 4
    pub embed: Embedding<T>,
    /// 4 × 4
    pub mix: Linear<T>,
}

impl Model {
    /// The model with its layers, but no memory yet.
    ///
    /// `load(path)` gives each tensor its shape and its data.
    pub fn lazy() -> Self {
        Self::lazy_as()
    }

    /// The same with weights of another float type, such as `paramtree::half::bf16`.
    pub fn lazy_as<T: Element>() -> Model<T> {
        Model::<T>::default()
    }
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Embedding<T: Element = f32> {
    pub weight: Param<T, Ix2>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Linear<T: Element = f32> {
    pub weight: Param<T, Ix2>,
    pub bias: Param<T, Ix1>,
}
