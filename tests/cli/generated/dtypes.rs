use paramtree::ndarray::Ix2;
use paramtree::{DeviceResident, Element, Param, Tensor};

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Model<T: Element = f32> {
    /// 3 × 5
    pub bfloat16: Param<T, Ix2>,
    /// 3 × 5
    pub bool: Tensor<bool, Ix2>,
    /// 3 × 5
    pub float8_e4m3fn: Param<T, Ix2>,
    /// 3 × 5
    pub float8_e5m2: Param<T, Ix2>,
    /// 3 × 5
    pub float16: Param<T, Ix2>,
    /// 3 × 5
    pub float32: Param<T, Ix2>,
    /// 3 × 5
    pub float64: Param<f64, Ix2>,
    /// 3 × 5
    pub int8: Tensor<i8, Ix2>,
    /// 3 × 5
    pub int16: Tensor<i16, Ix2>,
    /// 3 × 5
    pub int32: Tensor<i32, Ix2>,
    /// 3 × 5
    pub int64: Tensor<i64, Ix2>,
    /// 3 × 5
    pub uint8: Tensor<u8, Ix2>,
    /// 3 × 5
    pub uint16: Tensor<u16, Ix2>,
    /// 3 × 5
    pub uint32: Tensor<u32, Ix2>,
    /// 3 × 5
    pub uint64: Tensor<u64, Ix2>,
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
