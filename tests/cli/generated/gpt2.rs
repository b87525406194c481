use paramtree::ndarray::{Ix1, Ix2};
use paramtree::{DeviceResident, Element, Param};

#[derive(Clone, Debug, Default, DeviceResident)]
#[resident(tie("lm_head.weight", "transformer.wte.weight"))]
pub struct Model<T: Element = f32> {
    pub transformer: Transformer<T>,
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
        model.transformer.h.resize_with(2, Block::default);
        model
    }
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Transformer<T: Element = f32> {
    /// 16 × 16
    pub wpe: Embedding<T>,
    /// 50 × 16
    pub wte: Embedding<T>,
    pub h: Vec<Block<T>>,
    pub ln_f: LayerNorm<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Block<T: Element = f32> {
    pub ln_1: LayerNorm<T>,
    pub attn: Attention<T>,
    pub ln_2: LayerNorm<T>,
    pub mlp: Mlp<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Attention<T: Element = f32> {
    /// 16 × 48
    pub c_attn: Linear<T>,
    /// 16 × 16
    pub c_proj: Linear<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Mlp<T: Element = f32> {
    /// 16 × 64
    pub c_fc: Linear<T>,
    /// 64 × 16
    pub c_proj: Linear<T>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Embedding<T: Element = f32> {
    pub weight: Param<T, Ix2>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct LayerNorm<T: Element = f32> {
    pub weight: Param<T, Ix1>,
    pub bias: Param<T, Ix1>,
}

#[derive(Clone, Debug, Default, DeviceResident)]
pub struct Linear<T: Element = f32> {
    pub weight: Param<T, Ix2>,
    pub bias: Param<T, Ix1>,
}
