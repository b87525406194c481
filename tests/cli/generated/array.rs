use paramtree::ndarray::Ix2;
use paramtree::{DeviceResident, Element, Param};

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Model<T: Element = f32> {
    /// 3 × 4
    #[resident(flatten)]
    pub tensor: Param<T, Ix2>,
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
